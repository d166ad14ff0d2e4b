"""The block formats of GGUF. Each decoder takes bytes [blocks, size] and gives float32 [blocks, ...] in order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F4E2M1, F8E4M3FN, F16, F32, I8, I32, U4, U8, U16, U32, DType
from graphkiln.graph import Value
from graphkiln.ops.math.bit_packing import bit_fields
from graphkiln.ops.nn.block_formats import NON_LINEAR_LEVELS


def _bytes(block: Value, start: int, count: int) -> Value:
    return ops.narrow(block, 1, start, count)


def _number(block: Value, start: int, dtype: DType = F16) -> Value:
    """A little-endian float in each block, as float32 [blocks, 1]."""
    word = U16 if dtype is F16 else U32
    shifts = ops.constant(range(0, word.bits, 8), word)
    bits = ops.reduce("add", ops.shift_left(ops.cast(_bytes(block, start, word.itemsize), word), shifts), [1])
    return ops.cast(ops.bitcast(bits, dtype), F32)


def _rows(x: Value) -> Value:
    return ops.reshape(x, (x.shape[0], sym.product(x.shape[1:])))


def _split(x: Value, parts: int) -> Value:
    return ops.reshape(x, (x.shape[0], parts, x.shape[1] // parts))


def _codes(block: Value, start: int, count: int, width: int, run: int) -> Value:
    """Codes from `count` bytes. Each run of bytes gives all its lowest fields, then all the next, and so on."""
    fields = bit_fields(_split(_bytes(block, start, count), count // run), width)
    return ops.cast(_rows(ops.move_axis(fields, -1, -2)), I32)


def _signed(block: Value, start: int, count: int) -> Value:
    return ops.cast(_bytes(block, start, count), I8)


def _times(factor: Value, codes: Value) -> Value:
    return factor * ops.cast(codes, F32)


def _scaled(scales: Value, codes: Value, minima: Value | None = None) -> Value:
    """Each scale, and each minimum, serves an equal share of the codes."""
    values = _times(ops.unsqueeze(scales, [2]), _split(codes, sym.nominal(scales.shape[1])))
    return values if minima is None else values - ops.unsqueeze(minima, [2])


def _level(codes: Value) -> Value:
    return ops.take(ops.constant(NON_LINEAR_LEVELS, F32), codes, 0)


def _doubled_float4(codes: Value) -> Value:
    """Twice the E2M1 number, with no -0."""
    return ops.cast(ops.bitcast(ops.cast(codes, U4), F4E2M1), F32) * 2 + 0


def _q4_or_q5(block: Value, bits: int, offset: bool) -> Value:
    start = 4 if offset else 2
    codes = _codes(block, start + 4 * (bits == 5), 16, 4, 16)
    codes = codes + 16 * _codes(block, start, 4, 1, 1) if bits == 5 else codes
    if offset:
        return _times(_number(block, 0), codes) + _number(block, 2)
    return _times(_number(block, 0), codes - (1 << bits - 1))


def _q2_k(block: Value) -> Value:
    scales, minima = ops.split(_codes(block, 0, 16, 4, 16), 1, [16, 16])
    return _scaled(_times(_number(block, 80), scales), _codes(block, 16, 64, 2, 32), _times(_number(block, 82), minima))


def _q3_k(block: Value) -> Value:
    scales = _codes(block, 96, 8, 4, 8) + 16 * _codes(block, 104, 4, 2, 4) - 32
    codes = _codes(block, 32, 64, 2, 32) + 4 * _codes(block, 0, 32, 1, 32) - 4
    return _scaled(_times(_number(block, 108), scales), codes)


def _q4_or_q5_k(block: Value, bits: int) -> Value:
    def six_bits(start: int, nibble: int) -> Value:
        """Four numbers lie in the low bits of four bytes, whose top bits complete four more."""
        own, shared = _bytes(block, start, 4), ops.shift_right(_bytes(block, 12, 4), 4 * nibble) & 15
        return ops.concat([own & 63, shared + 16 * ops.shift_right(own, 6)], 1)

    codes = _codes(block, 16 if bits == 4 else 48, 128, 4, 32)
    codes = codes + 16 * _codes(block, 16, 32, 1, 32) if bits == 5 else codes
    return _scaled(_times(_number(block, 0), six_bits(4, 0)), codes, _times(_number(block, 2), six_bits(8, 1)))


def _q6_k(block: Value) -> Value:
    codes = _codes(block, 0, 128, 4, 64) + 16 * _codes(block, 128, 64, 2, 32) - 32
    return _scaled(_times(_number(block, 208), _signed(block, 192, 16)), codes)


def _iq4_xs(block: Value) -> Value:
    scales = _codes(block, 4, 4, 4, 1) + 16 * _codes(block, 2, 2, 2, 1) - 32
    return _scaled(_times(_number(block, 0), scales), _level(_codes(block, 8, 128, 4, 16)))


def _tq1_0(block: Value) -> Value:
    def digits(start: int, count: int, places: int) -> Value:
        """A byte is a fraction in base 3. A wrapping multiply brings each digit to the top."""
        powers = ops.constant([[3**place] for place in range(places)], U8)
        return _rows(ops.shift_right(ops.cast(_split(_bytes(block, start, count), 1) * powers, I32) * 3, 8))

    return _times(_number(block, 52), ops.concat([digits(0, 32, 5), digits(32, 16, 5), digits(48, 4, 4)], 1) - 1)


def _mxfp4(block: Value) -> Value:
    # Half of 2 ** (exponent - 127). Unlike E8M0 there is no NaN.
    exponent = ops.cast(_bytes(block, 0, 1), I32)
    bits = ops.where(exponent < 2, ops.shift_left(1 << 21, exponent), ops.shift_left(exponent - 1, 23))
    return ops.bitcast(bits, F32) * _doubled_float4(_codes(block, 1, 16, 4, 16))


def _nvfp4(block: Value) -> Value:
    # An E4M3 scale whose sign is ignored. Its code for NaN means 0, and with the sign bit set is an ordinary number.
    code = _bytes(block, 0, 4)
    scales = ops.cast(ops.bitcast(code & 127, F8E4M3FN), F32)
    scales = ops.where(ops.equal(code, 127), 0, ops.where(ops.equal(code, 255), 480, scales))
    return _scaled(scales * 0.5, _doubled_float4(_codes(block, 4, 32, 4, 8)))


@dataclass(frozen=True)
class Format:
    elements: int
    size: int
    decode: Callable[[Value], Value]


FORMATS = {
    "q1_0": Format(128, 18, lambda b: _times(_number(b, 0), 2 * _codes(b, 2, 16, 1, 1) - 1)),
    "q2_0": Format(64, 18, lambda b: _times(_number(b, 0), _codes(b, 2, 16, 2, 1) - 1)),
    "q4_0": Format(32, 18, partial(_q4_or_q5, bits=4, offset=False)),
    "q4_1": Format(32, 20, partial(_q4_or_q5, bits=4, offset=True)),
    "q5_0": Format(32, 22, partial(_q4_or_q5, bits=5, offset=False)),
    "q5_1": Format(32, 24, partial(_q4_or_q5, bits=5, offset=True)),
    "q8_0": Format(32, 34, lambda b: _times(_number(b, 0), _signed(b, 2, 32))),
    "q8_1": Format(32, 36, lambda b: _times(_number(b, 0), _signed(b, 4, 32))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, partial(_q4_or_q5_k, bits=4)),
    "q5_k": Format(256, 176, partial(_q4_or_q5_k, bits=5)),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda b: _times(_number(b, 0, F32), _signed(b, 4, 256))),
    "iq4_nl": Format(32, 18, lambda b: _number(b, 0) * _level(_codes(b, 2, 16, 4, 16))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda b: _times(_number(b, 64), _codes(b, 0, 64, 2, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}
