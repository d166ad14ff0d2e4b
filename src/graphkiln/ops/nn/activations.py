"""Activation functions and their gradients. In a gradient, x is the function's input and y is its result.

ReLU, GELU, sigmoid and tanh are single primitives. The others are composites: each formula below is a decomposition,
and the NumPy above it is the reference.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from graphkiln.base.dtypes import F32, Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.primitives import elementwise
from graphkiln.ops.primitives.composites import Composite, fitted
from graphkiln.ops.primitives.core import apply, scalar_of
from graphkiln.ops.primitives.elementwise import cast, clip, erf, exp, expm1, lift, log1p, maximum, sigmoid, tanh, where
from graphkiln.ops.primitives.reductions import widen

_Formula = TypeVar("_Formula", bound=Callable[..., Value])
# (reference, formula) by name.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Value]]] = {}


@dataclass(frozen=True)
class Activation(Composite):
    """The further operands are the function's settings, which broadcast against the first."""

    function: str

    @property
    def label(self) -> str:
        return self.function

    def reference(self, x: Array, *rest: Array) -> Array:
        return np.asarray(ACTIVATIONS[self.function][0](x, *rest))

    def decompose(self, x: Value, *rest: Value) -> Value:
        return ACTIVATIONS[self.function][1](x, *rest)


def _composite(reference: Callable[..., Any]) -> Callable[[_Formula], _Formula]:
    """Turn a formula into the function that makes its node."""

    def define(formula: Any) -> Any:
        ACTIVATIONS[formula.__name__], signature = (reference, formula), inspect.signature(formula)

        @wraps(formula)
        def build(*given: Operand, **named: Operand) -> Any:
            (bound := signature.bind(*given, **named)).apply_defaults()
            x, *settings = bound.args
            if not x.dtype.is_float or x.dtype.is_coded:
                return formula(x, *settings)
            return apply(Activation(formula.__name__), x, *(_setting(setting, x) for setting in settings))

        return build

    return define


def _setting(setting: Operand, x: Value) -> Value:
    if not isinstance(setting, Value):
        return cast(lift(setting, F32 if x.dtype.is_half else x.dtype), x.dtype)
    if setting.dtype is not x.dtype:
        raise ModelError(f"an activation of {x.dtype} cannot take {setting.dtype}")
    return fitted(setting, x.shape)


def _times(x: Value, factor: Operand) -> Value:
    return x if scalar_of(lift(factor, x.dtype)) == 1 else x * factor


def relu(x: Value) -> Value:
    return maximum(x, 0)


def gelu(x: Value, approximate: bool = False) -> Value:
    return elementwise.gelu_tanh(x) if approximate else elementwise.gelu(x)


@_composite(lambda x, slope: x * np.where(x < 0, slope, 1))
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    return where(x < 0, x * slope, x)


@_composite(lambda x, alpha, scale, rate: scale * np.where(x >= 0, x, alpha * np.expm1(rate * x)))
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    """SELU is this with a scale."""
    return _times(where(x < 0, _times(expm1(_times(x, input_scale)), alpha), x), scale)


@_composite(lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x / alpha)))
def celu(x: Value, alpha: Operand) -> Value:
    return where(x < 0, expm1(x / alpha) * alpha, x)


@_composite(lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1))
def hard_sigmoid(x: Value, alpha: Operand = 1 / 6, beta: Operand = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@_composite(lambda x: x * np.clip(x + 3, 0, 6) / 6)
def hard_swish(x: Value) -> Value:
    return x * clip(x * (1 / 6) + 0.5, 0, 1)


@_composite(lambda x, alpha: x / (1 + np.exp(-alpha * x)))
def swish(x: Value, alpha: Operand = 1) -> Value:
    """Also called SiLU."""
    return x * sigmoid(_times(x, alpha))


def _softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-abs(x)))


@_composite(lambda x: np.logaddexp(0, x))
def softplus(x: Value) -> Value:
    return _softplus(x)


@_composite(lambda x, beta, limit: np.where(beta * x > limit, x, np.logaddexp(0, beta * x) / beta))
def scaled_softplus(x: Value, beta: Operand = 1, limit: Operand = 20) -> Value:
    return where(_times(x, beta) > limit, x, _softplus(_times(x, beta)) / beta)


@_composite(lambda x: x * np.tanh(np.logaddexp(0, x)))
def mish(x: Value) -> Value:
    return x * tanh(_softplus(x))


@_composite(lambda x: x / (1 + np.abs(x)))
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


def sigmoid_gradient(dy: Value, y: Value) -> Value:
    return dy * (1 - y) * y


def tanh_gradient(dy: Value, y: Value) -> Value:
    return dy * (1 - y * y)


def gelu_gradient(dy: Value, x: Value, approximate: bool = False) -> Value:
    wide = widen(x)
    if approximate:
        scale, square = math.sqrt(8 / math.pi), wide * wide
        gate = sigmoid(wide * (scale + scale * 0.044715 * square))
        slope = gate + wide * gate * (1 - gate) * (scale + 3 * scale * 0.044715 * square)
    else:
        slope = 0.5 + 0.5 * erf(wide * math.sqrt(0.5)) + wide * exp(-0.5 * wide * wide) * (1 / math.sqrt(math.tau))
    return cast(widen(dy) * slope, dy.dtype)


def leaky_relu_gradient(dy: Value, x: Value, slope: Operand) -> Value:
    return where(x > 0, dy, dy * slope)


def elu_gradient(dy: Value, x: Value, alpha: Operand, is_result: bool) -> Value:
    return where(x > 0, dy, dy * (x + alpha if is_result else exp(x) * alpha))


def clip_gradient(dy: Value, x: Value, low: Operand, high: Operand) -> Value:
    return where((x > low) & (x < high), dy, 0)


def hard_sigmoid_gradient(dy: Value, x: Value) -> Value:
    return where(abs(x) < 3, dy * (1 / 6), 0)


def hard_swish_gradient(dy: Value, x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, dy, dy * (x * (1 / 3) + 0.5)))


def swish_gradient(dy: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


def scaled_softplus_gradient(dy: Value, x: Value, beta: Operand, limit: Operand) -> Value:
    return where(x * beta > limit, dy, dy * sigmoid(x * beta))


def mish_gradient(dy: Value, x: Value) -> Value:
    gate = tanh(softplus(x))
    return dy * (gate + x * (1 - gate * gate) * sigmoid(x))
