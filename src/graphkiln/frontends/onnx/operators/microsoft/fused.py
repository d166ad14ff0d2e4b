"""Products and convolutions that ONNX Runtime's optimiser has joined with their neighbours, taken apart again."""

from collections.abc import Callable
from typing import Unpack

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators import activations as standard
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, plus
from graphkiln.frontends.onnx.operators.microsoft.retired import parametric_softplus, scaled_tanh
from graphkiln.frontends.onnx.operators.products import gemm
from graphkiln.frontends.onnx.operators.windows import ConvAttributes, PoolAttributes, conv, conv_transpose, max_pool
from graphkiln.frontends.onnx.registry import NEWEST_OPSET, Floats, Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.nn import activations

# Each activation, and the names of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Celu": (standard.celu, ("alpha",)),
    "Clip": (ops.clip, ("low", "high")),
    "Elu": (standard.elu, ("alpha",)),
    "HardSigmoid": (standard.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (standard.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (parametric_softplus, ("alpha", "beta")),
    "Relu": (activations.relu, ()),
    "ScaledTanh": (scaled_tanh, ("alpha", "beta")),
    "Selu": (standard.selu, ("alpha", "gamma")),
    "Sigmoid": (ops.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (ops.tanh, ()),
    "ThresholdedRelu": (standard.thresholded_relu, ("alpha",)),
}


def _activated(x: Value, name: str, settings: Floats | dict[str, float | None]) -> Value:
    """The settings come in the order of the activation's parameters, or by their names."""
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    function, parameters = _ACTIVATIONS[name]
    if isinstance(settings, dict):
        settings = tuple(value for key in parameters if (value := settings.get(key)) is not None)
    if parameters and len(settings) != len(parameters):
        raise ModelError(f"the activation {name} needs {' and '.join(parameters)}")
    return function(x, **dict(zip(parameters, settings)))


@onnx_op("FusedConv", domain=DOMAIN)
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    group: int = 1,
    **sliding: Unpack[ConvAttributes],
) -> Value:
    y = conv(floating(x), weights, bias, group=group, **sliding)
    return _activated(plus(y, addend), activation, activation_params)


@onnx_op("FusedGemm", domain=DOMAIN)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(floating(a), b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, opset=NEWEST_OPSET)
    return _activated(y, activation, {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma})


@onnx_op("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if rows_first else x
        return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    product = ops.matmul(arranged(floating(a), transBatchA, transA), arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


@onnx_op("GemmFastGelu", domain=DOMAIN)
def gemm_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return ops.gelu_tanh(plus(ops.matmul(floating(x), weights), bias))


def channels_first(function: Callable[[Value], Value], x: Value, channels_last: int = 1) -> Value:
    """A function of the standard's layout, for an `x` that may have its channels last."""
    return ops.move_axis(function(ops.move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


@onnx_op("NhwcConv", domain=DOMAIN)
def nhwc_conv(
    x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **sliding: Unpack[ConvAttributes]
) -> Value:
    return channels_first(lambda x: conv(x, ops.move_axis(weights, -1, 1), bias, group=group, **sliding), floating(x))


@onnx_op("NhwcMaxPool", domain=DOMAIN)
def nhwc_max_pool(x: Value, *, ceil_mode: int = 0, **sliding: Unpack[PoolAttributes]) -> Value:
    return channels_first(lambda x: max_pool(x, ceil_mode=ceil_mode, output_count=1, **sliding)[0], x)


@onnx_op("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose_with_dynamic_pads(
    x: Value,
    weights: Value,
    padding: Ints = (),
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    **sliding: Unpack[ConvAttributes],
) -> Value:
    sliding["pads"] = padding
    return conv_transpose(floating(x), weights, bias, group=group, output_padding=output_padding, **sliding)
