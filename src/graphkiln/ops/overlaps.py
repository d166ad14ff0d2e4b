"""Windows in reverse: each input cell is spread over a window of the result, and the overlaps are summed.

A Window here describes the forward operation, so its padding is cropped from the result. It may be negative.
"""

import itertools
import math
from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.core import require
from graphkiln.ops.elementwise import cast, copy, equal, where
from graphkiln.ops.movement import concat, pad
from graphkiln.ops.reductions import reduce, widen
from graphkiln.ops.views import along, full, iota, reindex, reshape, unsqueeze
from graphkiln.ops.windows import Window, conv, slid
from graphkiln.symbolic import Dim, Shape

# Each phase may have a convolution of its own, if they are this few and each has this many channels.
_MOST_PHASES, _FEW_OUTPUTS = 4, 16


def spread_length(window: Window, positions: Dim) -> Dim:
    """The least length over which a window has this many positions."""
    return (positions - 1) * window.stride + window.reach - window.before - window.after


def conv_transpose(
    x: Value, weights: Value, windows: Sequence[Window], groups: int = 1, bias: Value | None = None
) -> Value:
    """For x [batch, *space, channels] and weights [channels, *window, outputs / groups].

    The results at one phase of the stride are an ordinary convolution with every stride-th tap. So one convolution
    computes all phases as further output channels, and a view interleaves them. Where many of its taps would be
    zeros, each phase has its own.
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
        back = (taps - 1) * dilation
        before = sym.maximum(back - w.before // w.stride, 0)
        forward.append(Window(taps, 1, dilation, before, sym.maximum((w.reach - 1 - w.after) // w.stride, 0)))
        skips.append(w.before - (back - before) * w.stride)
    strides, sizes = [w.stride for w in windows], [w.size for w in forward]

    def filters(source: Value, first: Shape, count: Shape, skipped: Shape) -> Value:
        """For a block of phases, without the first taps."""

        def tap(group: Dim, *i: Dim) -> Shape:
            along_axes = zip(strides, sizes, skipped, first, i, i[rank + 1 :])
            cells = ((size - 1 - skip - t) * stride + low + phase for stride, size, skip, low, phase, t in along_axes)
            return (group * inputs + i[-1], *cells, i[rank])

        window = [size - skip for size, skip in zip(sizes, skipped)]
        return reshape(reindex(source, (groups, *count, outputs, *window, inputs), tap), (-1, *window, inputs))

    def one_phase(phase: Shape) -> Value:
        idle = [n - sym.ceildiv(w.reach - p, w.stride) if w.stride > 1 else 0 for w, n, p in zip(windows, sizes, phase)]
        if any(skip == size for skip, size in zip(idle, sizes)):
            return full(slid(x.shape, forward, outputs), 0, x.dtype)
        cropped = pad(x, [(0, 0), *((w.before, w.after) for w in forward)])
        cropped = pad(cropped, [(0, 0), *((-skip, 0) for skip in idle)])
        own = [Window(w.size - skip, 1, w.dilation) for w, skip in zip(forward, idle)]
        return conv(cropped, filters(weights, phase, (1,) * rank, tuple(idle)), own)

    channels, taps_used = (groups, *strides, outputs), sym.product(w.size for w in windows)
    known = not sym.symbols(*sizes, *(n for w in windows for n in (w.before, w.after)))
    wasteful = known and 2 * sym.nominal(sym.product([*sizes, *strides])) >= 3 * sym.nominal(taps_used)
    if wasteful and groups == 1 and math.prod(strides) <= _MOST_PHASES and sym.nominal(outputs) >= _FEW_OUTPUTS:
        phases = concat([one_phase(phase) for phase in itertools.product(*map(range, strides))], -1)
    else:
        whole = pad(weights, [(0, 0), *((0, n * s - have) for n, s, have in zip(sizes, strides, weights.shape[1:]))])
        phases = conv(x, filters(whole, (0,) * rank, tuple(strides), (0,) * rank), forward, groups)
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
