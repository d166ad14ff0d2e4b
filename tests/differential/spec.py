"""The operators that onnx.reference gets wrong, written from their specifications.

Each takes the opset, the inputs and the attributes. One that gives None leaves the node to onnx.reference.
"""

import math

import numpy as np


def _flattened(function):
    """Before opset 13, the axis and all after it count as one."""

    def meaning(opset, x, axis=None):
        if not x.size:
            return x
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.reshape(math.prod(x.shape[: 1 if axis is None else axis]), -1), 1).reshape(x.shape)

    return meaning


def _log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _hardmax(x, axis):
    y = np.zeros_like(x)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _batch_norm(opset, x, *parameters, epsilon=1e-5, momentum=0.9, training_mode=0, spatial=1):
    if training_mode:
        return None
    scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
    return (x - mean) / np.sqrt(variance + np.float32(epsilon)) * scale + bias


_erf = np.vectorize(math.erf, otypes=[np.float64])


def _gelu(opset, x, approximate=b"none"):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x / 2 * (1 + (np.tanh(inner) if approximate == b"tanh" else _erf(x / math.sqrt(2))))


BY_THE_SPEC = {
    "Softmax": _flattened(lambda x, axis: np.exp(_log_softmax(x, axis))),
    "LogSoftmax": _flattened(_log_softmax),
    "Hardmax": _flattened(_hardmax),
    "BatchNormalization": _batch_norm,
    "HardSwish": lambda opset, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "PRelu": lambda opset, x, slope: np.where(x < 0, x * slope, x),
    "Erf": lambda opset, x: _erf(x),
    "Gelu": _gelu,
}
