"""Activation functions and their gradients. In a gradient, x is the function's input and y is its result."""

from collections.abc import Callable
from typing import Any

from graphkiln import ops
from graphkiln.frontends.mindir.operators.arithmetic import register_binary, register_real, register_unary
from graphkiln.frontends.mindir.operators.codes import TypeCode, decode, dtype_or, length_of, per_channel
from graphkiln.frontends.mindir.registry import Ints, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math.arithmetic import softplus
from graphkiln.ops.nn import gradients

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_FAST_GELU = 1.702


def _hard_sigmoid(x: Value) -> Value:
    return ops.clip(x * (1 / 6) + 0.5, 0, 1)


def _swish_slope(x: Value) -> Value:
    gate = ops.sigmoid(x)
    return gate + x * gate * (1 - gate)


def _mish_slope(x: Value) -> Value:
    gate = ops.tanh(softplus(x))
    return gate + x * (1 - gate * gate) * ops.sigmoid(x)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "FastGeLU": lambda x: x * ops.sigmoid(x * _FAST_GELU),
    "GeLU": ops.gelu_tanh,
    "HSigmoid": _hard_sigmoid,
    "HSwish": lambda x: x * _hard_sigmoid(x),
    "Mish MishExt": lambda x: x * ops.tanh(softplus(x)),
    "ReLU6": lambda x: ops.clip(x, 0, 6),
    "SeLU SeLUExt": lambda x: ops.where(x < 0, ops.expm1(x) * _SELU_ALPHA, x) * _SELU_SCALE,
    "SiLU": lambda x: x * ops.sigmoid(x),
    "Sigmoid": ops.sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tanh": ops.tanh,
}
_GRADIENTS: dict[str, Callable[[Value, Value], Value]] = {
    "EluGrad": lambda dy, y: ops.where(y < 0, dy * (y + 1), dy),
    "FastGeLUGrad": lambda dy, x: dy * _swish_slope(x * _FAST_GELU),
    "HSigmoidGrad": lambda dy, x: ops.where(abs(x) < 3, dy * (1 / 6), 0),
    "HSwishGrad": lambda dy, x: ops.where(x <= -3, 0, ops.where(x >= 3, dy, dy * (x * (1 / 3) + 0.5))),
    "MishGradExt": lambda dy, x: dy * _mish_slope(x),
    "ReLU6Grad": lambda dy, x: ops.where((x > 0) & (x <= 6), dy, 0),
    "ReluGrad": lambda dy, y: ops.where(y > 0, dy, 0),
    "SeluGrad": lambda dy, y: dy * ops.where(y > 0, _SELU_SCALE, y + _SELU_ALPHA * _SELU_SCALE),
    "SiLUGrad": lambda dy, x: dy * _swish_slope(x),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SoftplusGrad": lambda dy, x: dy * ops.sigmoid(x),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
}

register_unary("ReLU", lambda x: ops.maximum(x, 0))
for _names, _function in _FUNCTIONS.items():
    register_real(_names, _function)
for _names, _gradient in _GRADIENTS.items():
    register_binary(_names, _gradient)


@mindir_op("GeLUGrad")
def gelu_tanh_gradient(dy: Value, x: Value, y: Any) -> Value:
    return gradients.gelu_gradient(dy, x, tanh=True)


def _is_tanh(code: int) -> bool:
    return decode({0: False, 1: True}, code, "approximation")


@mindir_op("GeluExt")
def gelu(x: Value, approximate: int = 0) -> Value:
    return ops.gelu_tanh(x) if _is_tanh(approximate) else ops.gelu(x)


@mindir_op("GeluGradExt")
def gelu_gradient(dy: Value, x: Value, approximate: int = 0) -> Value:
    return gradients.gelu_gradient(dy, x, _is_tanh(approximate))


@mindir_op("Elu", "EluExt")
def elu(x: Value, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.expm1(x) * alpha, x)


@mindir_op("EluGradExt")
def elu_gradient(dy: Value, x: Value, alpha: float, is_result: bool) -> Value:
    return ops.where(x > 0, dy, dy * (x + alpha if is_result else ops.exp(x) * alpha))


@mindir_op("CeLU")
def celu(x: Value, alpha: float) -> Value:
    return ops.where(x < 0, ops.expm1(x / alpha) * alpha, x)


@mindir_op("LeakyReLUExt")
def leaky_relu(x: Value, slope: float) -> Value:
    return ops.where(x < 0, x * slope, x)


@mindir_op("LeakyReLUGradExt")
def leaky_relu_gradient(dy: Value, x: Value, slope: float, is_result: bool) -> Value:
    return ops.where(x > 0, dy, dy * slope)


def _slopes(weights: Value, x: Value) -> Value:
    return ops.reshape(weights, ()) if weights.size == 1 else per_channel(weights, x)


@mindir_op("PReLU")
def prelu(x: Value, weights: Value) -> Value:
    return ops.where(x < 0, x * _slopes(weights, x), x)


@mindir_op("PReLUGrad")
def prelu_gradient(dy: Value, x: Value, weights: Value) -> Values:
    axes = [axis for axis in range(x.rank) if axis != 1 or weights.size == 1]
    total = ops.reduce("add", ops.where(x > 0, 0, dy * x), axes)
    return ops.where(x > 0, dy, dy * _slopes(weights, x)), ops.reshape(total, weights.shape)


@mindir_op("SoftplusExt")
def softplus_ext(x: Value, beta: float, threshold: float) -> Value:
    return ops.where(x * beta > threshold, x, softplus(x * beta) / beta)


@mindir_op("SoftplusGradExt")
def softplus_gradient(dy: Value, x: Value, beta: float, threshold: float) -> Value:
    return ops.where(x * beta > threshold, dy, dy * ops.sigmoid(x * beta))


@mindir_op("Hardtanh")
def hard_tanh(x: Value, low: float, high: float) -> Value:
    return ops.clip(x, low, high)


@mindir_op("HardtanhGrad")
def hard_tanh_gradient(dy: Value, x: Value, low: float, high: float) -> Value:
    return ops.where((x > low) & (x < high), dy, 0)


@mindir_op("HShrink")
def hard_shrink(x: Value, limit: float) -> Value:
    return ops.where(abs(x) <= limit, 0, x)


@mindir_op("SoftShrink")
def soft_shrink(x: Value, limit: float) -> Value:
    return x - ops.clip(x, -limit, limit)


@mindir_op("HShrinkGrad", "SoftShrinkGrad")
def shrink_gradient(dy: Value, x: Value, limit: float) -> Value:
    return ops.where(abs(x) <= limit, 0, dy)


@mindir_op("LogSigmoid")
def log_sigmoid(x: Value) -> Values:
    return -softplus(-x), x


@mindir_op("LogSigmoidGrad")
def log_sigmoid_gradient(dy: Value, x: Value, _: Any) -> Value:
    return dy * ops.sigmoid(-x)


def _halves(x: Value, axis: int) -> Values:
    return tuple(ops.split(x, axis, [length_of(x, axis) // 2] * 2))


@mindir_op("GLU")
def glu(x: Value, axis: int) -> Value:
    a, b = _halves(x, axis)
    return a * ops.sigmoid(b)


@mindir_op("GluGrad")
def glu_gradient(dy: Value, x: Value, axis: int) -> Value:
    a, b = _halves(x, axis)
    gate = ops.sigmoid(b)
    return ops.concat([dy * gate, dy * a * gate * (1 - gate)], axis)


@mindir_op("Softmax")
def softmax(x: Value, axes: Ints) -> Value:
    for axis in axes:
        x = ops.softmax(x, axis)
    return x


@mindir_op("SoftmaxBackward")
def softmax_gradient(dy: Value, y: Value, axis: int) -> Value:
    return gradients.softmax_gradient(dy, y, axis)


@mindir_op("LogSoftmax", "LogSoftmaxExt")
def log_softmax(x: Value, axis: int | None, dtype: TypeCode = None) -> Value:
    if axis is None:
        axis = 0 if x.rank in (0, 1, 3) else 1
    return ops.log_softmax(ops.cast(x, dtype_or(dtype, x.dtype)), axis)


@mindir_op("LogSoftmaxGrad")
def log_softmax_gradient(y: Value, dy: Value, axis: int) -> Value:
    return gradients.log_softmax_gradient(dy, y, axis)
