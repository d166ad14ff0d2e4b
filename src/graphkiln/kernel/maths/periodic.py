"""sin, cos, atan and fmod."""

import math

from graphkiln.base.dtypes import F64
from graphkiln.kernel.maths.coefficients import ATAN, COS, SIN
from graphkiln.kernel.maths.floats import FORMATS, bits_of, clamp, join_sign, polynomial, round_product, split_sign
from graphkiln.kernel.values import Reg, copysign, floor, fma, maximum, select

# pi/2 as a sum of float64s.
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)


def sin(x: Reg) -> Reg:
    """Within 2 ulp for |x| <= 1e12. Beyond that it loses accuracy, but stays in [-1, 1]."""
    return select(x == 0, x, _sine(x, 0))


def cos(x: Reg) -> Reg:
    """Within 2 ulp for |x| <= 1e12. Beyond that it loses accuracy, but stays in [-1, 1]."""
    return _sine(x, 1)


def _sine(x: Reg, quarter_turns: int) -> Reg:
    """sin(x + quarter_turns * pi/2)."""
    r = x.to(F64)
    n, quadrant = round_product(r, 2 / math.pi, quarter_turns)
    for part in _HALF_PI if x.dtype is F64 else _HALF_PI[:2]:
        r = fma(n, -part, r)
    # The clamp matters only where x is too large to reduce.
    r, quadrant = clamp(r, -0.79, 0.79).to(x.dtype), quadrant.to(FORMATS[x.dtype].integer)
    sine = fma(r * (r * r), polynomial(r * r, SIN[x.dtype]), r)
    cosine = polynomial(r * r, (1, *COS[x.dtype]))
    return join_sign(select((quadrant & 1) == 0, sine, cosine), (quadrant & 2) << x.dtype.bits - 2)


def atan(x: Reg) -> Reg:
    """Within 2 ulp."""
    a, sign = split_sign(x)
    # The angle is measured from 0, pi/4 or pi/2. Between 1/2 and 2, a - 1 is exact.
    middle, far = a > 0.5, a > 2
    r = select(far, -1, select(middle, a - 1, a)) / select(far, a, select(middle, a + 1, 1))
    quarters = select(far, 1, select(middle, x.k.value(0.5, x.dtype), 0))
    # What pi/2 loses in being rounded to the type.
    low = _HALF_PI[1] if x.dtype is F64 else -4.371139000186243e-08
    tail = fma(r * (r * r), polynomial(r * r, ATAN[x.dtype]), quarters * low)
    return join_sign(fma(quarters, _HALF_PI[0], r + tail), sign)


def fmod(x: Reg, y: Reg) -> Reg:
    """C's fmod: the exact remainder, with the sign of x. A long division, a significand's worth of bits a trip."""
    k = x.k
    x, y = k.unify(x, y)
    format_, divisor = FORMATS[x.dtype], abs(y)
    width, mask = format_.fraction_bits, format_.fraction_mask
    normal = select(divisor < format_.smallest_normal, divisor * 2.0**width, divisor)
    remainder = k.variable(select((abs(x) < math.inf) & (divisor > 0), abs(x), math.nan))
    with k.loop():
        r = remainder.value
        pending = r >= divisor
        # `fold` needs a power of two of lanes.
        padded = k.shuffle(pending, pending, [i % x.lanes for i in range(1 << (x.lanes - 1).bit_length())])
        k.break_if(~k.fold(Reg.__or__, padded))
        # The divisor times a power of two, large enough that the quotient's integer part fits a significand.
        scaled = (bits_of(r * 2.0 ** (2 - width)) & ~mask | bits_of(normal) & mask).bitcast(x.dtype)
        step = select(r >= normal, maximum(scaled, normal), divisor)
        # The quotient may have rounded up to the next integer. The fma is exact either way.
        left = fma(-floor(r / step), step, r)
        remainder.value = select(pending, select(left < 0, left + step, left), r)
    return copysign(remainder.value, x)
