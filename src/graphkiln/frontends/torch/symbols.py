"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.graph import Value
from graphkiln.ops.primitives.checks import demand
from graphkiln.symbolic import Dim

TRACED_LARGER = "PyTorch traced this for sizes of 2 and more. Give a smaller one with shapes=, dims= or gears="

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sym.maximum,
    "Min": sym.minimum,
    "Pow": lambda a, b: sym.product([a] * b) if isinstance(b, int) and b >= 0 else None,
}


def is_integer(example: Any) -> bool:
    return isinstance(example, int | torch.SymInt) and not isinstance(example, bool)


def expression_of(size: Any) -> Any:
    """An int, or a SymPy expression with symbols in it."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return expression if getattr(expression, "free_symbols", None) else int(expression)


def is_symbol(expression: Any) -> bool:
    return bool(getattr(expression, "is_Symbol", False))


def bounds_of(size: Any) -> tuple[float, float]:
    if not isinstance(size, torch.SymInt):
        return size, size
    return bounds_in(size.node.shape_env.bound_sympy(size.node.expr))


def bounds_in(span: Any) -> tuple[float, float]:
    """The ends of one of PyTorch's value ranges."""
    low, high = span.lower, span.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def to_dim(expression: Any, known: Mapping[Any, Dim]) -> Dim | None:
    """None if it needs a symbol that is not known, or a function that sizes do not have."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression in known:
        return known[expression]
    function, operands = _FUNCTIONS.get(type(expression).__name__), [to_dim(x, known) for x in expression.args]
    return None if function is None or None in operands else functools.reduce(function, operands)


def conform(
    what: str | None, x: Value, expressions: Sequence[Any], known: Mapping[Any, Dim], scope: ops.Scope
) -> Value:
    """`x` with the sizes that PyTorch gives it, where those are known. A run checks that they are its own.

    `what` names an input. A node's result has None: its sizes differ only where PyTorch has assumed too much.
    """
    found = (None if e is None else to_dim(e, known) for e in expressions)
    shape = tuple(own if n is None else n for own, n in zip(x.shape, found, strict=True))
    for axis, (own, n) in enumerate(zip(x.shape, shape)):
        demand(scope, sym.equal(own, n), f"axis {axis} of {what} must have the size {n}" if what else TRACED_LARGER)
    return x if shape == x.shape else ops.reindex(x, shape, lambda *index: index)
