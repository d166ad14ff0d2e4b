"""Windows in reverse: each input cell is spread over a window of the result, and the overlaps are summed.

A Window here describes the forward operation, so its padding is cropped from the result. It may be negative.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.control.primitives import branch
from graphkiln.ops.math.arithmetic import is_finite
from graphkiln.ops.nn.convolution import Window, conv, slid
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import array_of, require
from graphkiln.ops.primitives.elementwise import cast, copy, equal, where
from graphkiln.ops.primitives.movement import concat, pad
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.views import full, iota, move_axis, reindex, reshape, transpose, with_shape
from graphkiln.symbolic import Dim, Shape


def spread_length(window: Window, positions: Dim) -> Dim:
    """The least length over which a window has this many positions."""
    return (positions - 1) * window.stride + window.reach - window.before - window.after


def conv_transpose(
    x: Value,
    weights: Value,
    windows: Sequence[Window],
    groups: int = 1,
    bias: Value | None = None,
    check_weights: bool = True,
) -> Value:
    """For x [batch, *space, channels] and weights [channels, *window, outputs / groups].

    The results at one phase of the stride are an ordinary convolution with some of the taps. Phases with equally
    many taps are further output channels of one convolution, and a view interleaves them. No filter is padded with
    zeros, which would make NaN of an infinite input.

    Those convolutions pad their input, which would make NaN of a weight that is not finite, so such weights take a
    slower way. Without `check_weights`, those that come at run time are not tested.
    """
    problem = f"cannot spread {x.shape[-1]} channels in {groups} groups with the filters {weights.type}"
    if groups < 1 or x.rank != len(windows) + 2 or weights.rank != x.rank or x.dtype is not weights.dtype:
        raise ModelError(problem)
    if any(w.stride < 1 or w.dilation < 1 for w in windows):
        raise ModelError("strides and dilations must be positive")
    weights = require(weights, sym.equal(weights.shape[0] % groups, 0), problem)
    x = with_shape(x, (*x.shape[:-1], weights.shape[0]), problem)
    lengths = [spread_length(w, n) for w, n in zip(windows, x.shape[1:])]
    for length in lengths:
        x = require(x, sym.at_most(1, length), f"the padding leaves a result of {lengths}")
    bias = None if bias is None else reshape(bias, [groups * weights.shape[-1]])
    biases = [] if bias is None else [bias]

    def by_phases(x: Value, weights: Value, bias: Value | None = None) -> list[Value]:
        return [_by_phases(x, weights, windows, groups, bias)]

    def by_products(x: Value, weights: Value, *biases: Value) -> list[Value]:
        return [sum(biases, _by_products(x, weights, windows, groups))]

    if any(w.stride > 1 and sym.symbols(w.size) for w in windows) or _is_narrow(weights, windows, groups):
        return by_products(x, weights, *biases)[0]
    pads = any((forward.before, forward.after) != (0, 0) for forward in (_Phases(w).forward for w in windows))
    if (known := array_of(weights)) is not None:
        return (by_products if pads and not np.isfinite(known).all() else by_phases)(x, weights, *biases)[0]
    if not (pads and check_weights and x.dtype.is_float):
        return by_phases(x, weights, *biases)[0]
    finite = reduce("min", is_finite(weights), range(weights.rank))
    return branch(finite, [by_products, by_phases], [x, weights, *biases])[0]


def _is_narrow(weights: Value, windows: Sequence[Window], groups: int) -> bool:
    """Whether the phases would be several convolutions with mostly empty vectors, while all products are few."""
    inputs, *taps, outputs = map(sym.nominal, weights.shape)
    uneven = any(_Phases(w).longer for w in windows)
    return uneven and groups == 1 and weights.dtype is F32 and outputs <= 4 and math.prod(taps) * outputs <= inputs


@dataclass(frozen=True)
class _Phases:
    """The phases of the stride along one axis. Tap t is in phase t % count, and so are the cells that it reaches."""

    window: Window

    @property
    def gap(self) -> int:
        """The distance between the cells that any tap reaches."""
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def count(self) -> int:
        return self.window.stride // self.gap

    @property
    def longer(self) -> int:
        """How many phases, from the first on, have one tap more than the rest."""
        return sym.nominal(self.window.size % self.count)

    @property
    def forward(self) -> Window:
        """The convolution that computes the first phase."""
        w, step = self.window, self.window.dilation // self.gap
        taps = sym.ceildiv(w.size, self.count)
        first = sym.ceildiv(w.before // self.gap * self.gap - (self.count - 1) * w.dilation, w.stride)
        before, after = (taps - 1) * step - first, (w.reach - 1 - w.after) // w.stride
        return Window(taps, 1, step, sym.maximum(before, 0), sym.maximum(after, 0))

    def runs(self) -> list[tuple[int, int, Dim]]:
        """(first phase, phases, taps) of each run of phases with equally many taps."""
        taps = self.window.size // self.count
        return [(0, self.longer, taps + 1)] * (self.longer > 0) + [(self.longer, self.count - self.longer, taps)]

    def run_of(self, phase: Dim) -> tuple[Dim, Dim]:
        """(first phase, phases) of the run that holds a phase."""
        later = sym.minimum(sym.maximum(phase - self.longer + 1, 0), 1) if self.longer else 1
        return later * self.longer, self.longer + later * (self.count - 2 * self.longer)

    def locate(self, cell: Dim) -> tuple[Dim, Dim]:
        """(phase, position in the convolution's result) of a cell, or of the last one before it that a tap reaches."""
        w, forward = self.window, self.forward
        reached, step = (cell + w.before) // self.gap, forward.dilation
        phase = reached * pow(step, -1, self.count) % self.count
        return phase, (reached - phase * (step - 1)) // self.count + forward.before - (forward.reach - 1)


def _by_phases(x: Value, weights: Value, windows: Sequence[Window], groups: int, bias: Value | None) -> Value:
    rank, inputs, outputs = len(windows), weights.shape[0] // groups, weights.shape[-1]
    axes = [_Phases(w) for w in windows]
    forward, gaps = [axis.forward for axis in axes], any(axis.gap > 1 for axis in axes)
    blocks = list(itertools.product(*(axis.runs() for axis in axes)))

    def block(runs: Sequence[tuple[int, int, Dim]]) -> Value:
        firsts, counts, taps = zip(*runs)
        channels = (groups, *counts, outputs)

        def tap(group: Dim, *i: Dim) -> Shape:
            along_axes = zip(axes, firsts, taps, i, i[rank + 1 :])
            cells = ((size - 1 - t) * axis.count + first + phase for axis, first, size, phase, t in along_axes)
            return (group * inputs + i[-1], *cells, i[rank])

        if 0 in taps:
            result = full(slid(x.shape, forward, sym.product(channels)), 0, x.dtype)
        else:
            filters = reshape(reindex(weights, (*channels, *taps, inputs), tap), (sym.product(channels), *taps, inputs))
            if len(blocks) == 1:
                result = conv(x, filters, forward, groups)
            else:
                # All blocks read one padded copy, of which those with fewer taps skip the start.
                cropped = pad(x, [(0, 0), *((w.before, w.after) for w in forward)])
                cropped = pad(cropped, [(0, 0), *(((size - w.size) * w.dilation, 0) for w, size in zip(forward, taps))])
                own = [replace(w, size=size, before=0, after=0) for w, size in zip(forward, taps)]
                result = conv(cropped, filters, own, groups)
        if bias is None or gaps:
            return result
        # Before the interleaving, where it is the convolution's epilogue.
        return result + reshape(reindex(bias, channels, lambda *i: (i[0] * outputs + i[-1],)), [sym.product(channels)])

    def cell(n: Dim, *i: Dim) -> Shape:
        phases, positions = zip(*(axis.locate(at) for axis, at in zip(axes, i)))
        firsts, counts = zip(*(axis.run_of(phase) for axis, phase in zip(axes, phases)))
        earlier = sum(
            sym.product(counts[:number]) * first * math.prod(axis.count for axis in axes[number + 1 :])
            for number, first in enumerate(firsts)
        )
        own = (i[-1] // outputs, *(phase - first for phase, first in zip(phases, firsts)), i[-1] % outputs)
        return (n, *positions, earlier * groups * outputs + sym.flatten(own, (groups, *counts, outputs)))

    lengths = [spread_length(w, n) for w, n in zip(windows, x.shape[1:])]
    # The copy fuses with what follows, and shows the choice of layouts that the channels are last.
    result = copy(reindex(concat([*map(block, blocks)], -1), (x.shape[0], *lengths, groups * outputs), cell))
    if not gaps:
        return result
    misses = iota((*lengths, 1), lambda *i: sum((at + axis.window.before) % axis.gap for at, axis in zip(i, axes)))
    result = where(equal(misses, 0), result, 0)
    return result if bias is None else result + bias


def _by_products(x: Value, weights: Value, windows: Sequence[Window], groups: int) -> Value:
    """The definition itself, which multiplies by no padding: each tap's products, summed where they overlap."""
    (batch, *space, _), (channels, *window, outputs) = x.shape, weights.shape
    rank, inputs, pixels = len(windows), channels // groups, sym.product(x.shape[:-1])
    rows = move_axis(reshape(x, (pixels, groups, inputs)), 1, 0)
    products = matmul(widen(rows), widen(reshape(weights, (groups, inputs, sym.product(window) * outputs))))
    products = reshape(products, (groups, batch, *space, *window, outputs))
    order = [1, 0, 2 * rank + 2, *range(rank + 2, 2 * rank + 2), *range(2, rank + 2)]
    lengths = tuple(spread_length(w, n) for w, n in zip(windows, space))
    result = overlap_add(transpose(products, order), windows, lengths)
    return cast(move_axis(reshape(result, (batch, groups * outputs, *lengths)), 1, -1), x.dtype)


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
