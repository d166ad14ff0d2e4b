"""Choosing a kernel for each matmul, convolution, pool and attention, and putting its operands in the form it reads."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32
from graphkiln.graph import Graph, Node, Parameter, Value
from graphkiln.ops.gradients import WeightGradient
from graphkiln.passes import rewrite
from graphkiln.passes.layout import memory_order
from graphkiln.passes.matching import unbroadcast
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu import winograd
from graphkiln.targets.cpu.attention import TiledAttention, matrix_strides
from graphkiln.targets.cpu.gemm import Gemm
from graphkiln.targets.cpu.outer import outer_products
from graphkiln.targets.cpu.panels import pack_panels
from graphkiln.targets.cpu.sliding import MAX_TAPS, Sliding
from graphkiln.targets.cpu.target import Target

# With no more channels than this, as in a picture, a convolution reads them as planes if that is how they lie.
_FEW_CHANNELS = 4
_Heavy = ops.MatMul | ops.Conv | ops.Pool | ops.Attention | WeightGradient


def select_kernels(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, old: Node) -> Value | None:
        if not isinstance(node.op, _Heavy):
            return None
        return ops.cast(_select(node.op, [ops.widen(x) for x in node.inputs], target), node.outputs[0].dtype)

    return rewrite(graph, rule)


def _select(op: _Heavy, inputs: list[Value], target: Target) -> Value:
    x = inputs[0]
    if isinstance(op, ops.Attention):
        return _attention(op, *inputs)
    if isinstance(op, ops.MatMul):
        return _matmul(x, inputs[1], target)
    if isinstance(op, ops.Conv):
        return _conv(op, x, inputs[1], target)
    if isinstance(op, WeightGradient):
        return _weight_gradient(op, x, inputs[1], target)
    if _can_slide(x, op.windows):
        return ops.apply(Sliding(op.combiner, op.windows, "pool"), _channels_last(x))
    cells = _unfold(_pad(x, op.windows, ops.identity(op.combiner, x.dtype)), op.windows)
    return ops.reduce(op.combiner, cells, range(x.rank - 1, cells.rank - 1), keepdims=False)


def _is_direct(x: Value) -> bool:
    """Whether a tuned kernel, which reads elements many times and in any order, may read `x` where it lies."""
    return not isinstance(ops.as_view(x)[0].op, ops.View) and _layout(x) != "mapped"


def _layout(x: Value) -> str:
    return op.layout if isinstance(op := ops.as_view(x)[0].op, Parameter) else "contiguous"


def _with_contiguous_rows(x: Value) -> Value:
    """`x`, copied unless it is linear along its last two axes and contiguous along the last."""
    strides = matrix_strides(ops.as_view(x)[1])
    if _is_direct(x) and strides and (strides[1] == 1 or x.shape[-1] == 1):
        return x
    return ops.broadcast_to(ops.copy(_one_of_each(x, 1)), x.shape)


def _is_lying(x: Value) -> bool:
    """Whether `x` is contiguous down its columns, and not along its rows."""
    view, corner = ops.as_view(x)[1], [0] * (x.rank - 2)
    down, across = (view.at([*corner, *step]) - view.at([*corner, 0, 0]) for step in ((1, 0), (0, 1)))
    return _is_direct(x) and 1 not in x.shape[-2:] and down == 1 and across != 1


def _one_of_each(x: Value, whole: int) -> Value:
    """`x` without the repeats of a broadcast, except along its last `whole` axes."""
    small = unbroadcast(x)
    return ops.broadcast_to(small, small.shape[:-whole] + x.shape[-whole:])


def _matmul(a: Value, b: Value, target: Target) -> Value:
    shape = (*a.shape[:-1], b.shape[-1])
    if a.dtype is not F32 or b.shape[-1] == 1:
        columns = ops.unsqueeze(ops.move_axis(b, -1, -2), [-3])
        return ops.reduce("add", ops.unsqueeze(a, [-2]) * columns, [-1], keepdims=False)
    if _is_lying(a) and not ops.is_constant(b) and _one_of_each(b, 2).shape == b.shape:
        return outer_products(_with_contiguous_rows(ops.move_axis(a, -1, -2)), _with_contiguous_rows(b), target)
    # Trailing batch axes along which b repeats are just more rows.
    b = _one_of_each(b, 2)
    rank = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if size != 1), default=0)
    panels = pack_panels(ops.squeeze(b, range(rank, b.rank - 2)), target)
    panels = ops.broadcast_to(panels, a.shape[:rank] + panels.shape[rank:])
    # Rows are read an element at a time, so an input that is not to be copied can keep whatever strides it has.
    in_place = _layout(a) == "strided" and matrix_strides(ops.as_view(a)[1])
    return ops.apply(Gemm(shape, b.shape[-1]), a if in_place else _with_contiguous_rows(a), panels)


def _channels_last(x: Value) -> Value:
    strides = ops.as_view(x)[1].strides
    return x if _is_direct(x) and strides and (strides[1][-1] == 1 or x.shape[-1] == 1) else ops.copy(x)


def _can_slide(x: Value, windows: Sequence[ops.Window]) -> bool:
    return x.dtype is F32 and isinstance(taps := windows[-1].size, int) and taps <= MAX_TAPS


def _pad(x: Value, windows: Sequence[ops.Window], fill: float = 0) -> Value:
    """Pad in the order in which `x` lies in memory."""
    widths = [(0, 0), *((window.before, window.after) for window in windows), (0, 0)]
    order = memory_order(x) or list(range(x.rank))
    padded = ops.pad(ops.transpose(x, order), [widths[axis] for axis in order], fill=fill)
    return ops.transpose(padded, [order.index(axis) for axis in range(x.rank)])


def _unfold(x: Value, windows: Sequence[ops.Window]) -> Value:
    """A view [batch, *positions, *window, channels] of a padded tensor."""
    counts = [(length - w.reach) // w.stride + 1 for w, length in zip(windows, x.shape[1:])]

    def index(batch: Dim, *i: Dim) -> list[Dim]:
        return [batch, *(at * w.stride + tap * w.dilation for w, at, tap in zip(windows, i, i[len(windows) :])), i[-1]]

    return ops.reindex(x, (x.shape[0], *counts, *(w.size for w in windows), x.shape[-1]), index)


def _conv(op: ops.Conv, x: Value, weights: Value, target: Target) -> Value:
    shape, groups, rank = op.infer(x, weights).shape, op.groups, len(op.windows)
    if groups > 1 and weights.shape[-1] == 1 and _can_slide(x, op.windows):
        if (copies := shape[-1] // groups) != 1:
            x = ops.copy(ops.along(x, -1, shape[-1], lambda channel: channel // copies))
        taps = ops.copy(ops.move_axis(ops.squeeze(weights, [-1]), 0, -1))
        return ops.apply(Sliding("add", op.windows, "depthwise"), _channels_last(x), taps)

    if not op.exact and (tile := winograd.choose_tile(op.windows, groups, x, shape[-1], ops.is_constant(weights))):
        return winograd.convolve(op, _channels_last(x), weights, tile, target)

    planar = (
        sym.nominal(x.shape[-1]) <= _FEW_CHANNELS
        and _is_direct(x)
        and memory_order(x) == [0, rank + 1, *range(1, rank + 1)]
    )
    cells = _unfold(_pad(x if planar else _channels_last(x), op.windows), op.windows)
    # Rows are [groups, batch, *positions, *window, channels], and the filters [groups, *window, channels, outputs].
    per_group, outputs = weights.shape[-1], shape[-1] // groups
    rows = ops.reindex(cells, (groups, *cells.shape[:-1], per_group), lambda g, *i: (*i[:-1], g * per_group + i[-1]))
    filters = ops.reindex(weights, (groups, *weights.shape[1:], outputs), lambda g, *i: (g * outputs + i[-1], *i[:-1]))
    if planar:
        rows, filters = ops.move_axis(rows, -1, rank + 2), ops.move_axis(filters, -2, 1)
    if x.dtype is not F32:
        products = ops.unsqueeze(rows, [-1]) * ops.unsqueeze(filters, range(1, rank + 2))
        total = ops.reduce("add", products, range(rank + 2, rows.rank), keepdims=False)
        return ops.reshape(ops.move_axis(total, 0, -2), shape)
    panels = pack_panels(filters, target, rank + 1)
    return ops.apply(Gemm(shape, outputs, rank + 1, side_by_side=True, name="conv"), rows, panels)


def _weight_gradient(op: WeightGradient, x: Value, dy: Value, target: Target) -> Value:
    windows, groups, rank = op.windows, op.groups, len(op.windows)
    outputs, inputs, window = dy.shape[-1] // groups, x.shape[-1] // groups, [w.size for w in op.windows]

    def by_group(y: Value, size: Dim) -> Value:
        return ops.reindex(y, (groups, *y.shape[:-1], size), lambda g, *i: (*i[:-1], g * size + i[-1]))

    if x.dtype is not F32 or sym.symbols(*window) or (groups > 1 and inputs == 1):
        cells = _unfold(_pad(_channels_last(x), windows), windows)
        shape = (*cells.shape[:-1], inputs, dy.shape[-1])
        seen = ops.reindex(cells, shape, lambda *i: (*i[:-2], i[-1] // outputs * inputs + i[-2]))
        total = ops.reduce("add", seen * ops.unsqueeze(dy, range(rank + 1, 2 * rank + 2)), range(rank + 1), False)
        return ops.transpose(total, [rank + 1, rank, *range(rank)])
    if tile := winograd.choose_tile(windows, groups, x, outputs, fixed=False):
        return winograd.weight_gradient(windows, _channels_last(x), _channels_last(dy), tile, target)
    whole, last, dy = op.infer(x, dy).shape, windows[-1], by_group(_channels_last(dy), outputs)
    if groups > 1 or sym.nominal(inputs) >= target.lanes or last.dilation > 1:
        return ops.reshape(outer_products(dy, by_group(_channels_last(x), inputs), target, windows), whole)
    # Too few channels to fill a vector: the cells along the window's last axis count as more of them.
    padded, run = ops.copy(_pad(x, windows)), last.size * inputs
    flat = ops.reshape(padded, (*padded.shape[:-2], -1))
    shape = (1, *flat.shape[:-1], dy.shape[-2], run)
    runs = ops.reindex(flat, shape, lambda _, *i: (*i[:-2], i[-2] * last.stride * inputs + i[-1]))
    total = outer_products(dy, runs, target, [*(replace(w, before=0, after=0) for w in windows[:-1]), ops.Window(1)])
    return ops.move_axis(ops.reshape(total, (outputs, last.size, inputs, *window[:-1])), 1, -1)


def _attention(op: ops.Attention, q: Value, k: Value, v: Value, *masks: Value) -> Value:
    def readable(x: Value) -> Value:
        return x if _is_direct(x) and matrix_strides(ops.as_view(x)[1]) else _with_contiguous_rows(x)

    def by_key(mask: Value) -> Value:
        mask = ops.move_axis(mask, -1, -2)
        if unbroadcast(mask).shape[-1] == 1:
            return ops.broadcast_to(readable(unbroadcast(mask)), mask.shape)
        return _with_contiguous_rows(mask)

    order = memory_order(q)
    heads_inside = q.rank > 2 and order is not None and order.index(q.rank - 2) < order.index(q.rank - 3)
    operands = _with_contiguous_rows(q), readable(k), readable(v), *map(by_key, masks)
    result = ops.apply(TiledAttention(op, heads_inside), *operands)
    return ops.move_axis(result, -2, -3) if heads_inside else result
