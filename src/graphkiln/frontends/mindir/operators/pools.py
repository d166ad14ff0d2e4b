"""Maximum and average pools, and their gradients."""

from collections.abc import Callable
from typing import Any

from graphkiln import ops
from graphkiln.base.dtypes import I32, I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis
from graphkiln.frontends.mindir.operators.convolutions import both_sides, sliding, spatial
from graphkiln.frontends.mindir.registry import Ints, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn.pooling import rounded_up
from graphkiln.ops.nn.spatial import average_pool, max_pool, max_pool_gradient, max_pool_with_indices, space_of

# The ways in which the type of the indices says int32: as an attribute, and last as an argument.
_INT32 = (3, "int32", I32, 34)


def _windows(
    space: Shape, kernel: Ints, strides: Ints, mode: Code, pads: Ints = (), dilation: Ints = (1,)
) -> list[Window]:
    return sliding(strides, dilation, mode, pads)(space, spatial(kernel, len(space)))


def _check_count(given: int, *wanted: int) -> None:
    if given not in wanted:
        raise ModelError(f"it has {given} inputs, but the operator takes {' or '.join(map(str, wanted))}")


def _register_max(name: str, gradient: bool) -> None:
    @mindir_op(name)
    def adapter(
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
        windows = rounded_up(_windows(space, kernel_size, strides, pad_mode, pad_list), space, ceil_mode)
        return max_pool_gradient(others[-1], x, windows, axis) if gradient else max_pool(x, windows, axis)


def _argmax_windows(x: Value, kernel: Ints, strides: Ints, pads: Ints, dilation: Ints, ceil_mode: bool) -> list[Window]:
    space = x.shape[2:]
    return rounded_up(_windows(space, kernel, strides, "pad", both_sides(pads, len(space)), dilation), space, ceil_mode)


@mindir_op("MaxPoolWithIndices", "MaxPoolWithMask")
def argmax_pool(
    x: Value, kernel: Ints, strides: Ints | None, pads: Ints, dilation: Ints, ceil_mode: bool, index_type: Any
) -> Values:
    y, indices = max_pool_with_indices(x, _argmax_windows(x, kernel, strides or kernel, pads, dilation, ceil_mode))
    return y, ops.cast(indices, I32 if index_type in _INT32 else I64)


@mindir_op("MaxPoolGradWithIndices", "MaxPoolGradWithMask")
def argmax_pool_gradient(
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
    return max_pool_gradient(dy, x, _argmax_windows(x, kernel, strides or kernel, pads, dilation, ceil_mode))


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
        _check_count(len(tensors), 3 if function is argmax_pool_gradient else 1)
        return function(*tensors, kernel_size or ksize, strides, pads, dilation, ceil_mode, argmax_type)


for _name in ("MaxPool", "MaxPool3D"):
    _register_max(_name, gradient=False)
    _register_max(f"{_name}Grad", gradient=True)
_register_argmax("MaxPoolWithArgmaxV2", argmax_pool)
_register_argmax("MaxPool3DWithArgmax", argmax_pool)
_register_argmax("MaxPoolGradWithArgmaxV2", argmax_pool_gradient)
_register_argmax("MaxPool3DGradWithArgmax", argmax_pool_gradient)


@mindir_op("AvgPool")
def average_pool_2d(x: Value, kernel: Ints, strides: Ints, pad_mode: Code, format: Code) -> Value:
    axis = channel_axis(format)
    return average_pool(x, _windows(space_of(x.shape, axis), kernel, strides, pad_mode), axis=axis)


@mindir_op("AvgPoolGrad")
def average_pool_gradient(x: Value, y: Any, dy: Value, kernel: Ints, strides: Ints, mode: Code, format: Code) -> Value:
    axis = channel_axis(format)
    return average_pool(dy, _windows(space_of(x.shape, axis), kernel, strides, mode), axis=axis, gradient_for=x.shape)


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
    return average_pool(x, windows, ceil_mode, count_include_pad, divisor_override, gradient_for=shape)


def _padded(x: Value, kernel: Ints, strides: Ints | None, padding: Ints) -> list[Window]:
    return _windows(x.shape[2:], kernel, strides or kernel, "pad", both_sides(padding, x.rank - 2))


@mindir_op("AvgPool2D", "AvgPool3DExt")
def average_pool_ext(
    x: Value, kernel: Ints, strides: Ints | None, padding: Ints, ceil_mode: bool, count: bool, divisor: int | None
) -> Value:
    return average_pool(x, _padded(x, kernel, strides, padding), ceil_mode, count, divisor)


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
    return average_pool(dy, _padded(x, kernel, strides, pads), ceil_mode, count, divisor, gradient_for=x.shape)
