"""Resizing and adaptive pools. Each acts on the last axes, one at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln.base.dtypes import F32
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import Code, decode, paired
from graphkiln.frontends.mindir.registry import Items, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.nn import adaptive_pooling
from graphkiln.ops.vision.grid_sampling import Mode
from graphkiln.ops.vision.resizing import Alignment, Interpolation, Stretch, resize, resize_gradient, stretch_by
from graphkiln.symbolic import Dim

_FLOOR = Interpolation("nearest", "asymmetric", "floor")
_ALIGNMENTS: dict[int, Alignment] = {0: "asymmetric", 1: "align_corners", 2: "half_pixel"}


def _resize(x: Value, stretches: Sequence[Stretch], how: Interpolation, scope: ops.Scope) -> Value:
    if len(stretches) > x.rank:
        raise ModelError(f"cannot resize {len(stretches)} axes of {list(x.shape)}")
    return resize(x, dict(enumerate(stretches, x.rank - len(stretches))), how, scope)


def _gradient(dy: Value, space: Shape, stretches: Sequence[Stretch], how: Interpolation, scope: ops.Scope) -> Value:
    dx = ops.widen(dy)
    for axis, (length, stretch) in enumerate(paired(space=space, sizes=stretches), -len(space)):
        dx = resize_gradient(dx, axis, length, partial(resize, stretches={0: stretch}, how=how, scope=scope), scope)
    return ops.cast(dx, dy.dtype)


def _nearest(corners: bool, half: bool) -> Interpolation:
    if corners:
        return Interpolation("nearest", "align_corners", "round_prefer_ceil")
    return Interpolation("nearest", "half_pixel", "round_prefer_ceil") if half else _FLOOR


def _linear(corners: bool, half: bool) -> Interpolation:
    return Interpolation("linear", "align_corners" if corners else "half_pixel" if half else "asymmetric")


def _cubic(corners: bool, half: bool) -> Interpolation:
    if half:
        return Interpolation("cubic", cubic=-0.5, exclude_outside=True)
    return Interpolation("cubic", "align_corners" if corners else "asymmetric")


def _register_resize(name: str, gradient_name: str, rule: Callable[[bool, bool], Interpolation]) -> None:
    @mindir_op(name)
    def forward(x: Value, size: Shape, corners: bool, half: bool, *, scope: ops.Scope) -> Value:
        return _resize(x, list(map(Stretch, size)), rule(corners, half), scope)

    def gradient(dy: Value, space: Shape, corners: bool, half: bool, *, scope: ops.Scope) -> Value:
        return _gradient(dy, space, list(map(Stretch, dy.shape[2:])), rule(corners, half), scope)

    def gradient_like(dy: Value, x: Value, corners: bool, half: bool, *, scope: ops.Scope) -> Value:
        return gradient(dy, x.shape[2:], corners, half, scope=scope)

    mindir_op(gradient_name)(gradient if rule is _nearest else gradient_like)


_register_resize("ResizeNearestNeighbor", "ResizeNearestNeighborGrad", _nearest)
_register_resize("ResizeNearestNeighborV2", "ResizeNearestNeighborV2Grad", _nearest)
_register_resize("ResizeBilinearV2", "ResizeBilinearGrad", _linear)
_register_resize("ResizeBicubic", "ResizeBicubicGrad", _cubic)


@mindir_op("ResizeLinear1D")
def resize_line(x: Value, size: Shape, code: Code, *, scope: ops.Scope) -> Value:
    return _resize(x, list(map(Stretch, size)), Interpolation("linear", decode(_ALIGNMENTS, code, "mode")), scope)


@mindir_op("ResizeLinear1DGrad")
def resize_line_gradient(dy: Value, x: Value, code: Code, *, scope: ops.Scope) -> Value:
    how = Interpolation("linear", decode(_ALIGNMENTS, code, "mode"))
    return _gradient(dy, x.shape[2:], list(map(Stretch, dy.shape[2:])), how, scope)


def _register_upsample(name: str, mode: Mode) -> None:
    def plan(space: Shape, size: Shape | None, scales: Items | None, corners: bool, scope: ops.Scope) -> Any:
        how = _FLOOR if mode == "nearest" else Interpolation(mode, "align_corners" if corners else "half_pixel")
        if size:
            return list(map(Stretch, size)), how, scope
        return (
            [stretch_by(n, ops.lift(scale, F32), scope) for n, scale in paired(space=space, scales=scales or ())],
            how,
            scope,
        )

    @mindir_op(name)
    def forward(
        x: Value, size: Shape | None, scales: Items | None, corners: bool = False, *, scope: ops.Scope
    ) -> Value:
        return _resize(x, *plan(x.shape[2:], size, scales, corners, scope))

    @mindir_op(f"{name}Grad")
    def gradient(
        dy: Value, shape: Shape, size: Shape | None, scales: Items | None, corners: bool = False, *, scope: ops.Scope
    ) -> Value:
        return _gradient(dy, shape[2:], *plan(shape[2:], size, scales, corners, scope))


for _name in ("Nearest1D", "Nearest2D", "Nearest3D"):
    _register_upsample(f"Upsample{_name}", "nearest")
for _name in ("Linear1D", "Bilinear2D", "Trilinear3D"):
    _register_upsample(f"Upsample{_name}", "linear")
_register_upsample("UpsampleBicubic2D", "cubic")


def _counts(x: Value, size: Sequence[Dim | None]) -> Shape:
    """None and -1 keep an axis as it is."""
    if not 0 < len(size) <= x.rank or 0 in size:
        raise ModelError(f"cannot pool {list(x.shape)} to {list(size)}")
    return tuple(length if n is None or n == -1 else n for length, n in zip(x.shape[-len(size) :], size))


@mindir_op("AdaptiveAvgPool1D", "AdaptiveAvgPool2DExt", "AdaptiveAvgPool3DExt")
def adaptive_average(x: Value, size: Shape) -> Value:
    return adaptive_pooling.average_pool(x, _counts(x, size))


@mindir_op("AdaptiveAvgPool2D", "AdaptiveAvgPool3D")
def adaptive_average_by_attribute(x: Value, *, output_size: Items) -> Value:
    if not all(isinstance(n, int | None) for n in output_size):
        raise ModelError(f"cannot pool {list(x.shape)} to {list(output_size)}")
    return adaptive_average(x, output_size)


def _register_adaptive_gradient(rank: int) -> None:
    @mindir_op(f"AdaptiveAvgPool{rank}DGrad")
    def gradient(dy: Value, shape: Shape) -> Value:
        return adaptive_pooling.average_pool_gradient(dy, shape[-rank:])

    @mindir_op(f"AdaptiveAvgPool{rank}DGradExt")
    def gradient_like(dy: Value, x: Value) -> Value:
        return gradient(dy, x.shape)


_register_adaptive_gradient(2)
_register_adaptive_gradient(3)


@mindir_op("AdaptiveMaxPool1D", "AdaptiveMaxPool2D")
def adaptive_max(x: Value, size: Shape) -> Values:
    return adaptive_pooling.max_pool(x, _counts(x, size))


@mindir_op("AdaptiveMaxPool2DGrad")
def adaptive_max_gradient(dy: Value, x: Value, offsets: Value) -> Value:
    return adaptive_pooling.max_pool_gradient(dy, offsets, x.shape[-2:])
