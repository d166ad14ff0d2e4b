"""exp and the functions made from it. Each writes its argument as n*ln(2) + r with |r| <= ln(2)/2.

Those that divide anyway use exp(r) = (c + r) / (c - r) for c = r*coth(r/2). That is even and nearly flat, so a
quadratic in r*r does the work of a polynomial of degree six.
"""

import math

from graphkiln.base.dtypes import F32, F64
from graphkiln.kernel.builder import Reg, copysign, fma, maximum, minimum, select
from graphkiln.kernel.maths.coefficients import COTH, EXP, EXP_TAIL
from graphkiln.kernel.maths.floats import (
    FORMATS,
    clamp,
    exact_sum,
    from_exponent,
    join_sign,
    polynomial,
    round_product,
    split_sign,
)

_LOG2_E = 1 / math.log(2)
# From here on, exp(-x) is lost beside 1 in either type.
_SATURATED = 40.0


def exp(x: Reg) -> Reg:
    """Within 2.5 ulp in float32 and 1 ulp in float64, subnormal results and overflow included."""
    if x.dtype is F64:
        return exp_of_sum(x, x.k.constant(0, F64))
    r, exponent = _reduce(clamp(x, -104, 89), 2 * FORMATS[F32].bias)
    return _scale(polynomial(r, (1, *EXP[F32])), exponent)


def exp_of_sum(high: Reg, low: Reg) -> Reg:
    """exp(high + low) in float64, for a `low` of a few ulp of `high`. Little but the last addition rounds."""
    ln2, x = FORMATS[F64].ln2, clamp(high, -746, 710)
    n, exponent = round_product(x, _LOG2_E, 2 * FORMATS[F64].bias)
    r, r_low = fma(n, -ln2[0], x), fma(n, -ln2[1], select(x == high, low, 0))
    head, tail = exact_sum(1, r)
    tail = fma(r * r, polynomial(r, EXP_TAIL[F64]), tail)
    return _scale(head + fma(r_low, head + tail, tail), exponent)


def exp_nonpositive(x: Reg) -> Reg:
    """exp of a float32 that is at most zero, in 11 instructions. Exactly 1 at 0, and exactly 0 below -87.7.

    Within 3 ulp down to -16, below which a term of a softmax is lost beside the largest, and 5 ulp from there on.
    """
    assert x.dtype is F32
    # At -88 the exponent field comes out as zero, and so does the result.
    x = maximum(x, -88)
    n, exponent = round_product(x, _LOG2_E, FORMATS[F32].bias)
    return polynomial(fma(n, -math.log(2), x), (1, *EXP[F32])) * from_exponent(exponent, F32)


def expm1(x: Reg) -> Reg:
    """exp(x) - 1, within 2.5 ulp."""
    r, exponent = _reduce(clamp(x, -_SATURATED, _SATURATED), FORMATS[x.dtype].bias)
    # exp(r) - 1 = 2r / (c - r), arranged as r and a small correction.
    excess = fma(-(r * r), polynomial(r * r, COTH[x.dtype]), r)
    scale = from_exponent(exponent, x.dtype)
    result = fma(scale, fma(r, excess / (2 - excess), r), scale - 1)
    return select(x > _SATURATED, exp(x), copysign(result, x))


def tanh(x: Reg) -> Reg:
    """Within 3 ulp. Never beyond 1 in magnitude, and exactly that for large arguments."""
    magnitude, sign = split_sign(x)
    a = minimum(magnitude, _SATURATED / 2)
    # Everything is halved, to reach exp(2a) without doubling a. One part of ln(2) is enough, because tanh
    # flattens faster than n grows.
    n, exponent = round_product(a, 2 * _LOG2_E, FORMATS[x.dtype].bias - 1)
    r = fma(n, -math.log(2) / 2, a)
    c = polynomial(r * r, (1, *(2 * 4**i * term for i, term in enumerate(COTH[x.dtype]))))
    # With h = (2**n - 1) / 2, tanh(a) = (h*(c + r) + r) / (h*(c + r) + c), in which nothing cancels near zero.
    h = from_exponent(exponent, x.dtype) - 0.5
    return join_sign(fma(h, c + r, r) / fma(h, c + r, c), sign)


def sigmoid(x: Reg) -> Reg:
    """1 / (1 + exp(-x)), within 3 ulp. A subnormal result may be 0 instead."""
    return _sigmoid(maximum(x, -(FORMATS[x.dtype].bias + 1) * math.log(2)))


def gelu_tanh(x: Reg) -> Reg:
    """x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3))), within 2 ulp of x."""
    # The cubic is about -(bias + 1) * ln(2) at these limits. The sigmoid is then exactly zero.
    near = maximum(x, -10.06 if x.dtype is F32 else -21.16)
    slope = 2 * math.sqrt(2 / math.pi)
    return x * _sigmoid(near * fma(near * near, slope * 0.044715, slope))


def _sigmoid(x: Reg) -> Reg:
    """For x >= -(bias + 1.4) * ln(2). Near that limit the scale is infinite, and the result exactly zero."""
    x, format_ = minimum(x, _SATURATED), FORMATS[x.dtype]
    n, exponent = round_product(x, -_LOG2_E, format_.bias)
    r = fma(n, format_.ln2[1], fma(n, format_.ln2[0], x))
    c = polynomial(r * r, (2, *COTH[x.dtype]))
    return (c + r) / fma(from_exponent(exponent, x.dtype), c - r, c + r)


def _reduce(x: Reg, offset: int) -> tuple[Reg, Reg]:
    """r, and an integer whose low bits are n + offset."""
    high, low = FORMATS[x.dtype].ln2
    n, exponent = round_product(x, _LOG2_E, offset)
    return fma(n, -low, fma(n, -high, x)), exponent


def _scale(x: Reg, exponent: Reg) -> Reg:
    """x * 2**n, given n + 2*bias. It takes two factors to reach both the subnormals and infinity."""
    half = exponent >> 1
    return x * from_exponent(half, x.dtype) * from_exponent(exponent - half, x.dtype)
