"""erf and gelu.

The tail of the normal distribution falls too steeply for a short polynomial, but its eighth root does not. So the
float32 functions square a polynomial three times, and need neither an exponential nor a division.
"""

import math

from graphkiln.base.dtypes import F32, F64
from graphkiln.kernel.builder import Reg, fma, maximum, minimum, select
from graphkiln.kernel.maths.coefficients import ERF_NEAR_ZERO, ERFC_ROOT, NORMAL_TAIL_ROOT, SCALED_ERFC
from graphkiln.kernel.maths.exponential import exp_of_sum
from graphkiln.kernel.maths.floats import bits_of, exact_product, join_sign, polynomial, split_sign

# Here the computed tail is at its lowest so far, and its last square is exact. Less that value, it ends at exactly 0.
_TAIL_END, _LAST_TAIL = 5.978643, float.fromhex("0x1.efcp-14") ** 2


def erf(x: Reg) -> Reg:
    """Within both 5 ulp and 1.5e-7 in float32, and 2 ulp in float64. Saturates at exactly 1 and -1."""
    magnitude, sign = split_sign(x)
    if x.dtype is F64:
        a = minimum(magnitude, 6)
        near_zero = fma(a, polynomial(a * a, ERF_NEAR_ZERO[F64]), a)
        far = fma(-_scaled_erfc(a), exp_of_sum(*exact_product(a, -a)), 1)
        return join_sign(select(a < 1, near_zero, far), sign)
    a = minimum(magnitude, 4)
    # Carry one minus the root, which stays accurate near zero: 1 - (1 - v)**2 = 2v - v*v.
    v = a * polynomial(a, ERFC_ROOT[F32])
    for _ in range(3):
        v = fma(-v, v, v + v)
    return join_sign(v, sign)


def gelu(x: Reg) -> Reg:
    """x * Phi(x), which like the formula is -0 far below zero, and NaN at -inf.

    float32 takes 15 instructions and is within 2e-7 * max(1, |x|). float64 is within 6 ulp.
    """
    if x.dtype is F64:
        a = minimum(abs(x), 40)
        factor = a * _scaled_erfc(a * math.sqrt(0.5)) * 0.5
        near = fma(-factor, exp_of_sum(*exact_product(a, a * -0.5)), maximum(x, 0))
        return select(near == 0, x * 0, near)
    root = polynomial(minimum(abs(x), _TAIL_END), NORMAL_TAIL_ROOT[F32])
    for _ in range(2):
        root = root * root
    return x * select(bits_of(x) < 0, fma(root, root, -_LAST_TAIL), fma(-root, root, 1))


def _scaled_erfc(a: Reg) -> Reg:
    """exp(a*a) * erfc(a) in float64, for 0 <= a <= 28.3."""
    return polynomial((a - 4) / (a + 4), SCALED_ERFC[F64]) / fma(a, 2, 1)
