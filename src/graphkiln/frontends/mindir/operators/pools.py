"""Maximum and average pools, and their gradients."""

from collections.abc import Callable
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I32, I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis
from graphkiln.frontends.mindir.operators.convolutions import both_sides, sliding, space_of, spatial
from graphkiln.frontends.mindir.registry import Ints, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn import convolution_gradients
from graphkiln.ops.nn.pooling import cell_counts, offsets_of_maxima, round_up

# The ways in which the type of the indices says int32: as an attribute, and last as an argument.
_INT32 = (3, "int32", I32, 34)


def _windows(
    space: Shape, kernel: Ints, strides: Ints, mode: Code, pads: Ints = (), dilation: Ints = (1,)
) -> list[Window]:
    return sliding(strides, dilation, mode, pads)(space, spatial(kernel, len(space)))


def _rounded(windows: list[Window], space: Shape, ceil_mode: int) -> list[Window]:
    return list(map(round_up, windows, space)) if ceil_mode else windows


def _channels_last(axis: int, function: Callable[..., Value], *tensors: Value) -> Value:
    return ops.move_axis(function(*(ops.move_axis(x, axis, -1) for x in tensors)), -1, axis)


def _check_count(given: int, *wanted: int) -> None:
    if given not in wanted:
        raise ModelError(f"it has {given} inputs, but the operator takes {' or '.join(map(str, wanted))}")


def _register_max(name: str, gradient: bool) -> None:
    @mindir_op(name)
    def max_pool(
        x: Value,
        *others: Value,
        kernel_size: Ints,
        strides: Ints,
        pad_mode: Code,
        pad_list: Ints = (),
        ceil_mode: int = 0,
        format: Code = "NCHW",
    ) -> Value:
        _check_count(1 + len(others), 3 if gradient else 1)
        space = space_of(x.shape, axis := channel_axis(format))
        windows = _rounded(_windows(space, kernel_size, strides, pad_mode, pad_list), space, ceil_mode)
        if gradient:
            return _channels_last(
                axis, lambda x, dy: convolution_gradients.max_pool_gradient(x, dy, windows), x, others[-1]
            )
        return _channels_last(axis, lambda x: ops.pool("max", x, windows), x)


def _argmax_windows(x: Value, kernel: Ints, strides: Ints, pads: Ints, dilation: Ints, ceil_mode: bool) -> list[Window]:
    space = x.shape[2:]
    return _rounded(_windows(space, kernel, strides, "pad", both_sides(pads, len(space)), dilation), space, ceil_mode)


@mindir_op("MaxPoolWithIndices", "MaxPoolWithMask")
def max_pool_with_indices(
    x: Value, kernel: Ints, strides: Ints | None, pads: Ints, dilation: Ints, ceil_mode: bool, index_type: Any
) -> Values:
    windows = _argmax_windows(x, kernel, strides or kernel, pads, dilation, ceil_mode)
    y = _channels_last(1, lambda x: ops.pool("max", x, windows), x)
    indices = ops.remainder(offsets_of_maxima(x, y, windows), sym.product(x.shape[2:]))
    return y, ops.cast(indices, I32 if index_type in _INT32 else I64)


@mindir_op("MaxPoolGradWithIndices", "MaxPoolGradWithMask")
def max_pool_gradient(
    x: Value,
    dy: Value,
    _: Any,
    kernel: Ints,
    strides: Ints | None,
    pads: Ints,
    dilation: Ints,
    ceil_mode: bool,
    __: Any,
) -> Value:
    """Finding the maxima again is cheaper than keeping their indices."""
    windows = _argmax_windows(x, kernel, strides or kernel, pads, dilation, ceil_mode)
    return _channels_last(1, lambda x, dy: convolution_gradients.max_pool_gradient(x, dy, windows), x, dy)


def _register_argmax(name: str, function: Callable[..., Any]) -> None:
    @mindir_op(name)
    def adapter(
        *tensors: Value,
        kernel_size: Ints = (),
        ksize: Ints = (),
        strides: Ints,
        pads: Ints,
        dilation: Ints,
        ceil_mode: bool,
        argmax_type: Any,
    ) -> Any:
        _check_count(len(tensors), 3 if function is max_pool_gradient else 1)
        return function(*tensors, kernel_size or ksize, strides, pads, dilation, ceil_mode, argmax_type)


for _name in ("MaxPool", "MaxPool3D"):
    _register_max(_name, gradient=False)
    _register_max(f"{_name}Grad", gradient=True)
_register_argmax("MaxPoolWithArgmaxV2", max_pool_with_indices)
_register_argmax("MaxPool3DWithArgmax", max_pool_with_indices)
_register_argmax("MaxPoolGradWithArgmaxV2", max_pool_gradient)
_register_argmax("MaxPool3DGradWithArgmax", max_pool_gradient)


def _average(
    x: Value,
    stated: list[Window],
    axis: int = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
    divisor: int | None = None,
    gradient_for: Shape | None = None,
) -> Value:
    """The pool of `x`, or else the gradient for an input of that shape, given `x` as that of the result."""
    space, wide = space_of(gradient_for or x.shape, axis), ops.widen(x)
    windows = _rounded(stated, space, ceil_mode)
    counts = divisor or cell_counts(space, windows, wide.dtype, stated if count_padding else ())

    def pool(x: Value) -> Value:
        if gradient_for:
            return convolution_gradients.sum_pool_gradient(x / counts, windows, space)
        return ops.pool("add", x, windows) / counts

    return ops.cast(_channels_last(axis, pool, wide), x.dtype)


@mindir_op("AvgPool")
def average_pool(x: Value, kernel: Ints, strides: Ints, pad_mode: Code, format: Code) -> Value:
    axis = channel_axis(format)
    return _average(x, _windows(space_of(x.shape, axis), kernel, strides, pad_mode), axis)


@mindir_op("AvgPoolGrad")
def average_pool_gradient(x: Value, y: Any, dy: Value, kernel: Ints, strides: Ints, mode: Code, format: Code) -> Value:
    axis = channel_axis(format)
    return _average(dy, _windows(space_of(x.shape, axis), kernel, strides, mode), axis, gradient_for=x.shape)


@mindir_op("AvgPool3D", "AvgPool3DGrad")
def average_pool_3d(
    *inputs: Any,
    kernel_size: Ints,
    strides: Ints,
    pad_mode: str,
    pad_list: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int,
    scope: ops.Scope,
) -> Value:
    """The gradient takes the input's shape first."""
    _check_count(len(inputs), 1, 2)
    x, given = ops.lift(inputs[-1]), inputs[0] if len(inputs) > 1 else ()
    parts = [ops.lift(part) for part in (given if isinstance(given, tuple) else [given])]
    shape = tuple(n for part in parts for n in scope.measure(part))
    windows = _windows((shape or x.shape)[2:], kernel_size, strides, pad_mode, pad_list)
    return _average(x, windows, 1, ceil_mode, count_include_pad, divisor_override, shape)


def _padded(x: Value, kernel: Ints, strides: Ints | None, padding: Ints) -> list[Window]:
    return _windows(x.shape[2:], kernel, strides or kernel, "pad", both_sides(padding, x.rank - 2))


@mindir_op("AvgPool2D", "AvgPool3DExt")
def average_pool_ext(
    x: Value, kernel: Ints, strides: Ints | None, padding: Ints, ceil_mode: bool, count: bool, divisor: int | None
) -> Value:
    return _average(x, _padded(x, kernel, strides, padding), 1, ceil_mode, count, divisor)


@mindir_op("AvgPool2DGrad", "AvgPool3DGradExt")
def average_pool_gradient_ext(
    dy: Value,
    x: Value,
    kernel: Ints,
    strides: Ints | None,
    pads: Ints,
    ceil_mode: bool,
    count: bool,
    divisor: int | None,
) -> Value:
    return _average(dy, _padded(x, kernel, strides, pads), 1, ceil_mode, count, divisor, x.shape)
