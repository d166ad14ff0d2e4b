"""What export assumed of the sizes when it chose a way through the module's Python, such as that one is even.

A program keeps these as Python source. It is parsed, and never run.
"""

import ast
import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.frontends.torch.scalars import both, either, on_sizes
from graphkiln.frontends.torch.symbols import to_dim
from graphkiln.ops.primitives.checks import demand
from graphkiln.symbolic import Condition, Dim

_OPERATORS = {"Mult": "mul", "NotEq": "ne", "LtE": "le", "GtE": "ge", "USub": "neg"}


def demand_guards(
    guards: Iterable[str], sizes: Mapping[tuple[str, int], Any], known: Mapping[Any, Dim], scope: ops.Scope
) -> None:
    """A guard that is about anything but sizes is passed over."""
    used: list[Dim] = []

    def size_at(name: str, axis: int) -> Dim | None:
        used.extend(known[symbol] for symbol in getattr(sizes[name, axis], "free_symbols", ()))
        return to_dim(sizes[name, axis], known)

    def excused(guard: ast.expr) -> list[Dim]:
        """The symbols for whose sizes of 0 and 1 a guard need not hold, since it only repeats what export assumes."""
        match guard:
            case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]):  # This decides strides, and so nothing here.
                return used
            case ast.Compare(ast.Constant(2), [ast.LtE()], [size]) | ast.Compare(size, [ast.GtE()], [ast.Constant(2)]):
                return used if _evaluate(size, size_at) in used else []
        return []

    for guard in guards:
        used.clear()
        with suppress(LookupError, SyntaxError, ZeroDivisionError):
            if isinstance(condition := _evaluate(tree := ast.parse(guard, mode="eval").body, size_at), Condition):
                ways = sym.one_of(condition, *(sym.at_most(n, 1) for n in excused(tree))).alternatives
                demand(scope, Condition(ways, condition.text), "the program was exported for other sizes")


def _evaluate(node: ast.expr, size_at: Callable[[str, int], Dim | None]) -> Any:
    def apply(name: str, *operands: ast.expr) -> Any:
        values = [_evaluate(x, size_at) for x in operands]
        if not all(isinstance(x, int | sym.Expr) for x in values) or (found := on_sizes(name, *values)) is None:
            raise LookupError(name)
        return found

    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return size_at(_name(tensor), axis)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            kind = type(op).__name__
            return apply(f"operator.{_OPERATORS.get(kind, kind.lower())}", left, right)
        case ast.UnaryOp(ast.USub(), operand):
            return apply("operator.neg", operand)
        case ast.Call(ast.Name("min" | "max" as function), [a, b]):
            return apply(f"torch.sym_{function}", a, b)
        case ast.BoolOp(join, parts):
            conditions = [_evaluate(x, size_at) for x in parts]
            return functools.reduce(both if isinstance(join, ast.And) else either, conditions)
    raise LookupError(node)


def _name(node: ast.expr) -> str:
    """The input that `L['a'][0].b` is."""
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant(key)):
            return str(key)
        case ast.Subscript(inner, ast.Constant(key)) | ast.Attribute(inner, key):
            return f"{_name(inner)}_{key!s}"
    raise LookupError(node)
