"""Elementwise arithmetic, comparisons and logic."""

import math
import operator
from collections.abc import Callable

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, F64, I32, I64, DType
from graphkiln.frontends.torch.operators.operands import aten, common_type, pointwise, scaled, typed, working_type
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math import arithmetic, special
from graphkiln.ops.math.functions import named

# These mean the same in ATen and, where it has them, in prims.
_POINTWISE: dict[str, Callable[..., Value]] = {
    **named("abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh digamma erf erfc exp exp2 expm1 floor"),
    **named("fmax fmin hypot lgamma log log10 log1p log2 logaddexp maximum minimum mul neg reciprocal rsqrt sin sinh"),
    **named("sqrt tan tanh trunc"),
    "angle": lambda x: ops.where(ops.is_nan(x), x, ops.cast(x < 0, x.dtype) * math.pi),
    "fmod": ops.remainder,
}
_BITWISE: dict[str, Callable[..., Value]] = {
    "bitwise_and __and__ prims.bitwise_and": operator.and_,
    "bitwise_or __or__ prims.bitwise_or": operator.or_,
    "bitwise_xor __xor__ prims.bitwise_xor": operator.xor,
    "bitwise_not prims.bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__ prims.shift_left": ops.shift_left,
    "bitwise_right_shift __rshift__ prims.shift_right_arithmetic": ops.shift_right,
    # Their result is bool, and so their operands become that.
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
_TESTS: dict[str, Callable[..., Value]] = {
    **named("isnan isinf isfinite"),
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "signbit": arithmetic.signbit,
}


def _bitwise(rule: Callable[..., Value]) -> Callable[..., Value]:
    def adapter(*operands: Operand, result: DType) -> Value:
        return rule(*(typed(x, result) for x in operands))

    return adapter


def _test(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: rule(*(typed(x, common_type(*operands)) for x in operands))


pointwise("erfinv prims.erf_inv")(special.erf_inverse)
pointwise("_neg_view")(operator.neg)
for _name, _rule in _POINTWISE.items():
    pointwise(f"{_name} prims.{_name}")(_rule)
for _name, _rule in _BITWISE.items():
    aten(_name)(_bitwise(_rule))
for _name, _rule in _TESTS.items():
    aten(f"{_name} prims.{_name}")(_test(_rule))


@pointwise("add prims.add")
def add(a: Value, b: Value, alpha: Operand = 1) -> Value:
    return a + scaled(b, alpha)


@pointwise("sub prims.sub")
def sub(a: Value, b: Value, alpha: Operand = 1) -> Value:
    return a - scaled(b, alpha)


@pointwise("prims.fma")
def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


@pointwise("rsub")
def rsub(a: Value, b: Value, alpha: Operand = 1) -> Value:
    return b - scaled(a, alpha)


@pointwise("div prims.div")
def div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return arithmetic.trunc(a / b) if rounding_mode == "trunc" else a / b


@pointwise("floor_divide")
def floor_divide(a: Value, b: Value) -> Value:
    # Unlike NumPy's, an integer division by zero is an error.
    return arithmetic.floor_divmod(a, b)[0] if a.dtype.is_float else a / b - ops.cast(_wraps(a, b), a.dtype)


@pointwise("remainder prims.remainder")
def remainder(a: Value, b: Value) -> Value:
    return ops.where(_wraps(a, b), ops.remainder(a, b) + b, ops.remainder(a, b))


def _wraps(a: Value, b: Value) -> Value:
    """Whether the quotient that rounds down is below the one that rounds toward zero."""
    rest = ops.remainder(a, b)
    return ops.not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


@pointwise("pow prims.pow")
def power(x: Value, exponent: Value) -> Value:
    n = ops.scalar_of(exponent) if exponent.rank == 0 and x.dtype.is_float else None
    if n in (-0.5, -1, -2):
        return 1 / power(x, -exponent)
    return ops.sqrt(x) if n == 0.5 else x**exponent


@aten("pow.Tensor_Scalar")
def power_of_number(x: Value, exponent: Operand, *, result: DType) -> Value:
    """An odd integer stays odd, however large it is."""
    x = typed(x, working_type(result))
    if result.is_float and isinstance(exponent, int) and abs(exponent) > 1 << 24:
        return ops.cast(arithmetic.whole_power(x, ops.lift(exponent)), result)
    return ops.cast(power(x, typed(exponent, x.dtype)), result)


@aten("ldexp")
def ldexp(x: Value, exponent: Value, *, result: DType) -> Value:
    """The power of two alone may be out of range, so an integer exponent is applied in parts."""
    dtype, by_parts = working_type(result), x.dtype.is_float and not exponent.dtype.is_float
    x = typed(x, dtype)
    if not by_parts:
        return ops.cast(x * 2 ** typed(exponent, dtype), result)
    bias, fraction, bits = (1023, 52, I64) if dtype is F64 else (127, 23, I32)
    rest, parts = ops.cast(ops.cast(exponent, I32), bits), []
    for _ in range(3):
        parts.append(ops.clip(rest, 1 - bias, bias))
        rest -= parts[-1]
    for part in reversed(parts):  # The largest comes last, so that a subnormal result is rounded once.
        x *= ops.bitcast(ops.shift_left(part + bias, fraction), dtype)
    return ops.cast(x, result)


@pointwise("sign sgn prims.sign")
def sign(x: Value) -> Value:
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@pointwise("round prims.round")
def round_(x: Value, *, decimals: int = 0) -> Value:
    return arithmetic.round_to(x, decimals) if x.dtype.is_float else x


@pointwise("clamp clamp_min")
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return ops.clip(x, low, high)


@pointwise("clamp_max")
def clamp_max(x: Value, high: Value) -> Value:
    return ops.minimum(x, high)


@aten("where.self prims.where")
def where(condition: Value, a: Operand, b: Operand, *, result: DType) -> Value:
    return ops.where(ops.cast(condition, BOOL), typed(a, result), typed(b, result))


@aten("masked_fill")
def masked_fill(x: Value, mask: Value, fill: Operand) -> Value:
    return where(mask, fill, x, result=x.dtype)
