"""Reading and writing at positions that come from data."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64, U8, DType
from graphkiln.frontends.torch.operators.arithmetic import floor_divide
from graphkiln.frontends.torch.operators.operands import (
    at_least_vector,
    aten,
    common_type,
    flat,
    from_front,
    scaled,
    typed,
)
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops import selection
from graphkiln.symbolic import Dim, Shape

Index: TypeAlias = Callable[..., Sequence[Dim | Value]]

_COMBINERS: dict[str, Literal["add", "mul", "max", "min"]] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@aten("nonzero")
def nonzero(x: Value, *, scope: ops.Scope) -> Value:
    return ops.transpose(selection.coordinates(ops.nonzero(x, scope), x.shape), (1, 0))


def _is_mask(entry: Value | None) -> bool:
    return entry is not None and entry.dtype in (BOOL, U8)


def _locate(x: Value, indices: Sequence[Value | None], scope: ops.Scope) -> tuple[Shape, Index]:
    """The shape of x[indices], and where each of its elements lies in `x`."""
    entries: list[Value | None] = []
    for entry in indices:
        if entry is not None and _is_mask(entry):
            problem = f"the mask {list(entry.shape)} does not fit {list(x.shape)}"
            for have, want in zip(entry.shape, x.shape[len(entries) :]):
                entry = ops.require(entry, sym.equal(have, want), problem)
            entries += map(flat, ops.split(nonzero(entry, scope=scope), 1, [1] * entry.rank))
        else:
            entries.append(entry)
    arrays = {axis: entry for axis, entry in enumerate(entries) if entry is not None}
    # The arrays' common axes take their place if they stand together, and otherwise go first.
    place = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    common = ops.broadcast_shapes(*(entry.shape for entry in arrays.values()))
    kept = [size for axis, size in enumerate(x.shape) if axis not in arrays]
    spread = {axis: ops.unsqueeze(entry, range(place - len(kept), 0)) for axis, entry in arrays.items()}

    def source(*i: Dim) -> Sequence[Dim | Value]:
        others = iter(i[:place] + i[place + len(common) :])
        return [spread[axis] if axis in spread else next(others) for axis in range(x.rank)]

    return (*kept[:place], *common, *kept[place:]), source


@aten("index _unsafe_index")
def index(x: Value, indices: Sequence[Value | None], *, scope: ops.Scope) -> Value:
    return ops.gather(x, *_locate(x, indices, scope))


@aten("index_put _unsafe_index_put _index_put_impl")
def index_put(
    x: Value,
    indices: Sequence[Value | None],
    update: Value,
    accumulate: bool = False,
    unsafe: bool = False,
    *,
    scope: ops.Scope,
) -> Value:
    update, given = ops.cast(update, x.dtype), [(at, entry) for at, entry in enumerate(indices) if entry is not None]
    if len(given) == 1 and _is_mask(given[0][1]) and update.size == 1 and not (accumulate and x.dtype is BOOL):
        # One number under one mask needs no count of the elements.
        (axis, mask), fill = given[0], ops.reshape(update, ())
        mask = ops.unsqueeze(ops.cast(mask, BOOL), range(axis + mask.rank - x.rank, 0))
        return ops.where(ops.broadcast_to(mask, x.shape), x + fill if accumulate else fill, x)
    shape, target = _locate(x, indices, scope)
    update = ops.broadcast_to(ops.squeeze(update, range(update.rank - len(shape))), shape)
    return ops.scatter(x, update, target, "add" if accumulate else None)


@aten("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    rows = at_least_vector(x)
    chosen = ops.take(rows, from_front(flat(indices), rows.shape[dim]), dim)
    return chosen if x.rank else ops.reshape(chosen, ())


def _along(x: Value, dim: int, indices: Value) -> tuple[Value, Index]:
    """`x`, provided that the indices fit it, and the index that takes one axis from them."""
    x, indices = at_least_vector(x), at_least_vector(indices)
    axis, problem = ops.normalize_axis(dim, x.rank), f"indices {list(indices.shape)} do not fit {list(x.shape)}"
    for other, (count, size) in enumerate(zip(indices.shape, x.shape)):
        x = x if other == axis else ops.require(x, sym.at_most(count, size), problem)
    return x, lambda *i: (*i[:axis], from_front(indices, x.shape[axis]), *i[axis + 1 :])


@aten("gather")
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in indices.shape:
        return ops.full(indices.shape, 0, x.dtype)
    x, source = _along(x, dim, indices)
    return ops.reshape(ops.gather(x, indices.shape or (1,), source), indices.shape)


def _combine(x: Value, update: Value, target: Index, reduce: str | None, include_self: bool) -> Value:
    if reduce is None:
        return ops.scatter(x, update, target)
    combiner = _COMBINERS[reduce]

    def total(x: Value, update: Value) -> Value:
        if not include_self:
            x = ops.scatter(x, ops.full(update.shape, ops.identity(combiner, x.dtype), x.dtype), target)
        return ops.scatter(x, update, target, combiner)

    if reduce != "mean":
        return total(x, update)
    sums, counts = total(ops.widen(x), ops.widen(update)), total(*(ops.full(v.shape, 1, I64) for v in (x, update)))
    counts = ops.cast(counts, sums.dtype)
    return ops.cast(sums / counts if x.dtype.is_float else floor_divide(sums, counts), x.dtype)


@aten("scatter scatter_reduce")
def scatter(
    x: Value, dim: int, indices: Value, source: Operand, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    if 0 in indices.shape:
        return x
    (rows, target), shape, update = _along(x, dim, indices), indices.shape or (1,), typed(source, x.dtype)
    for count, size in zip(shape, update.shape):
        update = ops.require(update, sym.at_most(count, size), f"{list(update.shape)} is smaller than its indices")
    update = ops.reindex(update, shape, lambda *i: i[: update.rank])
    return ops.reshape(_combine(rows, update, target, reduce, include_self), x.shape)


@aten("scatter_add")
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(x, dim, indices, source, "add")


@aten("index_copy index_reduce")
def index_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduce: str | None = None, *, include_self: bool = True
) -> Value:
    rows = at_least_vector(x)
    axis = ops.normalize_axis(dim, rows.rank)
    at = ops.reshape(from_front(indices, rows.shape[axis]), (indices.size, *[1] * (rows.rank - axis - 1)))
    update = ops.broadcast_to(source, (*rows.shape[:axis], indices.size, *rows.shape[axis + 1 :]))
    return ops.reshape(
        _combine(rows, update, lambda *i: (*i[:axis], at, *i[axis + 1 :]), reduce, include_self), x.shape
    )


@aten("index_add")
def index_add(x: Value, dim: int, indices: Value, source: Value, *, alpha: Operand = 1) -> Value:
    return index_reduce(x, dim, indices, source if alpha == 1 else scaled(source, alpha), "add")


@aten("put")
def put(x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    return ops.reshape(
        ops.scatter(flat(x), flat(source), lambda _: [flat(indices)], "add" if accumulate else None), x.shape
    )


@aten("masked_select")
def masked_select(x: Value, mask: Value, *, scope: ops.Scope) -> Value:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return ops.take(flat(ops.broadcast_to(x, shape)), ops.nonzero(ops.broadcast_to(mask, shape), scope), 0)


def _ranks(mask: Value) -> Value:
    """How many true elements come before each."""
    return ops.reshape(ops.cumulate("add", ops.cast(flat(mask), I64), 0, exclusive=True), mask.shape)


@aten("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    mask = ops.broadcast_to(mask, ops.broadcast_shapes(x.shape, mask.shape))
    # The element in front is for the places that are not masked, even if the source is empty.
    supply = ops.pad(flat(source), [(1, 0)])
    return ops.where(mask, ops.take(supply, ops.where(mask, _ranks(mask) + 1, 0), 0), x)


@aten("masked_scatter_backward")
def masked_scatter_backward(dy: Value, mask: Value, shape: Shape) -> Value:
    mask, size = ops.broadcast_to(mask, dy.shape), sym.product(shape)
    filled = ops.scatter(ops.full([size + 1], 0, dy.dtype), dy, lambda *_: [ops.where(mask, _ranks(mask), size)])
    return ops.reshape(ops.narrow(filled, 0, 0, size), shape)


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
    rows, sought, size = ops.cast(rows, dtype), typed(x, dtype), rows.shape[-1]
    # A binary search, with as many steps as the longest row could need.
    count = ops.full(sought.shape, 0, I64)
    for power in reversed(range(int(min(sym.bounds(size)[1], 1 << 32)).bit_length())):
        trial = count + (1 << power)
        at = ops.minimum(trial, size) - 1
        seen = ops.take(rows, at, 0) if rows.rank == 1 else gather(rows, -1, at)
        passed = ~(seen > sought if right or side == "right" else seen >= sought)
        count = ops.where(passed & (trial <= size), trial, count)
    return ops.cast(count, result)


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
