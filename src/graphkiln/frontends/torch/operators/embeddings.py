"""Embeddings and bags of them, with their gradients."""

from graphkiln import ops
from graphkiln.base.dtypes import I64
from graphkiln.frontends.torch.operators.counting import run_numbers
from graphkiln.frontends.torch.operators.indexing import index_add, index_reduce
from graphkiln.frontends.torch.operators.operands import DTypes, Results, aten, converted, from_front
from graphkiln.graph import Value
from graphkiln.ops.nn.embedding import embedding_gradient
from graphkiln.symbolic import Dim

# Torch's numbers for the ways to combine a bag. The third is the sum.
_MEAN, _MAX = 1, 2


aten("embedding_dense_backward")(embedding_gradient)


@aten("embedding")
def embedding(table: Value, indices: Value, *gradient_settings: object) -> Value:
    return ops.take(table, from_front(indices, table.shape[0]), 0)


def _bags(indices: Value, offsets: Value, count: Dim, padding: int) -> tuple[Value, Value]:
    """The bag of each index, and the size of each bag. Padding, and what lies past the end, go to one more bag."""
    bags = ops.where(ops.equal(indices, padding), count, run_numbers(offsets, indices.size))
    return bags, index_add(ops.full([count + 1], 0, I64), 0, bags, ops.lift(1))


@aten("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
    *,
    result: DTypes,
) -> Results:
    count, indices = offsets.size - int(has_last_offset), ops.cast(indices, I64)
    (bags, sizes), rows = _bags(indices, offsets, count, padding), ops.widen(embedding(table, indices))
    rows = rows if weights is None else rows * ops.unsqueeze(ops.widen(weights), [1])
    zeros, winners = ops.full((count + 1, table.shape[1]), 0, rows.dtype), sizes
    y = index_reduce(zeros, 0, bags, rows, "amax" if mode == _MAX else "sum", include_self=mode != _MAX)
    if mode == _MEAN:
        y /= ops.cast(ops.unsqueeze(ops.maximum(sizes, 1), [1]), y.dtype)
    if mode == _MAX:
        places = ops.where(rows < ops.take(y, bags, 0), indices.size, ops.iota(rows.shape, lambda i, _: i))
        firsts = index_reduce(ops.broadcast_to(ops.lift(indices.size), y.shape), 0, bags, places, "amin")
        winners = ops.take(ops.pad(indices, [(0, 1)]), firsts, 0)
    y, sizes, winners = (ops.narrow(x, 0, 0, count) for x in (y, sizes, winners))
    return converted([y, bags, sizes, winners], result)


@aten("_embedding_bag_backward")
def embedding_bag_backward(
    dy: Value,
    indices: Value,
    offsets: Value,
    bags: Value,
    sizes: Value,
    winners: Value,
    count: Dim,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: int = -1,
) -> Value:
    bags, sizes = _bags(ops.cast(indices, I64), offsets, dy.shape[0], padding)
    sizes = ops.unsqueeze(ops.narrow(sizes, 0, 0, dy.shape[0]), [1])
    if mode == _MAX:
        zeros = ops.full((count, dy.shape[1]), 0, dy.dtype)
        return ops.scatter(zeros, ops.where(sizes > 0, dy, 0), lambda _, column: (winners, column), "add")
    shares = dy / ops.cast(ops.maximum(sizes, 1), dy.dtype) if mode == _MEAN else dy
    rows = ops.take(ops.pad(shares, [(0, 1)]), bags, 0)
    rows = rows if weights is None else rows * ops.unsqueeze(weights, [1])
    return embedding_gradient(rows, indices, count, padding, by_frequency)


@aten("_embedding_bag_per_sample_weights_backward")
def embedding_bag_weights_backward(
    dy: Value, table: Value, indices: Value, offsets: Value, bags: Value, mode: int, padding: int = -1
) -> Value:
    bags, _ = _bags(ops.cast(indices, I64), offsets, dy.shape[0], padding)
    return ops.reduce("add", ops.take(ops.pad(dy, [(0, 1)]), bags, 0) * embedding(table, indices), [1], keepdims=False)
