"""Activation functions."""

from collections.abc import Callable
from typing import Literal

from graphkiln import ops
from graphkiln.frontends.onnx.operators.arithmetic import as_float
from graphkiln.frontends.onnx.operators.shapes import flatten
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.nn import activations

onnx_op("HardSwish")(activations.hard_swish)
onnx_op("Mish")(activations.mish)
onnx_op("Relu")(activations.relu)
onnx_op("Softplus")(activations.softplus)
onnx_op("Softsign")(activations.softsign)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@onnx_op("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return activations.leaky_relu(x, ops.broadcast_to(slope, x.shape))


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    # The standard keeps x only where x > alpha, so NaN gives 0.
    return ops.where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@onnx_op("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return activations.elu(x, alpha, gamma)


@onnx_op("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.celu(x, alpha)


@onnx_op("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activations.gelu(x, approximate == "tanh")


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@onnx_op("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x, alpha)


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
