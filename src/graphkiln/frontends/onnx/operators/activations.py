"""Activation functions."""

from collections.abc import Callable
from typing import Literal

from graphkiln import ops
from graphkiln.frontends.onnx.operators.arithmetic import as_float
from graphkiln.frontends.onnx.operators.shapes import flatten
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math import arithmetic


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@onnx_op("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x < 0, x * ops.broadcast_to(slope, x.shape), x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    # The standard keeps x only where x > alpha, so NaN gives 0.
    return ops.where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.expm1(x) * alpha, x)


@onnx_op("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@onnx_op("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.expm1(x / alpha) * alpha, x)


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu(x)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(x * alpha + beta, 0, 1)


@onnx_op("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * ops.sigmoid(x if alpha == 1 else x * alpha)


@onnx_op("Softplus")
def softplus(x: Value) -> Value:
    return arithmetic.softplus(x)


@onnx_op("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@onnx_op("Mish")
def mish(x: Value) -> Value:
    return x * ops.tanh(softplus(x))


@onnx_op("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = as_float(x)
    return ops.cast(ops.where(real < -lambd, real + bias, ops.where(real > lambd, real - bias, 0)), x.dtype)


@onnx_op("Softmax")
def softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _along_rows(ops.softmax, x, axis, opset)


@onnx_op("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    return _along_rows(ops.log_softmax, x, axis, opset)


def _along_rows(function: Callable[[Value, int], Value], x: Value, axis: int | None, opset: int) -> Value:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = ops.normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    if opset >= 13 or axis == x.rank - 1:
        return function(x, axis)
    return ops.reshape(function(flatten(x, axis=axis), 1), x.shape)
