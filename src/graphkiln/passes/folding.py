"""Folding the scale and shift of a batch norm into the convolution or matmul before it."""

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import F32
from graphkiln.graph import Graph, Node, Value, readers
from graphkiln.passes.matching import as_halves, either_way, unbroadcast
from graphkiln.passes.rewrite import rewrite


def fold_scales(graph: Graph) -> Graph:
    """Requires propagated layouts, so that no view lies between a convolution and its batch norm."""
    users = readers(graph, nested=True)
    # Results that are a product with constant weights, plus perhaps a bias, and that one node alone reads.
    affine: dict[Value, tuple[Value, Value | None]] = {}

    def rule(node: Node, old: Node) -> Value | None:
        if len(node.outputs) != 1 or (y := node.outputs[0]).dtype is not F32:
            return None
        if isinstance(node.op, ops.Conv | ops.MatMul) and ops.is_constant(node.inputs[1]):
            product, bias = y, None
        elif folded := _fold(y, affine):
            product, bias = folded
            y = product if bias is None else product + bias
        else:
            return None
        if len(users.get(old.outputs[0], ())) == 1:
            affine[y] = product, bias
        return y

    return rewrite(graph, rule)


def _fold(y: Value, affine: dict[Value, tuple[Value, Value | None]]) -> tuple[Value, Value | None] | None:
    for x, other in (*either_way(y, "add"), *either_way(y, "mul")):
        if x not in affine or not ops.is_constant(ops.source_of(other)):
            continue
        channels, (product, bias) = unbroadcast(other), affine[x]
        values = ops.array_of(channels)
        if values is None or any(size != 1 for size in channels.shape[:-1]) or not np.isfinite(values).all():
            continue
        if y.op.label == "add":
            return product, channels if bias is None else bias + channels
        # A single factor costs nothing in the epilogue, and zero would hide an infinite product.
        # Scaled halves would need float32.
        if values.size > 1 and values.all() and not as_halves(product.node.inputs[1]):
            return _scale_weights(product, channels), None if bias is None else bias * channels
    return None


def _scale_weights(product: Value, scale: Value) -> Value:
    x, weights = product.node.inputs
    if isinstance(product.op, ops.Conv):
        return ops.apply(product.op, x, weights * ops.move_axis(scale, -1, 0))
    return ops.apply(product.op, x, ops.broadcast_to(unbroadcast(weights) * scale, weights.shape))
