"""Searching sorted rows, counting values, and finding the distinct ones."""

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64, DType
from graphkiln.frontends.torch.operators.indexing import gather, index_add
from graphkiln.frontends.torch.operators.operands import (
    aten,
    common_type,
    typed,
)
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math import searching, selection
from graphkiln.ops.math.arranging import flat
from graphkiln.symbolic import Dim


@aten("searchsorted")
def search_sorted(
    rows: Value,
    x: Operand,
    *,
    result: DType,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    out_int32: bool = False,
) -> Value:
    rows, dtype = rows if sorter is None else gather(rows, -1, sorter), common_type(rows, x)
    return ops.cast(searching.search_sorted(ops.cast(rows, dtype), typed(x, dtype), right or side == "right"), result)


@aten("bucketize")
def bucketize(x: Operand, limits: Value, *, result: DType, right: bool = False, out_int32: bool = False) -> Value:
    return search_sorted(limits, x, result=result, right=right)


def run_numbers(starts: Value, size: Dim) -> Value:
    """For each of `size` positions, the last of the ascending `starts` that is not beyond it."""
    marks = index_add(ops.full([size + 1], 0, I64), 0, starts, ops.lift(1))
    return ops.cumulate("add", ops.narrow(marks, 0, 0, size), 0) - 1


@aten("repeat_interleave.Tensor")
def repeat_interleave(counts: Value, *, output_size: Dim | None = None, scope: ops.Scope) -> Value:
    wide = ops.cast(counts, I64)
    (size,) = scope.measure(ops.reduce("add", wide)) if output_size is None else (output_size,)
    return ops.cast(run_numbers(ops.cumulate("add", wide, 0, exclusive=True), size), counts.dtype)


@aten("bincount")
def bincount(x: Value, weights: Value | None = None, least: Dim = 0, *, result: DType, scope: ops.Scope) -> Value:
    (size,) = scope.measure(ops.maximum(ops.reduce("max", ops.cast(x, I64)) + 1, least))
    return index_add(ops.full([size], 0, result), 0, x, typed(1 if weights is None else weights, result))


@aten("histc")
def histogram(x: Value, bins: int = 100, low: float = 0, high: float = 0) -> Value:
    """Equal limits stand for those of the data."""
    wide = flat(ops.widen(x))
    first, last = typed(low, wide.dtype), typed(high, wide.dtype)
    if low == high:
        first, last = ops.reduce("min", wide), ops.reduce("max", wide)
    spare = ops.cast(ops.equal(first, last), wide.dtype)
    places = ops.minimum(ops.cast((wide - (first - spare)) * bins / (last - first + 2 * spare), I64), bins - 1)
    places = ops.where((wide >= first) & (wide <= last), places, bins)
    return ops.cast(ops.narrow(index_add(ops.full([bins + 1], 0, I64), 0, places, ops.lift(1)), 0, 0, bins), x.dtype)


@aten("unique_consecutive")
def unique_runs(
    x: Value, inverse: bool = False, counts: bool = False, dim: int | None = None, *, scope: ops.Scope
) -> list[Value]:
    slices, axis = (flat(x), 0) if dim is None else (x, dim)
    rows = ops.move_axis(slices, axis, 0)
    size = rows.shape[0]
    differs = ops.not_equal(rows, ops.along(rows, 0, size, lambda i: sym.maximum(i - 1, 0)))
    starts, groups, lengths = selection.runs(ops.reduce("max", differs, range(1, rows.rank), False), scope)
    return [ops.take(slices, starts, axis), ops.reshape(groups, x.shape) if dim is None else groups, lengths]


@aten("_unique2 _unique")
def unique(x: Value, *wanted: bool, scope: ops.Scope) -> list[Value]:
    values, _, inverse, counts = selection.unique(x, None, True, scope)
    return [values, ops.reshape(inverse, x.shape), counts]


@aten("unique_dim")
def unique_along(x: Value, dim: int, *wanted: bool, scope: ops.Scope) -> list[Value]:
    values, _, inverse, counts = selection.unique(x, dim, True, scope)
    return [values, inverse, counts]
