"""Convolution and pooling. The primitives have channels last, so most of these sit between views."""

from dataclasses import replace

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis, decode
from graphkiln.frontends.mindir.registry import Ints, Shape, mindir_op
from graphkiln.graph import Value
from graphkiln.ops import Window, gradients

_PAD_MODES = {0: "pad", 1: "same", 2: "valid", "pad": "pad", "same": "same", "valid": "valid", "calculated": "pad"}


def spatial(items: Ints | int, rank: int, axis: int = 1) -> Ints:
    """One number for each axis of space, from one for all of them or one for every axis of the tensor."""
    items = (items,) if isinstance(items, int) else tuple(items)
    if len(items) == rank + 2:
        return items[2:] if axis == 1 else items[1:-1]
    if len(items) not in (1, rank):
        raise ModelError(f"{list(items)} cannot describe a window over {rank} axes")
    return items * (rank // len(items))


def windows_over(space: Shape, kernel: Shape, strides: Ints, dilations: Ints, mode: Code, pads: Ints) -> list[Window]:
    """`pads` has (before, after) for each axis in turn."""
    mode = decode(_PAD_MODES, mode.lower() if isinstance(mode, str) else mode, "pad mode")
    if len(space) != len(kernel) or min(*strides, *dilations) < 1:
        raise ModelError(f"the window {list(kernel)} cannot slide over {list(space)} in steps of {list(strides)}")
    windows = list(map(Window, kernel, strides, dilations))
    if mode == "pad":
        if len(pads) != 2 * len(space) or min(pads) < 0:
            raise ModelError(f"{list(pads)} cannot be the padding of {len(space)} axes")
        return [replace(w, before=a, after=b) for w, a, b in zip(windows, pads[::2], pads[1::2])]
    if mode == "valid":
        return windows
    totals = [sym.maximum((sym.ceildiv(n, w.stride) - 1) * w.stride + w.reach - n, 0) for w, n in zip(windows, space)]
    return [replace(w, before=total // 2, after=total - total // 2) for w, total in zip(windows, totals)]


def _last(shape: Shape, axis: int) -> Shape:
    return (shape[0], *shape[2:], shape[1]) if axis == 1 else shape


def _conv_windows(x: Shape, weights: Shape, stride: Ints, dilation: Ints, mode: Code, pads: Ints) -> list[Window]:
    rank = len(weights) - 2
    return windows_over(x[1:-1], weights[1:-1], spatial(stride, rank), spatial(dilation, rank), mode, pads)


@mindir_op("Conv2D")
def conv(
    x: Value, w: Value, *, stride: Ints, dilation: Ints, pad_mode: Code, pad_list: Ints, group: int, format: Code
) -> Value:
    axis = channel_axis(format)
    x, w = ops.move_axis(x, axis, -1), ops.move_axis(w, axis, -1)
    windows = _conv_windows(x.shape, w.shape, stride, dilation, pad_mode, pad_list)
    return ops.move_axis(ops.conv(x, w, windows, group), -1, axis)


@mindir_op("Conv2DBackpropInput")
def conv_input_gradient(
    dy: Value,
    w: Value,
    shape: Shape,
    *,
    stride: Ints,
    dilation: Ints,
    pad_mode: Code,
    pad_list: Ints,
    group: int,
    format: Code,
) -> Value:
    axis = channel_axis(format)
    dy, w, shape = ops.move_axis(dy, axis, -1), ops.move_axis(w, axis, -1), _last(shape, axis)
    windows = _conv_windows(shape, w.shape, stride, dilation, pad_mode, pad_list)
    return ops.move_axis(gradients.conv_input_gradient(dy, w, windows, group, shape[1:-1]), -1, axis)


@mindir_op("Conv2DBackpropFilter")
def conv_weight_gradient(
    dy: Value,
    x: Value,
    shape: Shape,
    *,
    stride: Ints,
    dilation: Ints,
    pad_mode: Code,
    pad_list: Ints,
    group: int,
    format: Code,
) -> Value:
    axis = channel_axis(format)
    dy, x = ops.move_axis(dy, axis, -1), ops.move_axis(x, axis, -1)
    windows = _conv_windows(x.shape, _last(shape, axis), stride, dilation, pad_mode, pad_list)
    return ops.move_axis(gradients.conv_weight_gradient(x, dy, windows, group), -1, axis)


def _pool_windows(x: Value, kernel: Ints, strides: Ints, mode: Code) -> list[Window]:
    return windows_over(x.shape[1:-1], spatial(kernel, 2), spatial(strides, 2), (1, 1), mode, ())


@mindir_op("MaxPool")
def max_pool(x: Value, *, kernel_size: Ints, strides: Ints, pad_mode: Code, format: Code) -> Value:
    x = ops.move_axis(x, axis := channel_axis(format), -1)
    return ops.move_axis(ops.pool("max", x, _pool_windows(x, kernel_size, strides, pad_mode)), -1, axis)


@mindir_op("MaxPoolGrad")
def max_pool_gradient(
    x: Value, y: Value, dy: Value, *, kernel_size: Ints, strides: Ints, pad_mode: Code, format: Code
) -> Value:
    x = ops.move_axis(x, axis := channel_axis(format), -1)
    windows = _pool_windows(x, kernel_size, strides, pad_mode)
    return ops.move_axis(gradients.max_pool_gradient(x, ops.move_axis(dy, axis, -1), windows), -1, axis)


@mindir_op("AvgPool")
def average_pool(x: Value, kernel: Ints, strides: Ints, pad_mode: Code, format: Code) -> Value:
    x = ops.move_axis(x, axis := channel_axis(format), -1)
    windows = _pool_windows(x, kernel, strides, pad_mode)
    counts = ops.pool("add", ops.full((1, *x.shape[1:-1], 1), 1, x.dtype), windows)
    return ops.move_axis(ops.pool("add", x, windows) / counts, -1, axis)
