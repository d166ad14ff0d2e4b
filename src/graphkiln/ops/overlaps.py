"""Windows in reverse: each input cell is spread over a window of the result, and the overlaps are summed.

A Window here describes the forward operation, so its padding is cropped from the result. It may be negative.
"""

from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.core import require
from graphkiln.ops.elementwise import cast, copy, equal, where
from graphkiln.ops.movement import pad
from graphkiln.ops.reductions import reduce, widen
from graphkiln.ops.views import along, iota, reindex, reshape, unsqueeze
from graphkiln.ops.windows import Window, conv
from graphkiln.symbolic import Dim, Shape


def spread_length(window: Window, positions: Dim) -> Dim:
    """The least length over which a window has this many positions."""
    return (positions - 1) * window.stride + window.reach - window.before - window.after


def conv_transpose(
    x: Value, weights: Value, windows: Sequence[Window], groups: int = 1, bias: Value | None = None
) -> Value:
    """For x [batch, *space, channels] and weights [channels, *window, outputs / groups].

    The results at one phase of the stride are an ordinary convolution with every stride-th tap. So one convolution
    computes all phases as further output channels, and a view interleaves them.
    """
    problem = f"cannot spread {x.shape[-1]} channels in {groups} groups with the filters {weights.type}"
    if groups < 1 or x.rank != len(windows) + 2 or weights.rank != x.rank:
        raise ModelError(problem)
    weights = require(weights, sym.equal(weights.shape[0] % groups, 0), problem)
    rank, inputs, outputs = len(windows), weights.shape[0] // groups, weights.shape[-1]
    lengths = [spread_length(w, n) for w, n in zip(windows, x.shape[1:])]
    for length in lengths:
        x = require(x, sym.at_most(1, length), f"the padding leaves a result of {lengths}")
    forward, skips = [], []
    for axis, w in enumerate(windows, 1):
        # Without a stride there is one phase, and the convolution can do the dilating.
        dilation = w.dilation if w.stride == 1 else 1
        weights = weights if dilation == w.dilation else _dilate(weights, axis, w.dilation)
        taps = sym.ceildiv(weights.shape[axis], w.stride)
        weights = pad(weights, [(0, 0)] * axis + [(0, taps * w.stride - weights.shape[axis])])
        back = (taps - 1) * dilation
        before = sym.maximum(back - w.before // w.stride, 0)
        forward.append(Window(taps, 1, dilation, before, sym.maximum((w.reach - 1 - w.after) // w.stride, 0)))
        skips.append(w.before - (back - before) * w.stride)
    channels, sizes = (groups, *(w.stride for w in windows), outputs), [w.size for w in forward]

    def tap(group: Dim, *i: Dim) -> Shape:
        cells = ((size - 1 - t) * w.stride + phase for w, size, phase, t in zip(windows, sizes, i, i[rank + 1 :]))
        return (group * inputs + i[-1], *cells, i[rank])

    filters = reshape(reindex(weights, (*channels, *sizes, inputs), tap), (sym.product(channels), *sizes, inputs))
    phases = conv(x, filters, forward, groups)
    if bias is not None:
        # Before the interleaving, where it is the convolution's epilogue.
        bias = reindex(reshape(bias, (groups, outputs)), channels, lambda *i: (i[0], i[-1]))
        phases += reshape(bias, [bias.size])

    def cell(n: Dim, *i: Dim) -> Shape:
        at = [(position + skip, w.stride) for position, skip, w in zip(i, skips, windows)]
        channel = (i[-1] // outputs, *(a % stride for a, stride in at), i[-1] % outputs)
        return (n, *(a // stride for a, stride in at), sym.flatten(channel, channels))

    # The copy fuses with what follows, and shows the choice of layouts that the channels are last.
    return copy(reindex(phases, (x.shape[0], *lengths, groups * outputs), cell))


def _dilate(x: Value, axis: int, dilation: int) -> Value:
    size = x.shape[axis]
    spaced = pad(unsqueeze(x, [axis + 1]), [(0, 0)] * (axis + 1) + [(0, dilation - 1)])
    merged = reshape(spaced, (*x.shape[:axis], size * dilation, *x.shape[axis + 1 :]))
    return along(merged, axis, (size - 1) * dilation + 1, lambda i: i)


def overlap_add(x: Value, windows: Sequence[Window], space: Shape) -> Value:
    """[*batch, *window, *positions] to [*batch, *space]."""
    total, first = widen(x), x.rank - 2 * len(windows)
    for window, length in zip(windows, space, strict=True):
        # Each step takes away the first axis of the window, so the next positions are always in the same place.
        total = _overlap_axis(total, first, first + len(windows), window, length)
    return cast(total, x.dtype)


def _overlap_axis(x: Value, taps: int, positions: int, w: Window, length: Dim) -> Value:
    # Without dilation, only every stride-th tap can reach a cell.
    step = w.stride if w.dilation == 1 else 1
    shape = list(x.shape)
    shape[taps], shape[positions] = sym.ceildiv(w.size, step), length

    def source(*i: Dim) -> list[Dim]:
        index, cell = list(i), i[positions] + w.before
        index[taps] = sym.minimum(cell % step + i[taps] * step, w.size - 1)
        position = (cell - index[taps] * w.dilation) // w.stride
        index[positions] = sym.minimum(sym.maximum(position, 0), x.shape[positions] - 1)
        return index

    def miss(*i: Dim) -> Dim:
        """Zero where the source was not clamped or rounded."""
        tap = (i[positions] + w.before) % step + i[taps] * step
        gap = source(*i)[positions] * w.stride + tap * w.dilation - i[positions] - w.before
        return sym.maximum(sym.maximum(gap, -gap), tap - w.size + 1)

    hits = equal(iota([n if axis in (taps, positions) else 1 for axis, n in enumerate(shape)], miss), 0)
    return reduce("add", where(hits, reindex(x, shape, source), 0), [taps], keepdims=False)
