"""Elementwise functions that are spelt with the primitive ones, as NumPy defines them."""

import math
import sys
from collections.abc import Callable

import numpy as np

from graphkiln.base.dtypes import BOOL, F32, F64, I32, I64
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.primitives.core import scalar_of
from graphkiln.ops.primitives.elementwise import (
    atan,
    bitcast,
    cast,
    ceil,
    equal,
    exp,
    floor,
    is_nan,
    lift,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    remainder,
    rint,
    sqrt,
    where,
)
from graphkiln.ops.primitives.views import full


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient rounds down, and the remainder has the sign of the divisor. Integers divided by zero give zero."""
    rest = fmod(a, b)
    wraps = not_equal(rest, 0) & ((rest < 0) ^ (b < 0))
    if a.dtype.is_float:
        quotient, exact = rint((a - rest) / b), where(b < 0, lift(-0.0, a.dtype), 0)
        by_zero, rest = a / b, where(equal(rest, 0), exact, rest)
    else:
        quotient, by_zero = a / _nonzero(b), lift(0, a.dtype)
    quotient = where(equal(b, 0), by_zero, quotient - cast(wraps, a.dtype))
    return quotient, where(wraps, rest + b, rest)


def _nonzero(b: Value) -> Value:
    return where(equal(b, 0), 1, b)


def fmod(a: Value, b: Value) -> Value:
    return remainder(a, b if a.dtype.is_float else _nonzero(b))


def sign(x: Value) -> Value:
    return where(x > 0, 1, x if x.dtype.kind == "uint" else where(x < 0, -1, abs(x)))


def signbit(x: Value) -> Value:
    """A zero has a sign, and so has a NaN."""
    if not x.dtype.is_float:
        return x < 0
    return (bitcast(x, I64) if x.dtype is F64 else bitcast(cast(x, F32), I32)) < 0


def copysign(size: Value, signed: Value) -> Value:
    return where(signbit(signed), -abs(size), abs(size))


def whole_power(x: Value, exponent: Value) -> Value:
    """A float to an integer power. The sign follows the integer, since a large one turns even as it becomes a float."""
    real = cast(exponent, x.dtype)
    if (known := scalar_of(exponent)) is not None and abs(known) <= 1 << 24:
        return x**real
    size = abs(x) ** real
    return where(signbit(x) & equal(exponent & 1, 1), -size, size)


def atan2(y: Value, x: Value) -> Value:
    # Equal sizes have a ratio even when both are infinite.
    angle = atan(where(equal(abs(y), abs(x)), cast(abs(y) > 0, y.dtype), abs(y / x)))
    angle = where(signbit(x), math.pi - angle, angle)
    return where(signbit(y), -angle, angle)


def fmax(a: Value, b: Value) -> Value:
    return where(is_nan(a) | (a < b), b, a)


def fmin(a: Value, b: Value) -> Value:
    return where(is_nan(a) | (a > b), b, a)


def round_down(x: Value) -> Value:
    """Unlike `floor`, it takes integers too."""
    return floor(x) if x.dtype.is_float else x


def round_up(x: Value) -> Value:
    return ceil(x) if x.dtype.is_float else x


def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x)) if x.dtype.is_float else x


def round_to(x: Value, decimals: int) -> Value:
    """Ties go to even. The scale is never a fraction, which would not be exact."""
    if abs(decimals) > sys.float_info.max_10_exp:
        raise ModelError(f"cannot round to {decimals} decimals")
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return cast(rint((x if x.dtype.is_float else cast(x, F64)) / scale) * scale, x.dtype)
    if not x.dtype.is_float:
        return x
    return rint(x * scale) / scale if decimals else rint(x)


def nan_to_num(x: Value, nan: float, above: float | None, below: float | None) -> Value:
    """An infinity with no replacement becomes the finite number nearest to it."""
    if not x.dtype.is_float:
        return x
    largest = x.dtype.largest if x.dtype.is_coded else float(np.finfo(x.dtype.numpy).max)
    result = where(equal(x, math.inf), largest if above is None else above, x)
    result = where(equal(x, -math.inf), -largest if below is None else below, result)
    return where(is_nan(x), nan, result)


def is_finite(x: Value) -> Value:
    return ~(is_inf(x) | is_nan(x))


def logarithm(base: int) -> Callable[[Value], Value]:
    """Exact at the powers of the base, since a floor or a ceiling often follows."""

    def rule(x: Value) -> Value:
        near = log(cast(x, F64)) / math.log(base)
        return where(equal(base ** rint(near), x), rint(near), near) if x.dtype is F64 else near

    return rule


def hypot(a: Value, b: Value) -> Value:
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    length = large * sqrt(1 + (small / _nonzero(large)) ** 2)
    return where(is_inf(a) | is_inf(b), math.inf, length)


def logaddexp(a: Value, b: Value) -> Value:
    # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp(where(equal(a, b), 0, -abs(a - b))))


def is_inf(x: Value) -> Value:
    return equal(abs(x), math.inf) if x.dtype.is_float else full(x.shape, False, BOOL)
