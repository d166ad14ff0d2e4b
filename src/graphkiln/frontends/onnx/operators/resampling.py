"""Resizing, sampling on grids, and pooling regions of interest."""

import functools
from dataclasses import replace
from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Floats, Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.vision import grid_sampling, resizing, roi_pooling
from graphkiln.ops.vision.grid_sampling import Mode, Padding
from graphkiln.ops.vision.resizing import Alignment, Interpolation, Rounding, Stretch
from graphkiln.symbolic import Shape

_MODES: dict[str, Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


def _scalars(x: Value, count: int, name: str) -> list[Value]:
    x = ops.require(x, sym.equal(x.size, count), f"`{name}` must have {count} elements, not {x.size}")
    return [ops.reshape(part, ()) for part in ops.split(ops.reshape(x, [count]), 0, [1] * count)]


def _by_scales(lengths: Shape, scales: Value, scope: ops.Scope) -> list[Stretch]:
    return [resizing.stretch_by(n, s, scope) for n, s in zip(lengths, _scalars(scales, len(lengths), "scales"))]


def _keeping_aspect(lengths: Shape, sizes: Shape, larger: bool, scope: ops.Scope) -> list[Stretch]:
    def choose(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        first = a[0] * b[1] > b[0] * a[1] if larger else a[0] * b[1] < b[0] * a[1]
        return ops.where(first, a[0], b[0]), ops.where(first, a[1], b[1])

    # An empty axis that stays empty has a ratio of 1, as in ONNX Runtime.
    empty = [1 - sym.minimum(n, 1) for n in lengths]
    ratios = [(ops.lift(s + e, F64), ops.lift(n + e, F64)) for s, n, e in zip(sizes, lengths, empty)]
    top, bottom = functools.reduce(choose, ratios)
    rounded = ops.cast(ops.cast(ops.sizes(lengths), F64) * top / bottom + 0.5, I64)
    return [Stretch(size, (top, bottom)) for size in scope.measure(rounded)]


@onnx_op("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Shape = (),
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Alignment = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    scope: ops.Scope,
) -> Value:
    chosen, alignment = ops.distinct_axes(axes or range(x.rank), x.rank), coordinate_transformation_mode
    lengths = tuple(x.shape[axis] for axis in chosen)
    if not sizes:
        if scales is None:
            raise ModelError("it needs either `scales` or `sizes`")
        stretches = _by_scales(lengths, scales, scope)
    else:
        if len(sizes) != len(chosen):
            raise ModelError(f"`sizes` must have {len(chosen)} elements, not {len(sizes)}")
        if scales is not None:
            x = ops.require(x, sym.equal(scales.size, 0), "it cannot have both `scales` and `sizes`")
        for axis, size in zip(chosen, sizes):
            resizing.demand_cells(scope, x, axis, size)
        stretches = [Stretch(size) for size in sizes]
        if keep_aspect_ratio_policy != "stretch":
            stretches = _keeping_aspect(lengths, sizes, keep_aspect_ratio_policy == "not_smaller", scope)
    if alignment == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs `roi`")
        ends = _scalars(ops.cast(roi, F64), 2 * len(chosen), "roi")
        for number, (start, end) in enumerate(zip(ends, ends[len(chosen) :])):
            whole = (ops.scalar_of(start), ops.scalar_of(end)) == (0, 1) and stretches[number].size == lengths[number]
            stretches[number] = stretches[number] if whole else replace(stretches[number], region=(start, end))
    how = Interpolation(
        mode, alignment, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    )
    return resizing.resize(x, dict(zip(chosen, stretches)), how, scope)


@onnx_op("Upsample", since=9)
@onnx_op("Resize", since=10, until=11)
def upsample(
    x: Value, scales: Value, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest", scope: ops.Scope
) -> Value:
    how = Interpolation(_MODES[mode], "asymmetric", None)
    return resizing.resize(x, dict(enumerate(_by_scales(x.shape, scales, scope))), how, scope)


@onnx_op("Upsample", since=7, until=9)
def upsample_by_attribute(
    x: Value, *, mode: Literal["nearest", "linear", "bilinear"] = "nearest", scales: Floats, scope: ops.Scope
) -> Value:
    return upsample(x, ops.constant(scales, F32), mode=mode, scope=scope)


@onnx_op("CenterCropPad")
def center_crop_pad(x: Value, shape: Shape, *, axes: Ints = ()) -> Value:
    chosen = ops.distinct_axes(axes or range(x.rank), x.rank)
    if len(shape) != len(chosen):
        raise ModelError(f"`shape` must have {len(chosen)} elements, not {len(shape)}")
    for axis, size in zip(chosen, shape):
        x = ops.require(x, sym.at_most(0, size), f"cannot crop to {list(shape)}")
        kept = sym.minimum(size, x.shape[axis])
        before = (size - kept) // 2
        x = ops.narrow(x, axis, (x.shape[axis] - kept) // 2, kept)
        x = ops.narrow(ops.pad(x, [(0, 0)] * axis + [(before, size - kept - before)]), axis, 0, size)
    return x


@onnx_op("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Value:
    return grid_sampling.grid_sample(x, grid, _MODES[mode], padding_mode, bool(align_corners))


@onnx_op("AffineGrid")
def affine_grid(theta: Value, size: Shape, *, align_corners: int = 0) -> Value:
    if len(size) < 3:
        raise ModelError(f"{list(size)} is not the shape of a batch of images")
    grid = grid_sampling.affine_grid(theta, size[2:], bool(align_corners))
    return ops.require(grid, sym.equal(size[0], grid.shape[0]), f"{list(theta.shape)} is not {size[0]} matrices")


@onnx_op("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
    scope: ops.Scope,
) -> Value:
    bins, half_pixel = (output_height, output_width), opset >= 16 and coordinate_transformation_mode == "half_pixel"
    return roi_pooling.roi_align(x, rois, batch_indices, bins, spatial_scale, sampling_ratio, mode, half_pixel, scope)


@onnx_op("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0, scope: ops.Scope) -> Value:
    images, corners = ops.split(rois, 1, [1, 4])
    return roi_pooling.roi_pool(x, corners, ops.cast(images, I64), pooled_shape, spatial_scale, scope)
