"""Convolutions and pools as front ends have them, with their channels along `axis`, and their gradients.

The primitives have channels last, so each of these sits between views, which a pass cancels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphkiln import symbolic as sym
from graphkiln.graph import Value
from graphkiln.ops.nn import convolution, convolution_gradients, transposed_convolution
from graphkiln.ops.nn.channels import add_bias, bias_gradient
from graphkiln.ops.nn.convolution import Window
from graphkiln.ops.nn.pooling import cell_counts, offsets_of_maxima, overhang, rounded_up
from graphkiln.ops.primitives.elementwise import cast, lift, remainder
from graphkiln.ops.primitives.movement import pad
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.views import move_axis
from graphkiln.symbolic import Dim, Shape


def space_of(shape: Shape, axis: int = 1) -> Shape:
    return shape[2:] if axis == 1 else shape[1:-1]


def channels_last(function: Callable[..., Value], *tensors: Value, axis: int = 1) -> Value:
    return move_axis(function(*(move_axis(x, axis, -1) for x in tensors)), -1, axis)


def same_padding(windows: Sequence[Window], space: Shape, more_before: bool = False) -> list[Window]:
    """Padded so that there is one position for each stride. An odd cell goes after, unless `more_before`."""
    totals = [overhang(w, n, sym.ceildiv(n, w.stride)) for w, n in zip(windows, space)]
    befores = [total - total // 2 if more_before else total // 2 for total in totals]
    return [replace(w, before=before, after=total - before) for w, before, total in zip(windows, befores, totals)]


def conv(x: Value, weights: Value, bias: Value | None, windows: Sequence[Window], groups: int, axis: int = 1) -> Value:
    return add_bias(
        channels_last(lambda x, w: convolution.conv(x, w, windows, groups), x, weights, axis=axis), bias, axis
    )


def conv_transpose(
    x: Value, weights: Value, bias: Value | None, windows: Sequence[Window], extras: Sequence[int], groups: int
) -> Value:
    """`extras` are further cells at the end of each axis of the result."""
    longer = [replace(w, after=w.after - extra) for w, extra in zip(windows, extras)]
    return channels_last(lambda x, w: transposed_convolution.conv_transpose(x, w, longer, groups, bias), x, weights)


def input_gradient(
    dy: Value, weights: Value, windows: Sequence[Window], groups: int, space: Shape, axis: int = 1
) -> Value:
    gradient = convolution_gradients.conv_input_gradient
    return channels_last(lambda dy, w: gradient(dy, w, windows, groups, space), dy, weights, axis=axis)


def weight_gradient(dy: Value, x: Value, windows: Sequence[Window], groups: int, axis: int = 1) -> Value:
    gradient = convolution_gradients.conv_weight_gradient
    return channels_last(lambda x, dy: gradient(x, dy, windows, groups), x, dy, axis=axis)


def conv_gradients(
    dy: Value,
    x: Value,
    weights: Value,
    windows: Sequence[Window],
    groups: int,
    transposed: bool,
    wanted: Sequence[bool],
) -> list[Value | None]:
    """Those `wanted` of the input's, the weights' and the bias's."""
    if transposed:
        # An output padding of a whole stride makes room for windows that belong to no input.
        spare = [0, 0, *(w.positions(m) - n for w, m, n in zip(windows, dy.shape[2:], x.shape[2:]))]
        dx = pad(conv(dy, weights, None, windows, groups), [(0, -n) for n in spare]) if wanted[0] else None
        dw = weight_gradient(pad(x, [(0, n) for n in spare]), dy, windows, groups) if wanted[1] else None
    else:
        dx = input_gradient(dy, weights, windows, groups, x.shape[2:]) if wanted[0] else None
        dw = weight_gradient(dy, x, windows, groups) if wanted[1] else None
    return [dx, dw, bias_gradient(move_axis(dy, 1, -1), -1) if wanted[2] else None]


def max_pool(x: Value, windows: Sequence[Window], axis: int = 1) -> Value:
    return channels_last(lambda x: convolution.pool("max", x, windows), x, axis=axis)


def max_pool_with_indices(x: Value, windows: Sequence[Window]) -> tuple[Value, Value]:
    """An index is the row-major offset of the first maximum within its channel."""
    y = max_pool(x, windows)
    return y, remainder(offsets_of_maxima(x, y, windows), sym.product(x.shape[2:]))


def max_pool_gradient(dy: Value, x: Value, windows: Sequence[Window], axis: int = 1) -> Value:
    """Finding the maxima again is cheaper than keeping their indices."""
    return channels_last(lambda x, dy: convolution_gradients.max_pool_gradient(x, dy, windows), x, dy, axis=axis)


def average_pool(
    x: Value,
    stated: Sequence[Window],
    ceil_mode: int = False,
    count_padding: int = False,
    divisor: Dim | None = None,
    axis: int = 1,
    gradient_for: Shape | None = None,
) -> Value:
    """The pool of `x`, or else the gradient for an input of that shape, given `x` as that of the result."""
    space, wide = space_of(gradient_for or x.shape, axis), widen(x)
    windows = rounded_up(stated, space, ceil_mode)
    counts = (
        lift(divisor, wide.dtype)
        if divisor is not None and divisor != 0
        else cell_counts(space, windows, wide.dtype, stated if count_padding else ())
    )

    def pool(wide: Value) -> Value:
        if gradient_for:
            return cast(convolution_gradients.sum_pool_gradient(wide / counts, windows, space), x.dtype)
        return cast(convolution.pool("add", wide, windows) / counts, x.dtype)

    return channels_last(pool, wide, axis=axis)
