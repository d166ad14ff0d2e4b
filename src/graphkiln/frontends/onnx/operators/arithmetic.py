"""Elementwise arithmetic, comparisons, logic and casts."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Literal, TypeAlias

from graphkiln import ops
from graphkiln.base.dtypes import F8E4M3FNUZ, F8E5M2FNUZ, F8E8M0, F64, I64, STRING, DType
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops import text
from graphkiln.ops.math.arithmetic import sign, whole_power
from graphkiln.ops.math.functions import named
from graphkiln.ops.nn.quantisation import saturating_cast

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

_FLOAT32_MAX = 3.4028234663852886e38

_UNARY: dict[str, Callable[[Value], Value]] = {
    **named("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Neg Sigmoid Sin Sinh"),
    **named("Sqrt Reciprocal Tan Tanh"),
    "BitwiseNot": operator.invert,
    "Not": operator.invert,
    "Round": ops.rint,
    "Sign": sign,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **named("Add Mul Sub"),
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Div": operator.truediv,
    "Equal": ops.equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Or": operator.or_,
    "Xor": operator.xor,
}


def _register_unary(op_type: str, function: Callable[[Value], Value]) -> None:
    @onnx_op(op_type)
    def unary(x: Value) -> Value:
        return function(x)


def _register_binary(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    @onnx_op(op_type)
    def binary(a: Value, b: Value) -> Value:
        return function(a, b)


for _op_type in _UNARY:
    _register_unary(_op_type, _UNARY[_op_type])
for _op_type in _BINARY:
    _register_binary(_op_type, _BINARY[_op_type])


def as_float(x: Value) -> Value:
    """`x` in a type that is fit for real arithmetic: float32 at least, and float64 for integers."""
    return ops.widen(x) if x.dtype.is_float else ops.cast(x, F64)


@onnx_op("Erf")
def erf(x: Value) -> Value:
    """Before opset 13 it takes integers too."""
    return ops.erf(x) if x.dtype.is_float else ops.cast(ops.erf(as_float(x)), x.dtype)


@onnx_op("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return (ops.equal(x, -math.inf) & bool(detect_negative)) | (ops.equal(x, math.inf) & bool(detect_positive))


@onnx_op("Pow")
def power(x: Value, exponent: Value) -> Value:
    if x.dtype is exponent.dtype:
        return x**exponent
    if x.dtype.is_float and exponent.dtype.is_integer:
        return whole_power(x, exponent)
    if exponent.dtype.is_integer:
        common = I64
    else:
        common = F64 if exponent.dtype is F64 else as_float(x).dtype
    return ops.cast(ops.cast(x, common) ** ops.cast(exponent, common), x.dtype)


@onnx_op("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = ops.remainder(a, b)
    if fmod or a.dtype.kind == "uint":
        return rest
    rest = ops.where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    # A zero, too, takes the sign of the divisor.
    return ops.where(b < 0, -abs(rest), abs(rest)) if a.dtype.is_float else rest


@onnx_op("BitShift")
def bit_shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return ops.shift_left(x, count) if direction == "LEFT" else ops.shift_right(x, count)


@onnx_op("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return ops.bitcast(x, element_type(to))


@onnx_op("Sum")
def sum_(*terms: Value) -> Value:
    return reduce(lambda a, b: a + b, terms)


@onnx_op("Mean")
def mean(*terms: Value) -> Value:
    return ops.cast(sum_(*map(ops.widen, terms)) / len(terms), terms[0].dtype)


@onnx_op("Max")
def max_(*terms: Value) -> Value:
    return reduce(ops.maximum, terms)


@onnx_op("Min")
def min_(*terms: Value) -> Value:
    return reduce(ops.minimum, terms)


@onnx_op("Clip", until=11)
def clip_by_attributes(x: Value, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Value:
    return ops.clip(x, min, max)


@onnx_op("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = (None if bound is None else ops.reshape(bound, ()) for bound in (low, high))
    return ops.clip(x, low, high)


@onnx_op("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


def _convert(x: Value, dtype: DType, saturate: int, round_mode: RoundMode, opset: int, scope: ops.Scope) -> Value:
    if dtype is STRING:
        return x if x.dtype is STRING else text.formatted(x, scope)
    if x.dtype is STRING:
        x = text.parsed(x, dtype, scope)
    if dtype is F8E8M0:
        return _power_of_two(x, saturate, round_mode)
    if not saturate or not dtype.is_float or dtype.bits != 8:
        return ops.convert(x, dtype)
    if opset < 24 and dtype in (F8E4M3FNUZ, F8E5M2FNUZ):
        # In these, infinity did not saturate at first.
        x = ops.where(is_inf(wide := as_float(x)), math.nan, wide)
    return saturating_cast(x, dtype)


def _power_of_two(x: Value, saturate: int, round_mode: RoundMode) -> Value:
    """Round on the bits of a float64, in which the whole range of E8M0 is normal."""
    size, low, high = abs(ops.cast(x, F64)), 1 / F8E8M0.largest, F8E8M0.largest
    carry = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}[round_mode]
    rounded = ops.bitcast((ops.bitcast(ops.clip(size, low, high), I64) + carry) & -(1 << 52), F64)
    valid = ~ops.is_nan(size) if saturate else (size >= low) & (size <= high)
    return ops.cast(ops.where(valid, rounded, math.nan), F8E8M0)


@onnx_op("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: RoundMode = "up", opset: int, scope: ops.Scope) -> Value:
    return _convert(x, element_type(to), saturate, round_mode, opset, scope)


@onnx_op("CastLike")
def cast_like(
    x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up", opset: int, scope: ops.Scope
) -> Value:
    return _convert(x, like.dtype, saturate, round_mode, opset, scope)
