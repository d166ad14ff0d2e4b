"""Reading a tensor between its cells, at coordinates that are data."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, TypeAlias

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL, F32, F64, I64, DType
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.nn.convolution import Window
from graphkiln.ops.primitives import reductions
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import require
from graphkiln.ops.primitives.elementwise import (
    cast,
    clip,
    equal,
    floor,
    lift,
    maximum,
    minimum,
    remainder,
    rint,
    where,
)
from graphkiln.ops.primitives.movement import concat, gather
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.scattering import scatter
from graphkiln.ops.primitives.views import (
    broadcast_to,
    full,
    iota,
    move_axis,
    narrow,
    reshape,
    transpose,
    unsqueeze,
    with_shape,
)
from graphkiln.symbolic import Dim, Shape

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]

# How many cells on each side of a coordinate have a weight.
SUPPORT = {"linear": 1, "cubic": 2}


def tap_weight(mode: Mode, distance: Value, a: float = -0.75) -> Value:
    """The triangle, or Keys's cubic with the slope `a` at 1."""
    d = abs(distance)
    if mode == "linear":
        return maximum(1 - d, 0)
    return where(d < 1, (((a + 2) * d - 1) * d - 1) * (d - 1), where(d >= 2, 0, a * (d - 1) * (d - 2) ** 2))


def blendable(x: Value) -> Value:
    """`x` in a float type in which its elements can be mixed."""
    return widen(x) if x.dtype.is_float else cast(x, F32 if x.dtype.bits <= 16 else F64)


def blended(x: Value, dtype: DType) -> Value:
    """The way back from `blendable`."""
    return cast(rint(x) if x.dtype.is_float and not dtype.is_float else x, dtype)


@dataclass(frozen=True)
class Tap:
    """One cell along an axis. Its index is always in range, and where `inside` is false it counts as zero."""

    index: Value
    weight: Value | None = None
    inside: Value | None = None


def taps_at(at: Value, length: Dim, mode: Mode, padding: Padding, align_corners: bool = False) -> list[Tap]:
    """The cells that a coordinate lies among."""
    # Beyond these limits nothing changes, and an infinity would make the weights NaN.
    at = clip(at, -limits.ELEMENTS, limits.ELEMENTS)

    def tap(index: Value, weight: Value | None) -> Tap:
        if padding == "reflection":
            # The mirrors are at the centres of the end cells, or else at their outer edges.
            edge = 0 if align_corners else 1
            period = lift(sym.maximum(2 * (length - 1 + edge), 1))
            phase = remainder(where(index < 0, -edge - index, index), period)
            return Tap(minimum(phase, period - edge - phase), weight)
        nearest = clip(index, 0, length - 1)
        return Tap(nearest, weight, equal(nearest, index) if padding == "zeros" else None)

    if mode == "nearest":
        return [tap(cast(rint(at), I64), None)]
    below, fraction = cast(floor(at), I64), at - floor(at)
    if mode == "linear":
        return [tap(below, 1 - fraction), tap(below + 1, fraction)]
    return [tap(below + t, tap_weight(mode, fraction - t)) for t in range(-1, 3)]


def weighted_corners(read: Callable[..., Value], axes: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """What `read` gives for each choice of one tap on every axis, times their weights."""
    for taps in itertools.product(*axes):
        cell = read(*(tap.index for tap in taps))
        if inside := [tap.inside for tap in taps if tap.inside is not None]:
            cell = where(reduce(operator.and_, inside), cell, False if cell.dtype is BOOL else 0)
        weights = [tap.weight for tap in taps if tap.weight is not None]
        yield cell * cast(reduce(operator.mul, weights), cell.dtype) if weights else cell


def interpolate(read: Callable[..., Value], axes: Sequence[Sequence[Tap]]) -> Value:
    return reduce(operator.add, weighted_corners(read, axes))


def grid_sample(x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool) -> Value:
    """x [batch, channels, *space] at the points grid [batch, *result, axes]: from -1 to 1, the last axis first."""
    problem = f"cannot sample {list(x.shape)} on the grid {list(grid.shape)}"
    if x.rank < 3 or grid.rank != x.rank:
        raise ModelError(problem)
    for have, want in ((grid.shape[0], x.shape[0]), (grid.shape[-1], x.rank - 2)):
        grid = require(grid, sym.equal(have, want), problem)
    shape, points = (*x.shape[:2], *grid.shape[1:-1]), _grid_points(x, grid, align_corners)
    axes = [taps_at(at, length, mode, padding, align_corners) for at, length in zip(points, x.shape[2:])]
    source = x if mode == "nearest" else blendable(x)
    return blended(interpolate(lambda *at: gather(source, shape, lambda n, c, *_: (n, c, *at)), axes), x.dtype)


def _grid_points(x: Value, grid: Value, align_corners: bool) -> list[Value]:
    """For each axis of space, the coordinates [batch, 1, *result] in cells."""
    points = []
    for number, length in enumerate(x.shape[:1:-1]):
        at = widen(reshape(narrow(grid, -1, number, 1), (x.shape[0], 1, *grid.shape[1:-1]))) + 1
        points.append(at / 2 * lift(length - 1, at.dtype) if align_corners else (at * lift(length, at.dtype) - 1) / 2)
    return points[::-1]


def grid_sample_gradients(
    dy: Value, x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool
) -> tuple[Value, Value]:
    """Of `x` and of the grid."""
    dy, source, points = widen(dy), widen(x), _grid_points(x, grid, align_corners)
    axes = [taps_at(at, length, mode, padding, align_corners) for at, length in zip(points, x.shape[2:])]

    def cell(*at: Value) -> Callable[..., Sequence[Dim | Value]]:
        return lambda n, c, *_: (n, c, *at)

    dx, slopes = full(x.shape, 0, dy.dtype), []
    for taps, share in zip(itertools.product(*axes), weighted_corners(lambda *_: dy, axes)):
        dx = scatter(dx, share, cell(*(tap.index for tap in taps)), "add")
    for axis, (point, length) in enumerate(zip(points, x.shape[2:])):
        sloped = [replace(tap, weight=slope) for tap, slope in zip(axes[axis], _tap_slopes(mode, point - floor(point)))]
        change = interpolate(lambda *at: gather(source, dy.shape, cell(*at)), [*axes[:axis], sloped, *axes[axis + 1 :]])
        slopes.append(reductions.reduce("add", change * dy, [1]) * lift(length - int(align_corners), dy.dtype) / 2)
    return cast(dx, x.dtype), cast(move_axis(concat(slopes[::-1], 1), 1, -1), grid.dtype)


def _tap_slopes(mode: Mode, f: Value, a: float = -0.75) -> list[Value]:
    """The derivatives of the weights of `taps_at`, at the fraction `f` of the way between two cells."""
    if mode != "cubic":
        return [lift(slope, f.dtype) for slope in ((-1, 1) if mode == "linear" else (0,))]
    near, other_near = ((3 * (a + 2) * d - 2 * (a + 3)) * d for d in (f, 1 - f))
    far, other_far = (a * (3 * d - 4) * (d - 2) for d in (1 + f, 2 - f))
    return [far, near, -other_near, -other_far]


def affine_grid(theta: Value, space: Shape, align_corners: bool) -> Value:
    """The grid [batch, *space, axes] to which the matrices theta [batch, axes, axes + 1] take a regular one."""
    rank, wide = len(space), widen(theta)
    if theta.rank != 3:
        raise ModelError(f"{list(theta.shape)} is not a batch of matrices")
    wide = with_shape(wide, (theta.shape[0], rank, rank + 1), f"{list(theta.shape)} cannot transform {rank} axes")

    def column(number: int) -> Value:
        return cast(reshape(narrow(wide, 2, number, 1), (theta.shape[0], *[1] * rank, rank)), F64)

    grid = column(rank)
    for axis, length in enumerate(space):
        i = cast(reshape(iota([length]), (length, *[1] * (rank - axis))), F64)
        at = 2 * i / lift(sym.maximum(length - 1, 1), F64) if align_corners else (2 * i + 1) / lift(length, F64)
        grid += (at - 1) * column(rank - 1 - axis)
    return cast(broadcast_to(grid, (theta.shape[0], *space, rank)), theta.dtype)


def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    windows: Sequence[Window],
    groups: int,
    offset_groups: int,
) -> Value:
    """A convolution, with channels first, whose every tap is moved by `offsets` and scaled by `mask`."""
    (batch, channels, *space), kernel, rank = x.shape, weights.shape[2:], len(windows)
    result = tuple(w.positions(n) for w, n in zip(windows, space))
    cells, taps = sym.product(result), sym.product(kernel)
    problem = f"cannot convolve {list(x.shape)} with {list(weights.shape)} at the offsets {list(offsets.shape)}"
    if min(groups, offset_groups) < 1:
        raise ModelError(problem)
    x = require(x, sym.equal(channels, weights.shape[1] * groups), problem)
    offsets = with_shape(offsets, (batch, offset_groups * taps * rank, *result), problem)

    def per_tap(tensor: Value, count: int) -> Value:
        return transpose(reshape(widen(tensor), (batch, offset_groups, taps, count, cells)), [0, 4, 2, 1, 3])

    def moved(axis: int) -> list[Tap]:
        w, shift = windows[axis], narrow(per_tap(offsets, rank), 4, axis, 1)
        starts = iota([cells], lambda i: sym.unflatten(i, result)[axis] * w.stride - w.before)
        steps = iota([taps], lambda t: sym.unflatten(t, kernel)[axis] * w.dilation)
        at = cast(unsqueeze(starts, [1, 2, 3]) + unsqueeze(steps, [1, 2]), shift.dtype) + shift
        return taps_at(at, space[axis], "linear", "zeros")

    # With channels last, all that share a coordinate are read together.
    source = reshape(move_axis(widen(x), 1, -1), (batch, *space, offset_groups, channels // offset_groups))
    shape = (batch, cells, taps, *source.shape[-2:])
    columns = interpolate(
        lambda *at: gather(source, shape, lambda n, _, __, g, c: (n, *at, g, c)), [moved(a) for a in range(rank)]
    )
    columns = columns if mask is None else columns * per_tap(mask, 1)
    outputs, inputs = weights.shape[0] // groups, weights.shape[1]
    rows = move_axis(reshape(columns, (batch * cells, taps, groups, inputs)), 2, 0)
    filters = reshape(move_axis(widen(weights), 1, -1), (groups, outputs, taps * inputs))
    product = matmul(reshape(rows, (groups, batch * cells, taps * inputs)), move_axis(filters, 1, 2))
    return cast(move_axis(reshape(move_axis(product, 0, 1), (batch, *result, groups * outputs)), -1, 1), x.dtype)
