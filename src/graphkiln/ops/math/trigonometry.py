"""Circular and hyperbolic functions, composed so that nothing cancels near zero or overflows before the result does."""

import math
from collections.abc import Callable
from functools import wraps

from graphkiln.base.dtypes import F32
from graphkiln.graph import Value
from graphkiln.ops.primitives.elementwise import atan, cast, cos, expm1, log1p, sin, sqrt, where
from graphkiln.ops.primitives.reductions import widen

# Beyond this, 1 is lost beside x even in float64, and below it x * x is finite even in float32.
_HUGE = 2.0**60


def _rounded_once(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    @wraps(function)
    def narrow(x: Value) -> Value:
        return cast(function(widen(x)), x.dtype)

    return narrow


def _odd(x: Value, of_size: Value) -> Value:
    """An odd function from its value at |x|. Zeros and NaN pass through."""
    return where(x > 0, of_size, where(x < 0, -of_size, x))


def _from_expm1(size: Value, formula: Callable[[Value], Value]) -> Value:
    """formula(expm1(size)), where that tends to exp(size) / 2, which stays finite a little further than exp does."""
    large = size > (88 if size.dtype is F32 else 709)
    excess = expm1(where(large, size * 0.5, size))
    return where(large, excess * 0.5 * excess, formula(excess))


def _log_of_sum(size: Value, excess: Value) -> Value:
    """log(1 + excess), where that tends to log(2 * size)."""
    huge = size > _HUGE
    logarithm = log1p(where(huge, size, excess))
    return where(huge, logarithm + math.log(2), logarithm)


@_rounded_once
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@_rounded_once
def asin(x: Value) -> Value:
    return atan(x / sqrt((1 - x) * (1 + x)))


@_rounded_once
def acos(x: Value) -> Value:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


@_rounded_once
def sinh(x: Value) -> Value:
    return _odd(x, _from_expm1(abs(x), lambda e: (e + e / (e + 1)) * 0.5))


@_rounded_once
def cosh(x: Value) -> Value:
    return _from_expm1(abs(x), lambda e: 1 + e * (e / (e + 1)) * 0.5)


@_rounded_once
def asinh(x: Value) -> Value:
    return _odd(x, _log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))))


@_rounded_once
def acosh(x: Value) -> Value:
    over = x - 1
    return where(x < 1, math.nan, _log_of_sum(x, over + sqrt(over * (x + 1))))


@_rounded_once
def atanh(x: Value) -> Value:
    return _odd(x, log1p(2 * abs(x) / (1 - abs(x))) * 0.5)
