"""Activation functions and softmax, with their gradients."""

import math

from graphkiln import ops
from graphkiln.base.dtypes import DType
from graphkiln.frontends.torch.operators.operands import at_least_vector, aten, pointwise, scaled
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math import arithmetic
from graphkiln.ops.nn import gradients


@pointwise("relu")
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@pointwise("threshold")
def threshold(x: Value, limit: Value, fill: Value) -> Value:
    return ops.where(x <= limit, fill, x)


@pointwise("threshold_backward")
def threshold_backward(dy: Value, x: Value, limit: Value) -> Value:
    return ops.where(x <= limit, 0, dy)


@pointwise("leaky_relu")
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return ops.where(x < 0, x * slope, x)


@pointwise("hardtanh")
def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return ops.clip(x, low, high)


@pointwise("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return ops.clip(x * (1 / 6) + 0.5, 0, 1)


@pointwise("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@pointwise("elu")
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    return scaled(ops.where(x > 0, x, scaled(ops.expm1(scaled(x, input_scale)), alpha)), scale)


@pointwise("softplus")
def softplus(x: Value, beta: Operand = 1, limit: Operand = 20) -> Value:
    return ops.where(scaled(x, beta) > limit, x, arithmetic.softplus(scaled(x, beta)) / beta)


@pointwise("sigmoid")
def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


@pointwise("sigmoid_backward")
def sigmoid_backward(dy: Value, y: Value) -> Value:
    return dy * (1 - y) * y


@pointwise("tanh_backward")
def tanh_backward(dy: Value, y: Value) -> Value:
    return dy * (1 - y * y)


@pointwise("silu")
def silu(x: Value) -> Value:
    return x * ops.sigmoid(x)


@pointwise("silu_backward")
def silu_backward(dy: Value, x: Value) -> Value:
    gate = ops.sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


@pointwise("gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu(x)


@pointwise("gelu_backward")
def gelu_backward(dy: Value, x: Value, *, approximate: str = "none") -> Value:
    return gradients.gelu_gradient(dy, x, approximate == "tanh")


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
    dx = gradients.softmax_gradient(at_least_vector(dy), at_least_vector(y), dim)
    return ops.reshape(ops.cast(dx, dtype), y.shape)


@aten("_log_softmax_backward_data")
def log_softmax_backward(dy: Value, y: Value, dim: int, dtype: DType) -> Value:
    dx = gradients.log_softmax_gradient(at_least_vector(dy), at_least_vector(y), dim)
    return ops.reshape(ops.cast(dx, dtype), y.shape)
