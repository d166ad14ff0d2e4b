"""Resizing and sampling on grids, with their gradients."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I64
from graphkiln.frontends.torch.operators.operands import aten, typed
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import sum_copies
from graphkiln.ops.vision import grid_sampling, resizing
from graphkiln.ops.vision.resizing import Interpolation, Stretch
from graphkiln.symbolic import Dim, Shape

# By torch's numbers.
_MODES: tuple[grid_sampling.Mode, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[grid_sampling.Padding, ...] = ("zeros", "border", "reflection")

_RESIZES = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": Interpolation("nearest", "asymmetric", "floor"),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": Interpolation(
        "nearest", "tf_half_pixel_for_nn", "floor"
    ),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": Interpolation("linear"),
    "upsample_bicubic2d": Interpolation("cubic"),
    "_upsample_bilinear2d_aa": Interpolation("linear", antialias=True, exclude_outside=True),
    "_upsample_bicubic2d_aa": Interpolation("cubic", cubic=-0.5, antialias=True, exclude_outside=True),
}


def _times(length: Dim, factor: float) -> Dim:
    ratio = Fraction(factor).limit_denominator(1 << 16)
    return int(length * factor) if isinstance(length, int) else length * ratio.numerator // ratio.denominator


def _plan(
    how: Interpolation, space: Shape, sizes: Shape | None, settings: Sequence[Any]
) -> tuple[Interpolation, list[Stretch]]:
    """The settings are align_corners, except for the nearest cell, and then the factors, loose or as a list."""
    corners = False
    if how.mode != "nearest":
        corners, *settings = settings
    given = settings[0] if settings and isinstance(settings[0], list) else settings
    factors: list[Any] = [*given, *[None] * len(space)]
    sizes = sizes or tuple(map(_times, space, factors))
    if corners and how.antialias:
        return how, list(map(_stretch_by_corners, space, sizes))
    if corners:
        return replace(how, alignment="align_corners"), list(map(Stretch, sizes))
    return how, [_stretch(how, *row) for row in zip(space, sizes, factors)]


def _stretch_by_corners(length: Dim, size: Dim) -> Stretch:
    """When it filters, torch takes only the scale from the corners, and still aligns the cells' centres."""
    if size == length:
        return Stretch(size)
    return Stretch(size, (typed(sym.maximum(size - 1, 1), F64), typed((length - 1) * sym.minimum(size - 1, 1), F64)))


def _stretch(how: Interpolation, length: Dim, size: Dim, factor: float | None) -> Stretch:
    """A factor counts only where it differs from the ratio of the sizes."""
    if not factor or (size == length and how.mode == "linear"):
        return Stretch(size)
    top, bottom = factor.as_integer_ratio()
    if bottom <= 256 and size * bottom == length * top:
        return Stretch(size)
    return Stretch(size, (typed(factor, F64), typed(1, F64)))


def _resize(x: Value, stretches: dict[int, Stretch], how: Interpolation, scope: ops.Scope) -> Value:
    if how.mode != "nearest" or all(s == Stretch(s.size) and s.size % x.shape[a] == 0 for a, s in stretches.items()):
        return resizing.resize(x, stretches, how, scope)
    for axis, stretch in stretches.items():
        # Torch finds the nearest cell in float32, and is sometimes one short of the exact answer.
        length = x.shape[axis]
        ratio = (
            typed(1 / stretch.scale[0], F32) if isinstance(stretch.scale, tuple) else typed(length, F32) / stretch.size
        )
        cells = ops.cast(ops.iota([stretch.size]), F32) + (0 if how.alignment == "asymmetric" else 0.5)
        x = ops.take(x, ops.minimum(ops.cast(cells * ratio, I64), length - 1), axis)
    return x


def _register(names: str, method: Interpolation) -> None:
    @aten(names)
    def upsample(x: Value, sizes: Shape | None, *settings: Any, scope: ops.Scope) -> Value:
        how, stretches = _plan(method, x.shape[2:], sizes, settings)
        return _resize(x, dict(enumerate(stretches, 2)), how, scope)

    @aten(" ".join(f"{name}_backward" for name in names.split()))
    def upsample_backward(dy: Value, sizes: Shape, shape: Shape, *settings: Any, scope: ops.Scope) -> Value:
        (how, stretches), dx = _plan(method, shape[2:], sizes, settings), ops.widen(dy)
        for axis, (length, stretch) in enumerate(zip(shape[2:], stretches), 2):
            if how.mode == "nearest" and stretch.scale is None and stretch.size % length == 0:
                dx = sum_copies(dx, axis, length, stretch.size // length)
            else:
                resize_rows = partial(_resize, stretches={0: stretch}, how=how, scope=scope)
                dx = resizing.resize_gradient(dx, axis, length, resize_rows, scope)
        return ops.cast(dx, dy.dtype)


for _names, _method in _RESIZES.items():
    _register(_names, _method)


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    return grid_sampling.grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners)


@aten("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(
    dy: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Value, Value]:
    return grid_sampling.grid_sample_gradients(dy, x, grid, _MODES[mode], _PADDINGS[padding], align_corners)


@aten("affine_grid_generator")
def affine_grid(theta: Value, shape: Shape, align_corners: bool) -> Value:
    return grid_sampling.affine_grid(theta, tuple(shape[2:]), align_corners)
