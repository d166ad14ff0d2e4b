"""The gradients of convolution and pooling, which the front ends share. Channels are last, as in `windows`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I32, Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Op, Type, Value
from graphkiln.kernel import Builder, Reg, select
from graphkiln.ops.nn.convolution import Window, check_windows, slid, taps_of
from graphkiln.ops.nn.transposed_convolution import conv_transpose, spread_length
from graphkiln.ops.primitives.contractions import precise
from graphkiln.ops.primitives.core import apply, concrete, require
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.movement import pad
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.views import full, move_axis, reindex, reshape, with_shape
from graphkiln.symbolic import Dim, Shape

# The vectors of channels that one thread takes through a whole image.
_POOL_VECTORS = 8
# A window this small is written out.
_FEW_TAPS = 16


def _matched(x: Value, dy: Value, windows: Sequence[Window], channels: Dim) -> Value:
    """`dy` with the shape of what the windows make of `x`."""
    shape = slid(x.shape, windows, channels)
    problem = f"{dy.type} cannot be the gradient of a result of {x.dtype}{list(shape)}"
    if dy.dtype is not x.dtype or not x.dtype.is_float:
        raise ModelError(problem)
    return with_shape(dy, shape, problem)


def conv_input_gradient(dy: Value, weights: Value, windows: Sequence[Window], groups: int, space: Shape) -> Value:
    """For the `conv` with these weights of an input of [batch, *space, channels]."""
    # The last cells of the input may lie beyond the last window.
    spare = [length - spread_length(w, n) for w, n, length in zip(windows, dy.shape[1:], space, strict=False)]
    windows = [replace(w, after=w.after - n) for w, n in zip(windows, spare)]
    # Like the convolution itself, it multiplies weights by padding. A test of them would slow every step.
    result = conv_transpose(dy, weights, windows, groups, check_weights=False)
    return reindex(result, (result.shape[0], *space, result.shape[-1]), lambda *i: i)


@dataclass(frozen=True)
class WeightGradient(Op):
    """(x, dy) -> the gradient of the weights of a Conv, as frameworks keep them: [outputs, channels, *window]."""

    windows: tuple[Window, ...]
    groups: int

    @property
    def label(self) -> str:
        return "conv_weight_gradient"

    def infer(self, *inputs: Value) -> Type:
        x, dy = inputs
        return Type(x.dtype, (dy.shape[-1], x.shape[-1] // self.groups, *(w.size for w in self.windows)))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        x, dy = map(precise, arrays)
        inputs, window = x.shape[-1] // self.groups, concrete((w.size for w in self.windows), sizes)
        total = np.zeros((*window, dy.shape[-1], inputs))
        columns = dy.reshape(-1, self.groups, dy.shape[-1] // self.groups).transpose(1, 2, 0)
        for tap, seen in taps_of(x, self.windows, 0, sizes):
            total[tap] = (columns @ seen.reshape(-1, self.groups, inputs).swapaxes(0, 1)).reshape(-1, inputs)
        return np.moveaxis(total, (-2, -1), (0, 1)).astype(arrays[0].dtype)


def conv_weight_gradient(x: Value, dy: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """[outputs, *window, channels / groups], for the `conv` of `x`."""
    x, problem = check_windows(x, windows), f"cannot divide the channels of {x.type} and {dy.type} into {groups} groups"
    dy = _matched(x, dy, windows, dy.shape[-1] if dy.rank else 0)
    if groups < 1:
        raise ModelError(problem)
    x = require(x, sym.equal(x.shape[-1] % groups + dy.shape[-1] % groups, 0), problem)
    op = WeightGradient(tuple(windows), groups)
    empty = 0 in (*x.shape, *dy.shape)
    return move_axis(full(op.infer(x, dy).shape, 0, x.dtype) if empty else apply(op, x, dy), 1, -1)


def sum_pool_gradient(dy: Value, windows: Sequence[Window], space: Shape) -> Value:
    """For the `pool` that adds, over an input of [batch, *space, channels]."""
    if dy.rank != len(space) + 2:
        raise ModelError(f"{list(dy.shape)} cannot be the gradient of a pool over {list(space)}")
    if any(w.size != w.stride or w.dilation != 1 for w in windows):
        if not isinstance(dy.shape[-1], int):
            # The groups of a convolution cannot be a symbol, so each channel becomes an image.
            planes = reshape(move_axis(dy, -1, 1), (dy.shape[0] * dy.shape[-1], *dy.shape[1:-1], 1))
            spread = reshape(sum_pool_gradient(planes, windows, space), (dy.shape[0], dy.shape[-1], *space))
            return move_axis(spread, 1, -1)
        ones = full((dy.shape[-1], *(w.size for w in windows), 1), 1, dy.dtype)
        return conv_input_gradient(dy, ones, windows, dy.shape[-1], space)
    covered = [n * w.stride for n, w in zip(dy.shape[1:], windows)]
    shape = (dy.shape[0], *covered, dy.shape[-1])
    spread = reindex(dy, shape, lambda n, *i: (n, *(at // w.stride for at, w in zip(i, windows)), i[-1]))
    return pad(spread, [(0, 0), *((-w.before, n + w.before - c) for w, n, c in zip(windows, space, covered))])


@dataclass(frozen=True)
class MaxPoolGradient(Routine):
    """(x, dy) -> the gradient of x. Each of `dy` goes to the first maximum of its window, or to its last NaN."""

    windows: tuple[Window, ...]

    @property
    def label(self) -> str:
        return "max_pool_gradient"

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        x, dy = arrays
        best, chosen = np.full(dy.shape, -np.inf), np.full(dy.shape, -1)
        offsets = taps_of(np.arange(x.size).reshape(x.shape), self.windows, -1, sizes)
        for (_, seen), (_, at) in zip(taps_of(x, self.windows, 0, sizes), offsets):
            wins = (at >= 0) & ((chosen < 0) | (seen > best) | np.isnan(seen))
            best, chosen = np.where(wins, seen, best), np.where(wins, at, chosen)
        return np.bincount(chosen[chosen >= 0], dy[chosen >= 0], x.size).reshape(x.shape).astype(x.dtype)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, lanes, (x, dy), (dx,) = context.k, context.lanes, inputs, outputs
        channels, pixels, width = x.shape[-1], sym.product(x.shape[1:-1]), _POOL_VECTORS * context.lanes
        for image, block in context.items([x.shape[0], sym.ceildiv(channels, width)], 8 * pixels * width):
            count = width if channels % width == 0 else k.index(sym.minimum(channels - block * width, width), 1, width)
            source, result = (tensor.data + (image * pixels * channels + block * width) for tensor in (x, dx))
            for pixel in k.range(pixels):
                for at, live in k.tiles(count, lanes):
                    result.store(pixel * channels + at, k.constant(0.0, result.dtype, lanes), live)
            for position in _grid(k, dy.shape[1:-1]):
                for at, live in k.tiles(count, lanes):
                    best, chosen = k.variable(0.0, source.dtype, lanes), k.variable(-1, I32, lanes)
                    for tap, pixel in self._cells(k, position, x.shape[1:-1]):
                        seen = source.load(pixel * channels + at, lanes, live)
                        wins = (chosen.value < 0) | (seen > best.value) | (seen != seen)
                        best.value, chosen.value = select(wins, seen, best.value), select(wins, tap, chosen.value)
                    share = dy.data.load(sym.flatten([image, *position, block * width + at], dy.shape), lanes, live)
                    for tap, pixel in self._cells(k, position, x.shape[1:-1]):
                        total = result.load(pixel * channels + at, lanes, live)
                        result.store(pixel * channels + at, total + select(chosen.value == tap, share, 0.0), live)

    def _cells(self, k: Builder, position: Sequence[Dim], space: Shape) -> Iterator[tuple[Reg, Dim]]:
        """Loop over the cells of a window that are not padding: (the number of the tap, the pixel)."""
        sizes = [w.size for w in self.windows]
        few = isinstance(count := sym.product(sizes), int) and count <= _FEW_TAPS
        for taps in np.ndindex(concrete(sizes, {})) if few else _grid(k, sizes):
            cell = [at * w.stride + tap * w.dilation - w.before for w, at, tap in zip(self.windows, position, taps)]
            inside = k.value(True)
            for at, length in zip(cell, space):
                inside &= (k.value(at) >= 0) & (k.value(at) < length)
            with k.when(inside):
                yield k.value(sym.flatten(taps, sizes)).to(I32), k.index(sym.flatten(cell, space))


def _grid(k: Builder, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
    if not shape:
        yield ()
        return
    for first in k.range(shape[0]):
        for rest in _grid(k, shape[1:]):
            yield first, *rest


def max_pool_gradient(x: Value, dy: Value, windows: Sequence[Window]) -> Value:
    x = check_windows(x, windows)
    dy = _matched(x, dy, windows, x.shape[-1])
    return x if 0 in x.shape else cast(apply(MaxPoolGradient(tuple(windows)), widen(x), widen(dy)), x.dtype)
