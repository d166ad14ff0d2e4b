"""Conversions to and from the types that no instruction knows. A register holds such a value as its raw bits."""

import math
from dataclasses import dataclass

from graphkiln.base import dtypes
from graphkiln.base.dtypes import F32, F64, I32, DType
from graphkiln.kernel.builder import Reg, minimum, round_to_odd, select

_FRACTION_BITS, _BIAS = 23, 127


@dataclass(frozen=True)
class _Float:
    """A sign bit, an exponent and a fraction. The codes here are without the sign."""

    fraction_bits: int
    bias: int
    largest: int
    # What too large a number becomes, and what NaN does. Where these are the sign bit alone, there is no -0.
    overflow: int
    nan: int


_FLOATS = {
    dtypes.BF16: _Float(7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    dtypes.F8E4M3FN: _Float(3, 7, 0x7E, 0x7F, 0x7F),
    dtypes.F8E4M3FNUZ: _Float(3, 8, 0x7F, 0x80, 0x80),
    dtypes.F8E5M2: _Float(2, 15, 0x7B, 0x7C, 0x7E),
    dtypes.F8E5M2FNUZ: _Float(2, 16, 0x7F, 0x80, 0x80),
    dtypes.F4E2M1: _Float(1, 1, 7, 7, 7),
}


def convert(x: Reg, source: DType, to: DType) -> Reg:
    """What `ops.Cast` means, between any two types."""
    if source.is_coded:
        x = _decode(x, source)
    if not to.is_coded:
        return x.to(to)
    if to.is_integer:
        if x.dtype.is_float:
            x = select((x > to.lowest - 1) & (x < to.highest + 1), x, 0).to(I32)
        return x.to(to.storage) & (1 << to.bits) - 1
    x = x.to(F32) if x.dtype is F32 or x.dtype.bits <= 16 else round_to_odd(x.to(F64))
    return (_encode_exponent(x) if to is dtypes.F8E8M0 else _encode_float(x, to)).to(to.storage)


def _decode(code: Reg, dtype: DType) -> Reg:
    if dtype.is_integer:
        spare = dtype.storage.bits - dtype.bits
        return code.bitcast(dtype.wide) << spare >> spare
    return _decode_exponent(code.to(I32)) if dtype is dtypes.F8E8M0 else _decode_float(code.to(I32), dtype)


def _decode_float(code: Reg, dtype: DType) -> Reg:
    format_, sign_bit = _FLOATS[dtype], 1 << dtype.bits - 1
    dropped = _FRACTION_BITS - format_.fraction_bits
    if format_.bias == _BIAS:
        return (code << dropped).bitcast(F32)
    magnitude = code & sign_bit - 1
    normal = ((magnitude << dropped) + (_BIAS - format_.bias << _FRACTION_BITS)).bitcast(F32)
    subnormal = magnitude.to(F32) * 2.0 ** (1 - format_.bias - format_.fraction_bits)
    x = select(magnitude < 1 << format_.fraction_bits, subnormal, normal)
    x = select(code == sign_bit if format_.nan == sign_bit else magnitude > format_.largest, math.nan, x)
    if format_.overflow != format_.nan:
        x = select(magnitude == format_.overflow, math.inf, x)
    return (x.bitcast(I32) | (code & sign_bit) << 32 - dtype.bits).bitcast(F32)


def _encode_float(x: Reg, dtype: DType) -> Reg:
    format_, sign_bit = _FLOATS[dtype], 1 << dtype.bits - 1
    dropped, bits = _FRACTION_BITS - format_.fraction_bits, abs(x).bitcast(I32)
    # To nearest, ties to even. A carry out of the fraction steps the exponent, as it should.
    code = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    if format_.bias != _BIAS:
        # The last place of this sum is the spacing of the subnormal numbers, so the addition does the rounding.
        magic = x.k.constant(2.0 ** (1 - format_.bias + dropped), F32)
        subnormal = (abs(x) + magic).bitcast(I32) - magic.bitcast(I32)
        normal = minimum(code - (_BIAS - format_.bias << format_.fraction_bits), format_.overflow)
        code = select(abs(x) < 2.0 ** (1 - format_.bias), subnormal, normal)
    code, sign = select(x != x, format_.nan, code), x.bitcast(I32) >> 32 - dtype.bits & sign_bit
    if format_.nan == sign_bit:
        return select(code == 0, code, code | sign)
    return code | (select(x != x, 0, sign) if format_.nan == format_.largest else sign)


# E8M0 is float32's exponent field alone, except that 0 stands for 2**-127, which is subnormal in float32.


def _decode_exponent(code: Reg) -> Reg:
    return select(code == 0xFF, math.nan, select(code == 0, 2.0**-_BIAS, (code << _FRACTION_BITS).bitcast(F32)))


def _encode_exponent(x: Reg) -> Reg:
    nearest = x.bitcast(I32) + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS
    return select(x > 0, select(x < 1.5 * 2.0**-_BIAS, 0, nearest), 0xFF)
