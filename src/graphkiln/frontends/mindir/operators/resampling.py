"""Resizing and adaptive pools. Each acts on the last axes, one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import decode
from graphkiln.frontends.mindir.registry import Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.extremes import attains
from graphkiln.ops.resizing import Interpolation, Stretch, resize, stretch_by
from graphkiln.symbolic import Dim


def _adjoint(dy: Value, space: Shape, forward: Callable[[Value, int], Value]) -> Value:
    """The gradient of a linear map along each of the last axes. `forward` maps the rows of a matrix for one of them."""
    result = ops.widen(dy)
    for axis, length in enumerate(space, -len(space)):
        identity = ops.cast(ops.equal(ops.iota((length, length), lambda i, j: i - j), 0), result.dtype)
        weights = ops.transpose(forward(identity, axis), (1, 0))
        result = ops.move_axis(ops.matmul(ops.move_axis(result, axis, -1), weights), -1, axis)
    return ops.cast(result, dy.dtype)


def _resize(x: Value, stretches: Sequence[Stretch], how: Interpolation, scope: ops.Scope) -> Value:
    if len(stretches) > x.rank:
        raise ModelError(f"cannot resize {len(stretches)} axes of {list(x.shape)}")
    return resize(x, dict(enumerate(stretches, x.rank - len(stretches))), how, scope)


def _gradient(dy: Value, space: Shape, stretches: Sequence[Stretch], how: Interpolation, scope: ops.Scope) -> Value:
    return _adjoint(dy, space, lambda rows, axis: _resize(rows, [stretches[axis]], how, scope))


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


_FLOOR = Interpolation("nearest", "asymmetric", "floor")


def _register_resize(name: str, gradient_name: str, rule: Callable[..., Interpolation]) -> None:
    @mindir_op(name)
    def forward(x: Value, size: Shape, *options: Any, scope: ops.Scope) -> Value:
        return _resize(x, list(map(Stretch, size)), rule(*options), scope)

    def gradient(dy: Value, space: Shape, *options: Any, scope: ops.Scope) -> Value:
        return _gradient(dy, space, list(map(Stretch, dy.shape[2:])), rule(*options), scope)

    def gradient_like(dy: Value, x: Value, *options: Any, scope: ops.Scope) -> Value:
        return gradient(dy, x.shape[2:], *options, scope=scope)

    mindir_op(gradient_name)(gradient if rule is _nearest else gradient_like)


_register_resize("ResizeNearestNeighbor", "ResizeNearestNeighborGrad", _nearest)
_register_resize("ResizeNearestNeighborV2", "ResizeNearestNeighborV2Grad", _nearest)
_register_resize("ResizeBilinearV2", "ResizeBilinearGrad", _linear)
_register_resize("ResizeBicubic", "ResizeBicubicGrad", _cubic)
_register_resize(
    "ResizeLinear1D",
    "ResizeLinear1DGrad",
    lambda code: Interpolation("linear", decode({0: "asymmetric", 1: "align_corners", 2: "half_pixel"}, code, "mode")),
)


def _register_upsample(name: str, mode: Any) -> None:
    def plan(space: Shape, size: Shape | None, scales: Any, corners: bool, scope: ops.Scope) -> Any:
        how = _FLOOR if mode == "nearest" else Interpolation(mode, "align_corners" if corners else "half_pixel")
        if size:
            return list(map(Stretch, size)), how, scope
        return [stretch_by(n, ops.lift(scale, F32), scope) for n, scale in zip(space, scales, strict=True)], how, scope

    @mindir_op(name)
    def forward(x: Value, size: Shape | None, scales: Any, corners: bool = False, *, scope: ops.Scope) -> Value:
        return _resize(x, *plan(x.shape[2:], size, scales, corners, scope))

    @mindir_op(f"{name}Grad")
    def gradient(
        dy: Value, shape: Shape, size: Shape | None, scales: Any, corners: bool = False, *, scope: ops.Scope
    ) -> Value:
        return _gradient(dy, shape[2:], *plan(shape[2:], size, scales, corners, scope))


for _name in ("Nearest1D", "Nearest2D", "Nearest3D", "Linear1D", "Bilinear2D", "Trilinear3D", "Bicubic2D"):
    _register_upsample(
        f"Upsample{_name}", "nearest" if "Nearest" in _name else "cubic" if "cubic" in _name else "linear"
    )


def _bins(x: Value, axis: int, count: Dim) -> Value:
    """Each bin's cells along a new last axis. A short bin repeats its last cell."""
    length = x.shape[axis]
    even = length % count == 0
    width = length // count if even else sym.minimum(sym.ceildiv(length, count) + 1, length)

    def cell(*i: Dim) -> Shape:
        last = sym.ceildiv((i[axis] + 1) * length, count) - 1
        at = i[axis] * width + i[-1] if even else sym.minimum(i[axis] * length // count + i[-1], last)
        return (*i[:axis], at, *i[axis + 1 : -1])

    return ops.reindex(x, (*x.shape[:axis], count, *x.shape[axis + 1 :], width), cell)


def _counts(x: Value, size: Sequence[Dim | None]) -> dict[int, Dim]:
    if len(size) > x.rank or 0 in size:
        raise ModelError(f"cannot pool {list(x.shape)} to {list(size)}")
    return {axis: x.shape[axis] if n in (None, -1) else n or 0 for axis, n in enumerate(size, x.rank - len(size))}


@mindir_op("AdaptiveAvgPool1D", "AdaptiveAvgPool2DExt", "AdaptiveAvgPool3DExt")
def adaptive_average(x: Value, size: Shape) -> Value:
    counts, result = _counts(x, size), ops.widen(x)
    if all(count == 1 for count in counts.values()):
        return ops.mean(x, counts)
    for axis, count in counts.items():
        cells, length = _bins(result, axis, count), x.shape[axis]
        if length % count == 0:
            result = ops.mean(cells, [-1], keepdims=False)
            continue
        i = ops.iota((count, *[1] * (x.rank - axis)), lambda *i: i[0])
        widths = ((i + 1) * length + count - 1) / count - i * length / count
        cells = ops.where(ops.iota(cells.shape[-1:]) < widths, cells, 0) / ops.cast(widths, cells.dtype)
        result = ops.reduce("add", cells, [-1], keepdims=False)
    return ops.cast(result, x.dtype)


@mindir_op("AdaptiveAvgPool2D", "AdaptiveAvgPool3D")
def adaptive_average_by_attribute(x: Value, *, output_size: Any) -> Value:
    return adaptive_average(x, output_size)


def _register_adaptive_gradient(rank: int) -> None:
    @mindir_op(f"AdaptiveAvgPool{rank}DGrad")
    def gradient(dy: Value, shape: Shape) -> Value:
        if all(n == 1 for n in dy.shape[-rank:]):
            return ops.broadcast_to(dy / sym.product(shape[-rank:]), shape)
        return _adjoint(dy, shape[-rank:], lambda rows, axis: adaptive_average(rows, (dy.shape[axis],)))

    @mindir_op(f"AdaptiveAvgPool{rank}DGradExt")
    def gradient_like(dy: Value, x: Value) -> Value:
        return gradient(dy, x.shape)


_register_adaptive_gradient(2)
_register_adaptive_gradient(3)


@mindir_op("AdaptiveMaxPool1D", "AdaptiveMaxPool2D")
def adaptive_max(x: Value, size: Shape) -> Values:
    space = x.shape[-len(size) :]
    cells, offsets = x, ops.iota(x.shape, lambda *i: sym.flatten(i[-len(size) :], space))
    for axis, count in _counts(x, size).items():
        cells, offsets = _bins(cells, axis, count), _bins(offsets, axis, count)
    taps = range(x.rank, cells.rank)
    top = ops.reduce("max", cells, taps)
    return ops.squeeze(top, taps), ops.reduce("min", ops.where(attains(cells, top), offsets, I64.highest), taps, False)


@mindir_op("AdaptiveMaxPool2DGrad")
def adaptive_max_gradient(dy: Value, x: Value, offsets: Value) -> Value:
    planes = ops.full((*x.shape[:-2], sym.product(x.shape[-2:])), 0, dy.dtype)
    return ops.reshape(ops.scatter(planes, dy, lambda *i: (*i[:-2], offsets), "add"), x.shape)
