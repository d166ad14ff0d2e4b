"""The layout of floating-point numbers, and the steps that every function here is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.base.dtypes import F32, F64, I32, I64, DType
from graphkiln.kernel.builder import Operand, Reg, fma, maximum, minimum


@dataclass(frozen=True)
class Format:
    integer: DType
    fraction_bits: int
    bias: int
    # ln(2) rounded to the type, and what that leaves out.
    ln2: tuple[float, float]

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def fraction_mask(self) -> int:
        return (1 << self.fraction_bits) - 1


FORMATS = {
    F32: Format(I32, 23, 127, (0.6931471824645996, -1.904654299957768e-09)),
    F64: Format(I64, 52, 1023, (0.6931471805599453, 2.3190468138462996e-17)),
}


def bits_of(x: Reg) -> Reg:
    return x.bitcast(FORMATS[x.dtype].integer)


def clamp(x: Reg, low: float, high: float) -> Reg:
    return minimum(maximum(x, low), high)


def split_sign(x: Reg) -> tuple[Reg, Reg]:
    """|x| and the sign bit. With `join_sign` this is an instruction shorter than `abs` and `copysign`."""
    sign = bits_of(x) & -(1 << x.dtype.bits - 1)
    return (bits_of(x) ^ sign).bitcast(x.dtype), sign


def join_sign(x: Reg, sign: Reg) -> Reg:
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Horner's rule, given the lowest power first."""
    total = x.k.value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def round_product(x: Reg, factor: float, offset: int = 0) -> tuple[Reg, Reg]:
    """The integer n nearest to x * factor: as a float, and as an integer whose low bits are those of n + offset.

    The sum below is so large that its last place is the units, so the addition does the rounding.
    """
    magic = 1.5 * 2.0 ** FORMATS[x.dtype].fraction_bits + offset
    shifted = fma(x, factor, magic)
    return shifted - magic, bits_of(shifted)


def from_exponent(biased: Reg, dtype: DType) -> Reg:
    """The power of two whose exponent field is the low bits of `biased`: 0 for none set, and infinity for all."""
    return (biased << FORMATS[dtype].fraction_bits).bitcast(dtype)


def exact_sum(large: Operand, small: Reg) -> tuple[Reg, Reg]:
    """A rounded sum and its error. `large` must be zero or have the larger exponent."""
    total = small + large
    return total, (large - total) + small


def exact_product(a: Reg, b: Operand) -> tuple[Reg, Reg]:
    """A rounded product and its error."""
    product = a * b
    return product, fma(a, b, -product)
