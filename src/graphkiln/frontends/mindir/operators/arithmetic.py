"""Elementwise arithmetic, comparisons, logic and casts, and their gradients."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, F32, F64
from graphkiln.frontends.mindir.operators.codes import TypeCode, decode, dtype_or, promote, real
from graphkiln.frontends.mindir.registry import Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.arithmetic import floor_divmod, fmod, is_inf, logaddexp, logarithm, sign, signbit


def _trunc(x: Value) -> Value:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x)) if x.dtype.is_float else x


def _atan2(y: Value, x: Value) -> Value:
    y, x = real(y), real(x)
    angle = ops.where(ops.equal(y, 0) & ops.equal(x, 0), y, ops.atan(y / x))
    return ops.where(signbit(x), angle + ops.where(signbit(y), ops.lift(-math.pi, y.dtype), math.pi), angle)


def xlogy(x: Value, y: Value) -> Value:
    return ops.where(ops.equal(x, 0) & ~ops.is_nan(real(y)), 0, real(x) * ops.log(real(y)))


def _truth(x: Value) -> Value:
    return ops.cast(x, BOOL)


# Each key is the names of one function. These make floats of integers.
_REAL: dict[str, Callable[[Value], Value]] = {
    "ACos AcosExt": ops.acos,
    "Acosh AcoshExt": ops.acosh,
    "Asin AsinExt": ops.asin,
    "Asinh AsinhExt": ops.asinh,
    "Atan AtanExt": ops.atan,
    "Atanh": ops.atanh,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": ops.erf,
    "Erfc": lambda x: ops.cast(1 - ops.erf(ops.cast(x, F64)), x.dtype),
    "Exp": ops.exp,
    "Exp2": lambda x: 2**x,
    "Expm1": ops.expm1,
    "Log": ops.log,
    "Log10": lambda x: ops.cast(logarithm(10)(x), x.dtype),
    "Log1p": ops.log1p,
    "Log2": lambda x: ops.cast(logarithm(2)(x), x.dtype),
    "Reciprocal Inv": lambda x: 1 / x,
    "Rsqrt": lambda x: 1 / ops.sqrt(x),
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
}
_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": operator.abs,
    "BitwiseNot Invert": operator.invert,
    "Ceil": lambda x: ops.ceil(x) if x.dtype.is_float else x,
    "Floor": lambda x: ops.floor(x) if x.dtype.is_float else x,
    "Identity Clone Contiguous Copy": lambda x: x,
    "IsFinite": lambda x: abs(real(x)) < math.inf,
    "IsInf": is_inf,
    "IsNan": lambda x: ops.is_nan(real(x)),
    "LogicalNot": lambda x: ~_truth(x),
    "Neg": operator.neg,
    "Sign": sign,
    "Square": lambda x: x * x,
    "Trunc": _trunc,
}
# Either operand may be a host number.
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add AddV2": lambda a, b: a | b if a.dtype is BOOL else a + b,
    "Sub": operator.sub,
    "Mul Muls": lambda a, b: a & b if a.dtype is BOOL else a * b,
    "Div Divs": lambda a, b: real(a) / real(b),
    "RealDiv": operator.truediv,
    "DivNoNan": lambda a, b: ops.where(ops.equal(b, 0), 0, a / ops.where(ops.equal(b, 0), 1, b)),
    "FloorDiv FloorDivScalar": lambda a, b: floor_divmod(a, b)[0],
    "TruncateDiv": lambda a, b: _trunc(a / b),
    "FloorMod RemainderTensorTensor RemainderTensorScalar RemainderScalarTensor": lambda a, b: floor_divmod(a, b)[1],
    "Mod FmodTensor FmodScalar": fmod,
    "Pow PowTensorScalar PowScalarTensor": ops.power,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Atan2 Atan2Ext": _atan2,
    "Xlogy XLogYScalarOther XLogYScalarSelf": xlogy,
    "LogAddExp": logaddexp,
    "Equal EqScalar": ops.equal,
    "NotEqual": ops.not_equal,
    "Greater": operator.gt,
    "GreaterEqual GreaterEqualScalar": operator.ge,
    "Less LessScalar": operator.lt,
    "LessEqual": operator.le,
    "LogicalAnd": lambda a, b: _truth(a) & _truth(b),
    "LogicalOr": lambda a, b: _truth(a) | _truth(b),
    "LogicalXor": lambda a, b: _truth(a) ^ _truth(b),
    "BitwiseAnd BitwiseAndTensor BitwiseAndScalar": operator.and_,
    "BitwiseOr BitwiseOrTensor BitwiseOrScalar": operator.or_,
    "BitwiseXor BitwiseXorTensor BitwiseXorScalar": operator.xor,
    # In these gradients, x is the function's input and y is its result.
    "ACosGrad": lambda x, dy: -dy / ops.sqrt(1 - x * x),
    "AcoshGrad": lambda y, dy: dy / ops.sinh(y),
    "AsinGrad": lambda x, dy: dy / ops.sqrt(1 - x * x),
    "AsinhGrad": lambda y, dy: dy / ops.cosh(y),
    "AtanGrad": lambda x, dy: dy / (1 + x * x),
    "AbsGrad": lambda x, dy: dy * sign(x),
    "ReciprocalGrad InvGrad": lambda y, dy: -dy * y * y,
    "RsqrtGrad": lambda y, dy: dy * y * y * y * -0.5,
    "SqrtGrad": lambda y, dy: dy * 0.5 / y,
}


def register_unary(names: str, function: Callable[[Value], Value], prepare: Callable[[Value], Value] = real) -> None:
    @mindir_op(*names.split())
    def unary(x: Value) -> Value:
        return function(prepare(x))


def register_binary(names: str, function: Callable[[Value, Value], Value]) -> None:
    @mindir_op(*names.split())
    def binary(a: Any, b: Any) -> Value:
        return function(*promote(a, b))


for _names, _real in _REAL.items():
    register_unary(_names, _real)
for _names, _unary in _UNARY.items():
    register_unary(_names, _unary, lambda x: x)
for _names, _binary in _BINARY.items():
    register_binary(_names, _binary)


def scaled(x: Value, factor: Any) -> Value:
    if factor == 1:
        return x
    wide, by = promote(x, factor)
    return ops.cast(wide * by, x.dtype)


@mindir_op("AddExt", "AddScalar")
def add(a: Any, b: Any, alpha: Any = 1) -> Value:
    a, b = promote(a, b)
    return _BINARY["Add AddV2"](a, scaled(b, alpha))


@mindir_op("SubExt", "SubScalar")
def subtract(a: Any, b: Any, alpha: Any = 1) -> Value:
    left, right = promote(a, b)
    return left - scaled(right, alpha)


@mindir_op("DivMod", "DivMods")
def divide(a: Any, b: Any, rounding: int | None = None) -> Value:
    name = decode({None: "Div Divs", 1: "TruncateDiv", 2: "FloorDiv FloorDivScalar"}, rounding, "rounding mode")
    return _BINARY[name](*promote(a, b))


@mindir_op("AddN")
def add_all(terms: Values) -> Value:
    return reduce(lambda a, b: a + b, terms)


@mindir_op("Addcmul", "AddcmulExt")
def add_product(x: Value, a: Value, b: Value, factor: Any) -> Value:
    x, a, b = promote(x, a, b)
    return x + scaled(a * b, factor)


@mindir_op("Addcdiv", "AddcdivExt")
def add_quotient(x: Value, a: Value, b: Value, factor: Any) -> Value:
    x, a, b = promote(x, a, b)
    return x + scaled(a / b, factor)


@mindir_op("Lerp", "LerpScalar")
def lerp(start: Value, end: Value, weight: Any) -> Value:
    return start + scaled(end - start, weight)


@mindir_op("Round")
def round_(x: Value, decimals: int = 0) -> Value:
    if not x.dtype.is_float:
        return x
    return ops.rint(x * 10.0**decimals) / 10.0**decimals if decimals else ops.rint(x)


@mindir_op("ClampScalar", "ClampTensor", "ClipByValue")
def clamp(x: Value, low: Any, high: Any) -> Value:
    x = x if low is None else ops.maximum(*promote(x, low))
    return x if high is None else ops.minimum(*promote(x, high))


@mindir_op("NanToNum")
def nan_to_num(x: Value, nan: float | None, above: float | None, below: float | None) -> Value:
    if not x.dtype.is_float:
        return x
    largest = x.dtype.largest if x.dtype.is_coded else float(np.finfo(x.dtype.numpy).max)
    high = ops.where(ops.equal(x, math.inf), largest if above is None else above, x)
    low = ops.where(ops.equal(x, -math.inf), -largest if below is None else below, high)
    return ops.where(ops.is_nan(x), nan or 0, low)


@mindir_op("IsClose")
def is_close(a: Value, b: Value, relative: float, absolute: float, equal_nan: bool) -> Value:
    a, b = map(real, promote(a, b))
    near = ops.equal(a, b) | ((abs(a - b) <= absolute + relative * abs(b)) & ~is_inf(b))
    return near | (ops.is_nan(a) & ops.is_nan(b)) if equal_nan else near


@mindir_op("Select", "SelectV2")
def select(condition: Value, a: Any, b: Any) -> Value:
    return ops.where(_truth(condition), *promote(a, b))


@mindir_op("MaskedFill", "MaskedFillScalar")
def masked_fill(x: Value, mask: Value, fill: Any) -> Value:
    return ops.where(_truth(mask), ops.cast(ops.lift(fill, F64 if isinstance(fill, float) else None), x.dtype), x)


@mindir_op("Cast", "ToDtype")
def cast(x: Any, dtype: TypeCode, *_: Any) -> Value:
    return ops.cast(ops.lift(x, F64 if isinstance(x, float) else None), dtype_or(dtype, F32))
