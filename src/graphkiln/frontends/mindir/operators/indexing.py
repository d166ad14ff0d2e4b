"""Gathers, and the scatters that are their gradients."""

from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.mindir.operators.codes import Code, decode, length_of, positive
from graphkiln.frontends.mindir.operators.creation import fill_like, scalar
from graphkiln.frontends.mindir.registry import Ref, Shape, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math import selection
from graphkiln.ops.math.indexing import by_coordinates, by_elements
from graphkiln.ops.nn.embedding import embedding_gradient
from graphkiln.ops.primitives.reductions import Combiner

_COMBINERS: dict[Code, Combiner | None] = {0: None, 1: "add", 2: "mul", "none": None, "add": "add"}


def _covering(x: Value, shape: Shape) -> Value:
    """`x`, provided that its first axes are as long as in `shape`. Nothing else checks an index that is no tensor."""
    problem = f"indices of the shape {list(shape)} do not fit {list(x.shape)}"
    if len(shape) > x.rank:
        raise ModelError(problem)
    for count, size in zip(shape, x.shape):
        x = ops.require(x, sym.at_most(count, size), problem)
    return x


@mindir_op("Gather")
def gather(x: Value, indices: Value, axis: int, batch: int = 0) -> Value:
    if not batch:
        return ops.take(x, indices, axis)
    axis, batch = ops.normalize_axis(axis, x.rank), batch + indices.rank * (batch < 0)
    if not 0 <= batch <= min(axis, indices.rank):
        raise ModelError(
            f"{list(x.shape)} and the indices {list(indices.shape)} cannot share {batch} axes before {axis}"
        )
    x, after = _covering(x, indices.shape[:batch]), axis + indices.rank - batch
    shape = (*indices.shape[:batch], *x.shape[batch:axis], *indices.shape[batch:], *x.shape[axis + 1 :])
    chosen = ops.reindex(indices, shape, lambda *i: (*i[:batch], *i[axis:after]))
    return ops.gather(x, shape, lambda *i: (*i[:axis], chosen, *i[after:]))


@mindir_op("IndexSelect")
def index_select(x: Value, axis: int, indices: Value) -> Value:
    return ops.take(x, ops.reshape(indices, [indices.size]), axis)


@mindir_op("IndexAddExt")
def index_add(x: Value, axis: int, indices: Value, rows: Value, alpha: float = 1) -> Value:
    axis = ops.normalize_axis(axis, x.rank)
    chosen = ops.reshape(indices, [length_of(rows, axis)] + [1] * (x.rank - axis - 1))
    x, target = by_elements(x, axis, chosen, rows.shape)
    return ops.scatter(x, rows * alpha, target, "add")


@mindir_op("IndexAdd")
def index_add_in_place(x: Ref, indices: Value, rows: Value, *, axis: int) -> Value:
    return x.store(index_add(x.value, axis, indices, rows))


@mindir_op("Embedding")
def embedding(indices: Value, table: Value, padding: Any, max_norm: float | None, *_: Any) -> Value:
    if max_norm is not None:
        raise UnsupportedError("max_norm is not supported")
    return ops.take(table, indices, 0)


@mindir_op("EmbeddingDenseBackward")
def embedding_backward(dy: Value, indices: Value, count: int, padding: int | None, by_frequency: bool) -> Value:
    row = -1 if padding is None else padding % positive(count, "the count")
    return embedding_gradient(dy, indices, count, row, by_frequency)


@mindir_op("UnsortedSegmentSum")
def segment_sum(x: Value, segments: Value, count: Shape) -> Value:
    """A negative segment is left out."""
    lead, row = segments.rank, x.shape[segments.rank :]
    chosen = ops.reshape(segments, x.shape[:lead] + (1,) * len(row))
    target, terms = ops.maximum(chosen, 0), ops.where(chosen < 0, 0, x)
    return ops.scatter(ops.full(count + row, 0, x.dtype), terms, lambda *i: (target, *i[lead:]), "add")


@mindir_op("GatherD")
def gather_elements(x: Value, axis: int, indices: Value) -> Value:
    x, source = by_elements(x, axis, indices)
    return ops.gather(x, indices.shape, source)


@mindir_op("Scatter", "ScatterValue")
def scatter_elements(x: Value, axis: int, indices: Value, source: Any, reduce: Code = 0) -> Value:
    source = source if isinstance(source, Value) else scalar(source, x.dtype)
    if source.rank not in (0, indices.rank):
        raise ModelError(f"indices of the shape {list(indices.shape)} do not fit {list(source.shape)}")
    updates = ops.reindex(_covering(source, indices.shape[: source.rank]), indices.shape, lambda *i: i[: source.rank])
    x, target = by_elements(x, axis, indices)
    return ops.scatter(x, updates, target, decode(_COMBINERS, reduce, "reduction"))


@mindir_op("ScatterAddExt")
def scatter_add(x: Value, axis: int, indices: Value, source: Value) -> Value:
    return scatter_elements(x, axis, indices, source, "add")


@mindir_op("TensorScatterElements")
def tensor_scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduce: Code) -> Value:
    return scatter_elements(x, axis, indices, updates, reduce)


@mindir_op("GatherDGradV2")
def gather_elements_gradient(x: Value, axis: int, indices: Value, dy: Value) -> Value:
    return scatter_add(fill_like(x, 0), axis, indices, dy)


@mindir_op("GatherNd", "GatherNdExt")
def gather_nd(x: Value, indices: Value) -> Value:
    return ops.gather(x, *by_coordinates(x, indices))


@mindir_op("NonZero")
def non_zero(x: Value, *, scope: ops.Scope) -> Value:
    return ops.transpose(selection.coordinates(ops.nonzero(x, scope), x.shape), (1, 0))


@mindir_op("MaskedSelect")
def masked_select(x: Value, mask: Value, *, scope: ops.Scope) -> Value:
    return selection.masked_select(x, mask, scope)
