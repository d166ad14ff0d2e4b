"""Activation functions and their gradients. In a gradient, x is the function's input and y is its result."""

from collections.abc import Callable
from typing import Any

from graphkiln import ops
from graphkiln.frontends.mindir.operators.arithmetic import register_binary, register_real
from graphkiln.frontends.mindir.operators.codes import TypeCode, decode, dtype_or, length_of
from graphkiln.frontends.mindir.registry import Ints, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.nn import activations
from graphkiln.ops.nn.channels import per_channel
from graphkiln.ops.nn.softmax import log_softmax_gradient, softmax_gradient

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_FAST_GELU = 1.702


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "FastGeLU": lambda x: activations.swish(x, _FAST_GELU),
    "GeLU": ops.gelu_tanh,
    "HSigmoid": activations.hard_sigmoid,
    "HSwish": activations.hard_swish,
    "Mish MishExt": activations.mish,
    "ReLU6": lambda x: ops.clip(x, 0, 6),
    "SeLU SeLUExt": lambda x: activations.elu(x, _SELU_ALPHA, _SELU_SCALE),
    "SiLU": activations.swish,
    "Sigmoid": ops.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": ops.tanh,
}
_GRADIENTS: dict[str, Callable[[Value, Value], Value]] = {
    "EluGrad": lambda dy, y: ops.where(y < 0, dy * (y + 1), dy),
    "FastGeLUGrad": lambda dy, x: activations.swish_gradient(dy, x * _FAST_GELU),
    "HSigmoidGrad": activations.hard_sigmoid_gradient,
    "HSwishGrad": activations.hard_swish_gradient,
    "MishGradExt": activations.mish_gradient,
    "ReLU6Grad": lambda dy, x: ops.where((x > 0) & (x <= 6), dy, 0),
    "ReluGrad": lambda dy, y: ops.where(y > 0, dy, 0),
    "SeluGrad": lambda dy, y: dy * ops.where(y > 0, _SELU_SCALE, y + _SELU_ALPHA * _SELU_SCALE),
    "SiLUGrad": activations.swish_gradient,
    "SigmoidGrad": lambda y, dy: activations.sigmoid_gradient(dy, y),
    "SoftplusGrad": lambda dy, x: dy * ops.sigmoid(x),
    "TanhGrad": lambda y, dy: activations.tanh_gradient(dy, y),
}

mindir_op("CeLU")(activations.celu)
mindir_op("Elu", "EluExt")(activations.elu)
mindir_op("EluGradExt")(activations.elu_gradient)
mindir_op("HardtanhGrad")(activations.clip_gradient)
mindir_op("LeakyReLUExt")(activations.leaky_relu)
mindir_op("ReLU")(activations.relu)
mindir_op("SoftmaxBackward")(softmax_gradient)
mindir_op("SoftplusExt")(activations.scaled_softplus)
mindir_op("SoftplusGradExt")(activations.scaled_softplus_gradient)
for _names, _function in _FUNCTIONS.items():
    register_real(_names, _function)
for _names, _gradient in _GRADIENTS.items():
    register_binary(_names, _gradient)


@mindir_op("GeLUGrad")
def gelu_tanh_gradient(dy: Value, x: Value, y: Any) -> Value:
    return activations.gelu_gradient(dy, x, approximate=True)


def _is_tanh(code: int) -> bool:
    return decode({0: False, 1: True}, code, "approximation")


@mindir_op("GeluExt")
def gelu(x: Value, approximate: int = 0) -> Value:
    return activations.gelu(x, _is_tanh(approximate))


@mindir_op("GeluGradExt")
def gelu_gradient(dy: Value, x: Value, approximate: int = 0) -> Value:
    return activations.gelu_gradient(dy, x, _is_tanh(approximate))


@mindir_op("LeakyReLUGradExt")
def leaky_relu_gradient(dy: Value, x: Value, slope: float, is_result: bool) -> Value:
    return activations.leaky_relu_gradient(dy, x, slope)


def _slopes(weights: Value, x: Value) -> Value:
    return ops.reshape(weights, ()) if weights.size == 1 else per_channel(weights, x)


@mindir_op("PReLU")
def prelu(x: Value, weights: Value) -> Value:
    return activations.leaky_relu(x, _slopes(weights, x))


@mindir_op("PReLUGrad")
def prelu_gradient(dy: Value, x: Value, weights: Value) -> Values:
    axes = [axis for axis in range(x.rank) if axis != 1 or weights.size == 1]
    total = ops.reduce("add", ops.where(x > 0, 0, dy * x), axes)
    return activations.leaky_relu_gradient(dy, x, _slopes(weights, x)), ops.reshape(total, weights.shape)


@mindir_op("Hardtanh")
def hard_tanh(x: Value, low: float, high: float) -> Value:
    return ops.clip(x, low, high)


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
    return -activations.softplus(-x), x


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
    return ops.concat([dy * gate, activations.sigmoid_gradient(dy * a, gate)], axis)


@mindir_op("Softmax")
def softmax(x: Value, axes: Ints) -> Value:
    for axis in axes:
        x = ops.softmax(x, axis)
    return x


@mindir_op("LogSoftmax", "LogSoftmaxExt")
def log_softmax(x: Value, axis: int | None, dtype: TypeCode = None) -> Value:
    if axis is None:
        axis = 0 if x.rank in (0, 1, 3) else 1
    return ops.log_softmax(ops.cast(x, dtype_or(dtype, x.dtype)), axis)


@mindir_op("LogSoftmaxGrad")
def log_softmax_backward(y: Value, dy: Value, axis: int) -> Value:
    return log_softmax_gradient(dy, y, axis)
