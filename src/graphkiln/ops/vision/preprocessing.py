"""Raw frames to a model's input in one kernel, which reads only the pixels that its results depend on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I32, I64, U8, U32, Array
from graphkiln.format.images import IDENTITY, RECIPE_LENGTH, RECIPE_PARTS, Recipe
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Pointer, Reg, fma, maximum, minimum, rint, select
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.symbolic import Dim, Shape


@dataclass(frozen=True)
class Preprocess(Routine):
    """Crop, convert, resize, normalise and pad a batch of frames. With no `recipe`, an operand has one a frame."""

    result: Type
    channels_last: bool
    recipe: Recipe | None

    @property
    def _sizes(self) -> tuple[Any, ...]:
        """Batch, channels, height, width."""
        n, a, b, c = self.result.shape
        return (n, c, a, b) if self.channels_last else (n, a, b, c)

    def infer(self, *inputs: Value) -> Type:
        return self.result

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        batch, channels, height, width = self._sizes
        result = np.empty((sym.evaluate(batch, sizes), height, width, 3), np.float32)
        for n, picture in enumerate(result):
            if self.recipe:
                numbers = [x if isinstance(x, float) else sym.evaluate(x, sizes) for x in self.recipe.flat()]
            else:
                numbers = arrays[1][n].tolist()
            _evaluate(_unflatten(numbers, int, float), arrays[0].reshape(len(result), -1)[n], picture)
        chosen = result[..., :channels] if self.channels_last else result[..., :channels].transpose(0, 3, 1, 2)
        if (dtype := self.result.dtype).is_integer:
            chosen = np.rint(chosen).clip(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        return np.asarray(chosen, dtype.numpy)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, lanes, (batch, channels, height, width) = context.k, context.lanes, self._sizes
        spare = k.local(U8, 4)
        for n, row in context.items([batch, height], 16 * width):
            recipe = self.recipe or _unflatten(
                [inputs[1].data[n * RECIPE_LENGTH + i] for i in range(RECIPE_LENGTH)],
                lambda number: k.index(number.to(I64), None),
                lambda number: number.to(F32),
            )
            frame = _Frame(k, recipe, inputs[0], n, spare)
            rows = _Taps(k, k.value(row, I32), recipe.source[1::2], recipe.destination[1::2])
            for start, count in k.tiles(width, lanes):
                columns = _Taps(k, k.iota(lanes) + k.value(start, I32), recipe.source[::2], recipe.destination[::2])
                results = [k.variable(recipe.fill[c], F32, lanes) for c in range(channels)]
                with k.when(rows.inside):
                    pixels = rows.blend([columns.blend([frame.pixels(x, y) for x in columns.at]) for y in rows.at])
                    for result, pixel, mean, scale in zip(results, pixels, recipe.mean, recipe.scale):
                        result.value = select(columns.inside, (pixel - mean) * scale, result.value)
                self._store(outputs[0].data, (n, row, start), [result.value for result in results], count)

    def _store(self, data: Pointer, at: Shape, results: Sequence[Reg], count: Dim) -> None:
        (n, row, start), (_, channels, height, width), k = at, self._sizes, data.address.k
        values = [(rint(x) if data.dtype.is_integer else x).to(data.dtype) for x in results]
        if self.channels_last and channels == 3:
            (a, b, c), lanes = values, values[0].lanes
            halves = k.shuffle(a, b, range(2 * lanes)), k.shuffle(c, c, range(2 * lanes))
            mixed = k.shuffle(*halves, [i % 3 * lanes + i // 3 for i in range(3 * lanes)])
            data.store(((n * height + row) * width + start) * 3, mixed, count * 3)
        else:
            for channel, value in enumerate(values):
                data.store(((n * channels + channel) * height + row) * width + start, value, count)


class _Taps:
    """Along one axis, the source positions behind some positions of the result. Spans are (start, length)."""

    def __init__(self, k: Builder, position: Reg, source: Shape, destination: Shape) -> None:
        first, length, start, extent = (k.value(n, I32) for n in (*source, *destination))
        position = position - start
        self.inside = (position >= 0) & (position < extent)
        if source[1] == destination[1]:
            self.at = [first + _clamp(position, length - 1)]
            return
        # float32 would lose a part of the weight in a wide frame.
        exact = (position.to(F64) + 0.5) * (length.to(F64) / extent.to(F64)) - 0.5
        exact = _clamp(exact, (length - 1).to(F64))
        low = exact.to(I32)
        self.at, self._weight = [first + low, first + minimum(low + 1, length - 1)], (exact - low.to(F64)).to(F32)

    def blend(self, pixels: Sequence[list[Reg]]) -> list[Reg]:
        return pixels[0] if len(pixels) == 1 else [fma(b - a, self._weight, a) for a, b in zip(*pixels)]


class _Frame:
    """One frame of the batch. It is read in 32-bit words, which vectors can gather, and never outside its bytes."""

    def __init__(self, k: Builder, recipe: Recipe, frames: Tensor, number: Dim, spare: Pointer) -> None:
        self._k, self._recipe = k, recipe
        size = sym.product(recipe.size) * (2 * recipe.step + recipe.planar) // 2
        inside = (k.value(size) > 0) & (k.value((number + 1) * size) <= k.value(sym.product(frames.shape)))
        k.require(inside, "a frame is smaller than its settings say")
        self._data, self._last = frames.data + number * size, maximum(k.value(size, I32) - 4, 0)
        if not sym.nonnegative(size - 4):
            tiny = k.value(size) < 4
            with k.when(tiny):
                for i in range(4):
                    spare[i] = self._data[minimum(k.value(size) - 1, i)]
            self._data = Pointer(select(tiny, spare.address, self._data.address), U8).within(self._last + 4)

    def _word(self, offset: Reg) -> Reg:
        start = minimum(offset.bitcast(U32), self._last.bitcast(U32)).bitcast(I32)
        return (self._data + start).viewed(I32).load(0, offset.lanes) >> (((offset - start) & 3) << 3)

    def pixels(self, x: Reg, y: Reg) -> list[Reg]:
        """The three channels, converted, as floats."""
        k, recipe = self._k, self._recipe
        width, height, step = (k.value(n, I32) for n in (*recipe.size, recipe.step))
        word = k.variable(self._word(x * step + y * width * step))
        with k.when(k.value(recipe.planar) != 0):
            word.value = (word.value & 255) | (self._word((x & -2) + (height + (y >> 1)) * width) << 8)
        channels = [(word.value >> k.value(shift, I32)) & 255 for shift in recipe.shifts]
        results = []
        for row, offset in zip((recipe.matrix[i : i + 3] for i in (0, 3, 6)), recipe.offsets):
            if row in IDENTITY and offset == 0:
                results.append(channels[row.index(256)])
            else:
                total = sum((c * k.value(m, I32) for c, m in zip(channels, row)), k.value(offset, I32))
                results.append(_clamp(total >> 8, 255))
        return [result.to(F32) for result in results]


def _clamp(x: Reg, high: Reg | int) -> Reg:
    return minimum(maximum(x, 0), high)


def _unflatten(numbers: Sequence[Any], whole: Callable[[Any], Any], real: Callable[[Any], Any]) -> Recipe:
    reals = sum(RECIPE_PARTS[-3:])
    rest = iter([*map(whole, numbers[:-reals]), *map(real, numbers[-reals:])])
    return Recipe(next(rest), next(rest), *(tuple(islice(rest, length)) for length in RECIPE_PARTS))


def _evaluate(recipe: Any, frame: Array, result: Array) -> None:
    (width, height), (left, top, w, h), (x, y, columns, rows) = recipe.size, recipe.source, recipe.destination
    pixels = frame[: width * height * recipe.step].reshape(height, width, -1)
    if recipe.planar:
        pixels = np.dstack([pixels, frame[width * height :].reshape(height // 2, -1, 2).repeat(2, 0).repeat(2, 1)])
    pixels = pixels[top : top + h, left : left + w, [shift // 8 for shift in recipe.shifts]]
    pixels = ((pixels @ np.reshape(recipe.matrix, (3, 3)).T + recipe.offsets) >> 8).clip(0, 255)
    for old, new in ((h, rows), (w, columns)):
        exact = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        low, weight = exact.astype(int), exact[:, None, None] % 1
        pixels = (pixels[low] * (1 - weight) + pixels[np.minimum(low + 1, old - 1)] * weight).swapaxes(0, 1)
    result[:] = recipe.fill
    result[y : y + rows, x : x + columns] = (pixels - recipe.mean) * recipe.scale
