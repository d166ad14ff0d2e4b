"""Pooling boxes of an image [batch, channels, height, width] into bins: [boxes, channels, *bins].

A box is (left, top, right, bottom). How many samples a bin takes may depend on its box, so every bin gets room for
the most that any takes. The work is laid out as [boxes, *bins, *samples, channels].
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.control.measured_sizes import Scope
from graphkiln.ops.primitives.core import require
from graphkiln.ops.primitives.elementwise import cast, ceil, clip, floor, lift, maximum, minimum, where
from graphkiln.ops.primitives.movement import gather
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.views import broadcast_shapes, iota, move_axis, narrow, reshape, squeeze
from graphkiln.ops.vision.grid_sampling import interpolate, taps_at, weighted_corners
from graphkiln.symbolic import Dim, Shape

_SAMPLES = (3, 4)


def _edges(x: Value, boxes: Value, bins: Shape, scale: float) -> list[tuple[Value, Value]]:
    """The start and the end of each box, down and then across."""
    problem = f"cannot pool the boxes {list(boxes.shape)} of {list(x.shape)} into {list(bins)} bins"
    if x.rank != 4 or boxes.rank != 2 or len(bins) != 2 or any(isinstance(n, int) and n < 1 for n in bins):
        raise ModelError(problem)
    boxes = widen(require(boxes, sym.equal(boxes.shape[1], 4), problem)) * scale
    left, top, right, bottom = (reshape(narrow(boxes, 1, i, 1), (boxes.shape[0], 1, 1, 1, 1, 1)) for i in range(4))
    return [(top, bottom), (left, right)]


def _count(axis: int, size: Dim) -> Value:
    return iota([size if a == axis else 1 for a in range(6)], lambda *i: i[axis])


def _room(counts: Value, limit: Dim, scope: Scope) -> Dim:
    return scope.measure(clip(reduce("max", cast(counts, I64)), 1, limit))[0]


def _reader(x: Value, images: Value, boxes: Dim) -> Callable[[Value, Value], Value]:
    x, images = move_axis(x, 1, -1), reshape(images, (boxes, 1, 1, 1, 1, 1))
    # To `gather`, a negative index would count from the end.
    images = where(images < 0, lift(x.shape[0], images.dtype), images)

    def read(row: Value, column: Value) -> Value:
        shape = (*broadcast_shapes(row.shape, column.shape)[:-1], x.shape[-1])
        return gather(x, shape, lambda *i: (images, row, column, i[-1]))

    return read


def _finish(pooled: Value, x: Value) -> Value:
    return move_axis(squeeze(cast(pooled, x.dtype), _SAMPLES), -1, 1)


def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    bins: tuple[int, ...],
    scale: float,
    samples: int,
    mode: Literal["avg", "max"],
    half_pixel: bool,
    scope: Scope,
) -> Value:
    """Each bin takes `samples` squared bilinear samples, or for 0 about one for each cell that it covers."""
    axes, counts = [], []
    for axis, (start, end) in enumerate(_edges(x, boxes, bins, scale)):
        length, dtype = x.shape[2 + axis], start.dtype
        start, end = (start - 0.5, end - 0.5) if half_pixel else (start, end)
        width = (end - start if half_pixel else maximum(end - start, 1)) / bins[axis]
        start += cast(_count(1 + axis, bins[axis]), dtype) * width
        if samples > 0:
            count, number = lift(samples, dtype), cast(_count(3 + axis, samples), dtype)
        else:
            # Samples are over half a cell apart, so skipping those before the image bounds the work for any box.
            count = maximum(ceil(width), 0)
            skipped = where(count > 1, clip(floor((-1 - start) * count / width) - 1, 0, count - 1), 0)
            number = skipped + cast(_count(3 + axis, _room(count, 2 * length + 8, scope)), dtype)
        # The spare samples repeat the last, which leaves a maximum as it is.
        at = start + (minimum(number, count - 1) + 0.5) * width / maximum(count, 1)
        inside = (at >= -1) & (at <= lift(length, dtype)) & (count > (number if mode == "avg" else 0))
        taps = taps_at(where(inside, clip(at, 0, lift(length - 1, dtype)), 0), length, "linear", "border")
        axes.append([replace(tap, inside=inside) for tap in taps])
        counts.append(count)
    read = _reader(widen(x), images, boxes.shape[0])
    if mode == "avg":
        return _finish(reduce("add", interpolate(read, axes), _SAMPLES) / maximum(counts[0] * counts[1], 1), x)
    # As ONNX defines it, the maximum is of the weighted corners, not of the samples.
    return _finish(reduce("max", functools.reduce(maximum, weighted_corners(read, axes)), _SAMPLES), x)


def roi_pool(x: Value, boxes: Value, images: Value, bins: tuple[int, ...], scale: float, scope: Scope) -> Value:
    """The maximum of the whole cells in each bin, or 0 if it has none."""
    cells, filled = [], []
    for axis, edges in enumerate(_edges(x, boxes, bins, scale)):
        start, end = (where(edge < 0, ceil(edge - 0.5), floor(edge + 0.5)) for edge in edges)
        length, number = x.shape[2 + axis], cast(_count(1 + axis, bins[axis]), start.dtype)
        width = maximum(end - start + 1, 1) / bins[axis]
        low = clip(cast(start + floor(number * width), I64), 0, length)
        high = clip(cast(start + ceil((number + 1) * width), I64), 0, length)
        cells.append(clip(low + _count(3 + axis, _room(high - low, length + 1, scope)), None, maximum(high - 1, 0)))
        filled.append(high > low)
    maxima = reduce("max", _reader(x, images, boxes.shape[0])(*cells), _SAMPLES)
    return _finish(where(filled[0] & filled[1], maxima, 0), x)


def crop_and_resize(x: Value, boxes: Value, images: Value, bins: Shape, nearest: bool, fill: float) -> Value:
    """TensorFlow's: a box is (top, left, bottom, right) in fractions of the image, and its edges are sampled too."""
    axes, inside = [], []
    for axis, (start, end) in enumerate(reversed(_edges(x, boxes, bins, 1.0))):
        last, steps = (lift(n - 1, start.dtype) for n in (x.shape[2 + axis], bins[axis]))
        number = cast(_count(1 + axis, bins[axis]), start.dtype)
        at = where(number < steps, start * last + number * ((end - start) * last / steps), end * last)
        at = where(steps > 0, at, (start + end) * 0.5 * last)
        inside.append((at >= 0) & (at <= last))
        at = where(inside[-1], floor(at + 0.5) if nearest else at, 0)
        axes.append(taps_at(at, x.shape[2 + axis], "nearest" if nearest else "linear", "border"))
    return _finish(where(inside[0] & inside[1], interpolate(_reader(widen(x), images, boxes.shape[0]), axes), fill), x)
