"""Operands that decide shapes: what is known of them at compile time, and measuring the rest."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.control.measured_sizes import NotKnownError
from graphkiln.symbolic import Dim, Shape


def known_ints(x: Value, what: str) -> tuple[int, ...]:
    """The elements of an integer tensor, none of which may come from data or be symbolic."""
    if not x.dtype.is_integer:
        raise ModelError(f"`{what}` must hold integers, not {x.dtype}")
    limits.parts(x.size if isinstance(x.size, int) else 0)
    items = () if x.size == 0 else ops.sizes_of(x)
    if items is None or sym.symbols(*items):
        raise NotKnownError(f"`{what}` must be known at compile time", [x])
    return tuple(map(sym.nominal, items))


def entries(x: Value, what: str) -> list[Dim | Value]:
    """The elements of a short integer tensor: sizes where they are known, and else int64 scalars."""
    if not isinstance(count := x.size, int):
        raise NotKnownError(f"the length of `{what}` must be known at compile time", [ops.sizes([count])])
    flat, known = ops.cast(ops.reshape(x, [limits.parts(count)]), I64), ops.partial_sizes_of(x)
    return [ops.take(flat, ops.lift(i), 0) if n is None else n for i, n in enumerate(known)]


def measure_entries(items: Sequence[Dim | Value], scope: ops.Scope) -> Shape:
    """Sizes and scalars as sizes, at the cost of at most one measure."""
    scalars = [ops.reshape(ops.cast(n, I64), [1]) for n in items if isinstance(n, Value)]
    measured = iter(scope.measure(ops.concat(scalars, 0)) if scalars else ())
    return tuple(next(measured) if isinstance(n, Value) else n for n in items)


def require_flag(x: Value, flag: Dim, problem: str) -> Value:
    """`x`, provided that a measured bool is true."""
    return ops.require(x, sym.at_most(1, flag), problem)
