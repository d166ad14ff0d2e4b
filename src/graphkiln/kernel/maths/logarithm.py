"""Logarithms and powers. With x = 2**n * (1 + f) and s = f / (2 + f), log(x) = n*ln(2) + 2*atanh(s)."""

import math

from graphkiln.base.dtypes import F32, F64, I32
from graphkiln.kernel.builder import Reg, copysign, floor, fma, select
from graphkiln.kernel.maths.coefficients import ATANH, ATANH_TAIL
from graphkiln.kernel.maths.exponential import exp, exp_of_sum
from graphkiln.kernel.maths.floats import FORMATS, bits_of, exact_product, exact_sum, polynomial

# 2/3 less the float64 nearest to it.
_TWO_THIRDS_LOW = 2.0**-53 / 3


def log(x: Reg) -> Reg:
    """Within 1 ulp, subnormal arguments included."""
    return _log(x, None)


def log1p(x: Reg) -> Reg:
    """log(1 + x), within 1.5 ulp."""
    total = x + 1
    return select(x == 0, x, _log(total, (x - (total - 1)) / total))


def power(x: Reg, y: Reg) -> Reg:
    """C's pow, within 1 ulp. A result that the type can hold, such as 3**3, is exact."""
    x, y = x.k.unify(x, y)
    a = abs(x)
    if x.dtype is F32:
        magnitude = exp(y.to(F64) * log(a.to(F64))).to(F32)
    else:
        high, low = _extended_log(a)
        product, error = exact_product(y, _with_special_cases(a, high))
        magnitude = exp_of_sum(product, fma(y, low, error))
    magnitude = select((y == 0) | (a == 1), 1, magnitude)
    whole = floor(y) == y
    odd = whole & (floor(y * 0.5) != y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, copysign(magnitude, x), magnitude))


def _log(x: Reg, correction: Reg | None) -> Reg:
    n, f = _decompose(x)
    high, low = FORMATS[x.dtype].ln2
    s = f / (f + 2)
    small = n * low if correction is None else fma(n, low, correction)
    # 2s = f - s*f, so the rounding of s touches only a small term.
    small = fma(s, fma(s * s, polynomial(s * s, ATANH[x.dtype]), -f), small)
    return _with_special_cases(x, fma(n, high, f + small))


def _extended_log(x: Reg) -> tuple[Reg, Reg]:
    """log(x) as a sum of two float64s, good to 64 bits: a power multiplies its error by up to 745."""
    n, f = _decompose(x)
    divisor, divisor_low = exact_sum(2, f)
    s = f / divisor
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) / divisor
    z, z_low = exact_product(s, s)
    # 2*atanh(s) = 2s + s**3 * series, and s_low comes in through the derivative, 2 / (1 - z).
    series, series_low = exact_sum(2 / 3, z * polynomial(z, ATANH_TAIL[F64]))
    cube, cube_low = exact_product(z, s)
    term, low = exact_product(cube, series)
    low = fma(cube, series_low + _TWO_THIRDS_LOW, fma(fma(z_low, s, cube_low), series, low))
    low = low + (s_low + s_low) / (1 - z)
    ln2 = FORMATS[F64].ln2
    high, error = exact_product(n, ln2[0])
    low = low + fma(n, ln2[1], error)
    for part in (s + s, term):
        high, error = exact_sum(high, part)
        low = low + error
    return exact_sum(high, low)


def _decompose(x: Reg) -> tuple[Reg, Reg]:
    """(n, f) with x == 2**n * (1 + f) and 1 + f between sqrt(1/2) and sqrt(2), for a positive finite x."""
    format_ = FORMATS[x.dtype]
    width, subnormal = format_.fraction_bits, x < format_.smallest_normal
    lowest = bits_of(x.k.constant(math.sqrt(0.5), x.dtype))
    above = bits_of(select(subnormal, x * 2.0**width, x)) - lowest
    # AVX2 converts int32 to floats, but not int64.
    n = (above >> width).to(I32).to(x.dtype)
    return select(subnormal, n - width, n), ((above & format_.fraction_mask) + lowest).bitcast(x.dtype) - 1


def _with_special_cases(x: Reg, logarithm: Reg) -> Reg:
    return select(x > 0, select(x < math.inf, logarithm, x), select(x == 0, x - math.inf, math.nan))
