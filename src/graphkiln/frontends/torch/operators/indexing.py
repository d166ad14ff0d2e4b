"""Reading and writing at positions that come from data."""

from collections.abc import Sequence
from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64, U8
from graphkiln.frontends.torch.operators.arithmetic import floor_divide
from graphkiln.frontends.torch.operators.operands import (
    at_least_vector,
    aten,
    from_front,
    scaled,
    typed,
)
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math import selection
from graphkiln.ops.math.arranging import flat, put_at
from graphkiln.ops.math.indexing import Index, by_arrays, by_elements
from graphkiln.symbolic import Shape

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
    return by_arrays(x, arrays, together=max(arrays) - min(arrays) < len(arrays))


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
    x = at_least_vector(x)
    return by_elements(x, dim, from_front(at_least_vector(indices), x.shape[dim]))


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
    rows, target = by_elements(rows, axis, at, update.shape)
    return ops.reshape(_combine(rows, update, target, reduce, include_self), x.shape)


@aten("index_add")
def index_add(x: Value, dim: int, indices: Value, source: Value, *, alpha: Operand = 1) -> Value:
    return index_reduce(x, dim, indices, source if alpha == 1 else scaled(source, alpha), "add")


@aten("put")
def put(x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    return put_at(x, flat(indices), flat(source), accumulate)


@aten("masked_select")
def masked_select(x: Value, mask: Value, *, scope: ops.Scope) -> Value:
    return selection.masked_select(x, mask, scope)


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
