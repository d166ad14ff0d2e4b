"""Activation functions and softmax, with their gradients."""

import math
from collections.abc import Callable

from graphkiln import ops
from graphkiln.base.dtypes import DType
from graphkiln.frontends.torch.operators.operands import at_least_vector, aten, pointwise
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.nn import activations
from graphkiln.ops.nn.softmax import log_softmax_gradient, softmax_gradient

_POINTWISE: dict[str, Callable[..., Value]] = {
    "elu": activations.elu,
    "hardsigmoid": activations.hard_sigmoid,
    "hardswish": activations.hard_swish,
    "leaky_relu": activations.leaky_relu,
    "relu": activations.relu,
    "sigmoid": ops.sigmoid,
    "sigmoid_backward": activations.sigmoid_gradient,
    "silu": activations.swish,
    "silu_backward": activations.swish_gradient,
    "softplus": activations.scaled_softplus,
    "tanh_backward": activations.tanh_gradient,
}
for _name, _rule in _POINTWISE.items():
    pointwise(_name)(_rule)


@pointwise("threshold")
def threshold(x: Value, limit: Value, fill: Value) -> Value:
    return ops.where(x <= limit, fill, x)


@pointwise("threshold_backward")
def threshold_backward(dy: Value, x: Value, limit: Value) -> Value:
    return ops.where(x <= limit, 0, dy)


@pointwise("hardtanh")
def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return ops.clip(x, low, high)


@pointwise("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, approximate == "tanh")


@pointwise("gelu_backward")
def gelu_backward(dy: Value, x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu_gradient(dy, x, approximate == "tanh")


@aten("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool, *, result: DType) -> Value:
    return ops.reshape(ops.softmax(at_least_vector(ops.cast(x, result)), dim), x.shape)


@aten("_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool, *, result: DType) -> Value:
    return ops.reshape(ops.log_softmax(at_least_vector(ops.cast(x, result)), dim), x.shape)


@aten("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: DType | None = None, *, result: DType) -> Value:
    """A row that is wholly masked gives zeros."""
    rows = at_least_vector(ops.cast(x, result))
    masked = ops.equal(ops.reduce("max", rows, [dim]), -math.inf)
    return ops.reshape(ops.where(masked, 0, ops.softmax(rows, dim)), x.shape)


@aten("_softmax_backward_data")
def softmax_backward(dy: Value, y: Value, dim: int, dtype: DType) -> Value:
    dx = softmax_gradient(at_least_vector(dy), at_least_vector(y), dim)
    return ops.reshape(ops.cast(dx, dtype), y.shape)


@aten("_log_softmax_backward_data")
def log_softmax_backward(dy: Value, y: Value, dim: int, dtype: DType) -> Value:
    dx = log_softmax_gradient(at_least_vector(dy), at_least_vector(y), dim)
    return ops.reshape(ops.cast(dx, dtype), y.shape)
