"""Python's numbers in a graph: arithmetic on sizes, `item()`, and assertions.

A SymInt is a `Dim`. A SymFloat is a float64 tensor of rank 0. A SymBool is a `Condition` if it compares sizes, so that
asserting it costs a run nothing, and otherwise a bool tensor. Each is a plain number once it is known.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import fx

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64, I64
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.torch.registry import aten_op
from graphkiln.frontends.torch.symbols import bounds_of, is_integer
from graphkiln.graph import Value
from graphkiln.ops.math.arithmetic import round_to, trunc
from graphkiln.ops.primitives.checks import demand, insist
from graphkiln.symbolic import Condition, Dim

Scalar: TypeAlias = Value | Condition | Dim | float


def as_tensor(x: Scalar) -> Value:
    if isinstance(x, Condition):
        ways = (functools.reduce(operator.and_, (ops.lift(n) >= 0 for n in margins)) for margins in x.alternatives)
        return functools.reduce(operator.or_, ways)
    return ops.lift(x, F64 if isinstance(x, float) else None)


def as_number(x: Value, example: Any, scope: ops.Scope) -> Scalar:
    """A tensor of one element as the kind of number that `example` is."""
    x = ops.reshape(x, ())
    if is_integer(example):
        return scope.measure(ops.cast(x, I64), signed=bounds_of(example)[0] < 0)[0]
    x = ops.cast(x, F64 if x.dtype.is_float else BOOL)
    return x if (known := ops.scalar_of(x)) is None else known


@aten_op("aten._local_scalar_dense", "aten.item")
def item(x: Value, *, scope: ops.Scope, node: fx.Node) -> Scalar:
    return as_number(x, node.meta["val"], scope)


@aten_op("aten.sym_size.int")
def size(x: Value, dim: int) -> Dim:
    return x.shape[dim]


@aten_op("aten.sym_numel")
def numel(x: Value) -> Dim:
    return x.size


def _arithmetic(plain: Callable[..., Any], tensors: Callable[..., Value], sizes: Callable[..., Any] | None) -> Any:
    """An adapter that takes whichever of three forms suits what is known of the operands."""

    def adapter(*operands: Scalar, scope: ops.Scope, node: fx.Node) -> Any:
        if all(isinstance(x, int | float) for x in operands):
            try:
                return plain(*operands)
            except (ArithmeticError, ValueError) as error:
                raise ModelError(str(error)) from None
        if sizes and all(isinstance(x, int | sym.Expr) for x in operands) and (found := sizes(*operands)) is not None:
            return found
        return as_number(tensors(*(ops.cast(as_tensor(x), F64) for x in operands)), node.meta["val"], scope)

    return adapter


def _round(x: Value, decimals: Value | None = None) -> Value:
    if (known := 0 if decimals is None else ops.scalar_of(decimals)) is None:
        raise UnsupportedError("the number of decimals must be known at compile time")
    return round_to(x, int(known))


def _shift_left(a: Dim, b: Dim) -> Dim | None:
    return a * (1 << b) if isinstance(b, int) else None


def _shift_right(a: Dim, b: Dim) -> Dim | None:
    return a // (1 << b) if isinstance(b, int) else None


def _power(a: Dim, b: Dim) -> Dim | None:
    return sym.product([a] * b) if isinstance(b, int) and b >= 0 else None


def _same(x: Any) -> Any:
    return x


def _less(a: Dim, b: Dim) -> Condition:
    return Condition(sym.at_most(a + 1, b).alternatives, f"{a} < {b}")


_ARITHMETIC: dict[str, tuple[Any, Any, Any]] = {
    **{f"operator.{f.__name__}": (f, f, f) for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    "operator.pos": (_same, _same, _same),
    "operator.abs": (abs, abs, lambda n: sym.maximum(n, -n)),
    "operator.truediv": (operator.truediv, operator.truediv, None),
    "operator.floordiv": (operator.floordiv, lambda a, b: ops.floor(a / b), operator.floordiv),
    "operator.mod": (operator.mod, lambda a, b: a - ops.floor(a / b) * b, operator.mod),
    "operator.pow": (operator.pow, ops.power, _power),
    "operator.lshift": (operator.lshift, lambda a, b: a * 2.0**b, _shift_left),
    "operator.rshift": (operator.rshift, lambda a, b: ops.floor(a / 2.0**b), _shift_right),
    "operator.eq": (operator.eq, ops.equal, sym.equal),
    "operator.ne": (operator.ne, ops.not_equal, lambda a, b: sym.one_of(_less(a, b), _less(b, a))),
    "operator.lt": (operator.lt, operator.lt, _less),
    "operator.gt": (operator.gt, operator.gt, lambda a, b: _less(b, a)),
    "operator.le": (operator.le, operator.le, sym.at_most),
    "operator.ge": (operator.ge, operator.ge, lambda a, b: sym.at_most(b, a)),
    "math.floor": (math.floor, ops.floor, _same),
    "math.ceil": (math.ceil, ops.ceil, _same),
    "math.trunc": (math.trunc, trunc, _same),
    "builtins.round": (round, _round, lambda n, *decimals: None if decimals else n),
    "torch.sym_int": (int, trunc, _same),
    "torch.sym_float": (float, _same, None),
    "torch.sym_max": (max, ops.maximum, sym.maximum),
    "torch.sym_min": (min, ops.minimum, sym.minimum),
    "torch.sym_ite": (lambda c, a, b: a if c else b, lambda c, a, b: ops.where(c > 0, a, b), None),
    "torch._sym_sqrt": (math.sqrt, ops.sqrt, None),
    "torch.sym_sqrt": (math.sqrt, ops.sqrt, None),
    "torch._sym_log2": (math.log2, lambda x: ops.log(x) / math.log(2), None),
}
for _name, _forms in _ARITHMETIC.items():
    aten_op(_name)(_arithmetic(*_forms))


def on_numbers(name: str, *operands: Scalar) -> Any:
    """One of those operators, outside any node. What is no size or condition on sizes comes as a tensor."""
    _, tensors, sizes = _ARITHMETIC[name]
    if sizes and all(isinstance(x, int | sym.Expr) for x in operands) and (found := sizes(*operands)) is not None:
        return found
    return tensors(*(ops.cast(as_tensor(x), F64) for x in operands))


@aten_op("torch.sym_sum")
def total(*terms: Any) -> Any:
    return sum(terms[0] if isinstance(terms[0], list) else terms)


def both(a: Any, b: Any) -> Any:
    if isinstance(a, Condition) and isinstance(b, Condition):
        ways = tuple(x + y for x, y in itertools.product(a.alternatives, b.alternatives))
        return Condition(ways, f"({a.text}) and ({b.text})")
    return as_tensor(a) & as_tensor(b)


def either(a: Any, b: Any) -> Any:
    return sym.one_of(a, b) if isinstance(a, Condition) and isinstance(b, Condition) else as_tensor(a) | as_tensor(b)


def _register_bitwise(name: str, rule: Callable[[Any, Any], Any]) -> None:
    @aten_op(name)
    def adapter(a: Scalar, b: Scalar, *, scope: ops.Scope, node: fx.Node) -> Any:
        """The bits of two sizes make a size again."""
        result = rule(a, b)
        return as_number(result, node.meta["val"], scope) if isinstance(result, Value) else result


_register_bitwise("operator.and_", both)
_register_bitwise("operator.or_", either)


@aten_op("torch.sym_not", "operator.not_")
def negation(x: Scalar) -> Scalar:
    if isinstance(x, Condition):
        ways = itertools.product(*([-1 - n for n in margins] for margins in x.alternatives))
        return Condition(tuple(ways), f"not ({x.text})")
    return ~x if isinstance(x, Value) else not x


@aten_op("aten._assert_scalar", "aten._assert_async")
def assertion(holds: Scalar, assert_msg: str = "an assertion fails", *, scope: ops.Scope) -> None:
    if isinstance(holds, Condition):
        demand(scope, holds, assert_msg)
    else:
        insist(scope, ops.cast(as_tensor(holds), BOOL), assert_msg)


@aten_op("aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
def constrain(size: Dim, *, min: int | None = None, max: int | None = None, scope: ops.Scope) -> None:
    if min is not None:
        demand(scope, sym.at_most(min, size), "a size is out of range")
    if max is not None:
        demand(scope, sym.at_most(size, max), "a size is out of range")


@aten_op("aten._assert_tensor_metadata")
def settled_by_tracing(*args: Any, **kwargs: Any) -> None:
    pass
