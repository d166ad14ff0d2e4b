"""Turning the products of a model in QDQ form into products of integers."""

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I32
from graphkiln.graph import Graph, Node, Value
from graphkiln.ops.nn.quantisation import Dequantise, centred
from graphkiln.passes.matching import unbroadcast
from graphkiln.passes.rewrite import rewrite

# No more products of differences of bytes than this can leave int32.
_DEEPEST = (1 << 31) // (255 * 255)


def fuse_quantised_products(graph: Graph) -> Graph:
    """Where both operands are dequantised by scales that are constant along the depth, scale the result instead."""

    def rule(node: Node, old: Node) -> Value | None:
        if not isinstance(node.op, ops.MatMul | ops.Conv) or not (left := _steps(node.inputs[0])):
            return None
        if not (right := _steps(node.inputs[1])):
            return None
        (a, a_scale), (b, b_scale) = left, right
        if isinstance(node.op, ops.Conv):
            depth, steady = sym.product(b.shape[1:]), a_scale.size == 1 and b_scale.size == b_scale.shape[0]
            # A depthwise convolution has no dot products to gain from.
            steady, b_scale = steady and (node.op.groups == 1 or b.shape[-1] != 1), ops.move_axis(b_scale, 0, -1)
        else:
            depth, steady = a.shape[-1], a_scale.shape[-1] == b_scale.shape[-2] == 1
        if not steady or sym.bounds(depth)[1] > _DEEPEST:
            return None
        return ops.cast(ops.apply(node.op, a, b), F32) * (a_scale * b_scale)

    return rewrite(graph, rule)


def _steps(x: Value) -> tuple[Value, Value] | None:
    """The differences from the zero point, as int32, and the scale, if `x` is dequantised."""
    source, view = ops.as_view(x)
    if not isinstance(source.op, Dequantise):
        return None
    codes, scale, zero = source.node.inputs
    return ops.view(centred(codes, unbroadcast(zero), I32), view), unbroadcast(ops.view(scale, view))
