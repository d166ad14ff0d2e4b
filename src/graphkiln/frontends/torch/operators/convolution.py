"""Convolution and its gradients. Torch has channels first and the primitives have them last."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln.frontends.torch.operators.operands import Ints, Results, aten, per_axis
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn import convolution_gradients, transposed_convolution
from graphkiln.ops.nn.channels import per_channel
from graphkiln.symbolic import Shape


def windows_of(sizes: Shape, stride: int | Ints, padding: int | Ints, dilation: int | Ints) -> list[Window]:
    strides, pads, dilations = (per_axis(items, len(sizes)) for items in (stride, padding, dilation))
    return list(map(Window, sizes, strides, dilations, pads, pads))


@aten("convolution")
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    windows = windows_of(weights.shape[2:], stride, padding, dilation)
    x, weights = ops.move_axis(x, 1, -1), ops.move_axis(weights, 1, -1)
    if transposed:
        windows = [replace(w, after=w.after - n) for w, n in zip(windows, per_axis(output_padding, len(windows)))]
        return ops.move_axis(transposed_convolution.conv_transpose(x, weights, windows, groups, bias), -1, 1)
    y = ops.move_axis(ops.conv(x, weights, windows, groups), -1, 1)
    return y if bias is None else y + per_channel(bias, y)


@aten("convolution_backward")
def convolution_backward(
    dy: Value,
    x: Value,
    weights: Value,
    bias_shape: Shape | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> Results:
    windows, dx, dw = windows_of(weights.shape[2:], stride, padding, dilation), None, None
    dy, x, weights = (ops.move_axis(tensor, 1, -1) for tensor in (dy, x, weights))
    if transposed:
        # An output padding of a whole stride makes room for windows that belong to no input.
        spare = [0, *(w.positions(m) - n for w, m, n in zip(windows, dy.shape[1:], x.shape[1:])), 0]
        if wanted[0]:
            dx = ops.pad(ops.conv(dy, weights, windows, groups), [(0, -n) for n in spare])
        if wanted[1]:
            dw = convolution_gradients.conv_weight_gradient(dy, ops.pad(x, [(0, n) for n in spare]), windows, groups)
    else:
        if wanted[0]:
            dx = convolution_gradients.conv_input_gradient(dy, weights, windows, groups, x.shape[1:-1])
        if wanted[1]:
            dw = convolution_gradients.conv_weight_gradient(x, dy, windows, groups)
    db = ops.cast(ops.reduce("add", ops.widen(dy), range(dy.rank - 1), False), dy.dtype) if wanted[2] else None
    return [*(None if d is None else ops.move_axis(d, -1, 1) for d in (dx, dw)), db]


@aten("im2col")
def im2col(x: Value, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    down, across = windows = windows_of(tuple(per_axis(kernel, 2)), stride, padding, dilation)
    rows, columns = (w.positions(n) for w, n in zip(windows, x.shape[-2:]))
    padded = ops.pad(x, [*[(0, 0)] * (x.rank - 2), *((w.before, w.after) for w in windows)])
    blocks = ops.reindex(
        padded,
        (*x.shape[:-2], down.size, across.size, rows, columns),
        lambda *i: (*i[:-4], *(at * w.stride + tap * w.dilation for w, tap, at in zip(windows, i[-4:], i[-2:]))),
    )
    return ops.reshape(blocks, (*x.shape[:-3], x.shape[-3] * down.size * across.size, rows * columns))


@aten("col2im")
def col2im(x: Value, space: Shape, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    down, across = windows = windows_of(tuple(per_axis(kernel, 2)), stride, padding, dilation)
    channels, positions = x.shape[-2] // (down.size * across.size), (w.positions(n) for w, n in zip(windows, space))
    blocks = ops.reshape(x, (*x.shape[:-2], channels, down.size, across.size, *positions))
    return transposed_convolution.overlap_add(blocks, windows, tuple(space))
