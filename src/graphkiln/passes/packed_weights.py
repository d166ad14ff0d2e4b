"""Keeping weights packed that a model dequantises before it multiplies by them or picks their rows."""

from functools import cache

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.graph import Graph, Node, Value
from graphkiln.ops.nn.block_formats import BlockMatrix
from graphkiln.ops.nn.block_scaled import linear, take_rows
from graphkiln.ops.nn.repacking import DequantiseBlocks, repack_integers
from graphkiln.ops.primitives.elementwise import late_cast
from graphkiln.ops.primitives.movement import gather_at
from graphkiln.passes.matching import distinct_shape
from graphkiln.passes.rewrite import rewrite


def keep_weights_packed(graph: Graph) -> Graph:
    """Where the blocks do not suit a `BlockMatrix`, each run dequantises what it needs."""
    matrix_of = cache(_matrix)

    def rule(node: Node, old: Node) -> Value | None:
        if not isinstance(node.op, ops.MatMul | ops.Gather):
            return None
        source, view = ops.as_view(node.inputs[isinstance(node.op, ops.MatMul)])
        if not isinstance(op := source.op, DequantiseBlocks):
            return None
        if isinstance(gather := node.op, ops.MatMul):
            *_, depth, column = ops.index_of(view.shape)
            axis = _row_axis(source, view.offset, (column, depth), (view.shape[-1], view.shape[-2]))
            if axis is not None and (matrix := matrix_of(source, axis)):
                return linear(node.inputs[0], matrix)
            weights = op.decompose(*(late_cast(x, x.dtype) for x in source.node.inputs))
            return ops.apply(node.op, node.inputs[0], ops.view(weights, view))
        table, *indices = node.inputs
        if table is source and len(indices) == 1 and gather.shape and distinct_shape(indices[0])[-1] == 1:
            at = gather.picks[0].expr, ops.index_of(gather.shape)[-1]
            axis = _row_axis(source, gather.offset, at, (sym.extent(gather.picks[0]), gather.shape[-1]))
            if axis is not None and (matrix := matrix_of(source, axis)):
                return take_rows(matrix, ops.squeeze(ops.narrow(indices[0], -1, 0, 1), [-1]))
        return op.picked(lambda x: gather_at(ops.view(x, view), gather, indices), *source.node.inputs)

    return rewrite(graph, rule)


def _row_axis(source: Value, offset: sym.Dim, index: sym.Shape, shape: sym.Shape) -> int | None:
    """0 if an index map shows the whole of a matrix, and 1 if it shows it transposed."""
    for axis, order in enumerate((1, -1)):
        if source.shape == shape[::order] and offset == sym.flatten(index[::order], source.shape):
            return axis
    return None


def _matrix(weights: Value, row_axis: int) -> BlockMatrix | None:
    assert isinstance(weights.op, DequantiseBlocks)
    height, length = weights.op.block[row_axis], weights.op.block[1 - row_axis]
    codes, scales, zeros = (ops.array_of(ops.move_axis(x, row_axis, 0)) for x in weights.node.inputs)
    if codes is None or scales is None or zeros is None or (length == 1 and codes.shape[1] > 1):
        return None
    return repack_integers(codes, length, *(x.repeat(height, 0)[: len(codes)] for x in (scales, zeros)))
