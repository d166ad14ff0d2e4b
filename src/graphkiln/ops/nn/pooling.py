"""What the front ends' pools share: ceil_mode, the divisors of averages, and the positions of maxima."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64, DType
from graphkiln.graph import Value
from graphkiln.ops.math.extremes import attains
from graphkiln.ops.nn.convolution import Window, pool
from graphkiln.ops.primitives.elementwise import lift, where
from graphkiln.ops.primitives.movement import pad
from graphkiln.ops.primitives.reductions import reduce
from graphkiln.ops.primitives.views import full, iota, reindex, unsqueeze
from graphkiln.symbolic import Dim, Shape


def overhang(window: Window, length: Dim, positions: Dim) -> Dim:
    """The padding after the end that gives a window this many positions."""
    return sym.maximum((positions - 1) * window.stride + window.reach - window.before - length, 0)


def _round_up(window: Window, length: Dim) -> Window:
    """For ceil_mode: keep a last position that hangs over the end, unless it starts in the padding."""
    slack = length + window.before + window.after - window.reach
    positions = sym.minimum(sym.ceildiv(slack, window.stride) + 1, sym.ceildiv(length + window.before, window.stride))
    return replace(window, after=overhang(window, length, positions))


def rounded_up(windows: Sequence[Window], space: Shape, ceil_mode: int) -> list[Window]:
    return list(map(_round_up, windows, space) if ceil_mode else windows)


def offsets_of_maxima(x: Value, maxima: Value, windows: Sequence[Window]) -> Value:
    """The row-major offset in `x` of each window's first maximum. Channels are first, in both tensors."""
    widths = [(0, 0), (0, 0), *((w.before, w.after) for w in windows)]

    def cell(n: Dim, c: Dim, *i: Dim) -> Shape:
        return (n, c, *(at * w.stride + tap * w.dilation for w, at, tap in zip(windows, i, i[len(windows) :])))

    def unfold(tensor: Value, fill: float) -> Value:
        return reindex(pad(tensor, widths, fill=fill), (*maxima.shape, *(w.size for w in windows)), cell)

    taps = range(x.rank, x.rank + len(windows))
    offsets = unfold(iota(x.shape, lambda *i: sym.flatten(i, x.shape)), I64.highest)
    found = attains(unfold(x, x.dtype.lowest), unsqueeze(maxima, taps))
    return reduce("min", where(found, offsets, I64.highest), taps, keepdims=False)


def cell_counts(space: Shape, windows: Sequence[Window], dtype: DType, stated: Sequence[Window] = ()) -> Value:
    """How many cells each window covers, to broadcast against [batch, *positions, channels].

    Padding counts only as far as `stated` has it, which are the windows before `rounded_up`.
    """
    if stated:
        afters = [sym.minimum(old.after, new.after) for old, new in zip(stated, windows)]
        space = tuple(w.before + n + after for w, n, after in zip(windows, space, afters))
        windows = [replace(w, before=0, after=w.after - after) for w, after in zip(windows, afters)]
    if all(w.before == 0 and w.after == 0 for w in windows):
        return lift(sym.product(w.size for w in windows), dtype)
    return pool("add", full((1, *space, 1), 1, dtype), windows)
