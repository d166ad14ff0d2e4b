"""Repacking GGUF's quantised tensors into `BlockMatrix`, with every code and scale as it was.

Each kind's function takes bytes [blocks, size], and gives the fields of its `BlockFormat` as [blocks, entries].
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from graphkiln.base.dtypes import I8, Array
from graphkiln.ops.nn.block_formats import NON_LINEAR_LEVELS, BlockFormat, BlockMatrix
from graphkiln.runtime.platform.memory import drop_pages


def repack(kind: str, data: Array, depth: int) -> BlockMatrix:
    """`data` has a row of bytes for each row of the matrix."""
    format_, unpack = KINDS[kind]
    matrix = BlockMatrix.empty(format_, len(data), depth)
    for rows in matrix.slabs():
        count = rows.stop - rows.start
        fields = unpack(data[rows].reshape(count * depth // format_.stretch, -1))
        matrix.fill(rows, **{name: field.reshape(count, -1) for name, field in fields.items()})
        drop_pages(data[rows])
    return matrix


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view("<f2")


def _bits(blocks: Array, start: int, count: int, width: int, run: int) -> Array:
    """Fields from `count` bytes. Each run of bytes gives all its lowest fields, then all the next, and so on."""
    own = np.ascontiguousarray(blocks[:, start : start + count])
    if (run, width) == (1, 1):
        return np.unpackbits(own, 1, bitorder="little")
    # Shifting many bytes at once is several times as fast, and the mask removes what comes in from the next byte.
    words = own.view(f"<u{min(run, 8)}")
    mask = int.from_bytes(bytes([(1 << width) - 1] * words.itemsize))
    fields = [(words >> shift & mask).view(f"V{run}") for shift in range(0, 8, width)]
    return np.stack(fields, -1).view(np.uint8).reshape(len(blocks), -1)


def _q4_or_q5(blocks: Array, bits: int, offset: bool) -> dict[str, Array]:
    start = 4 if offset else 2
    codes = _bits(blocks, start + 4 * (bits == 5), 16, 4, 16)
    if bits == 5:
        codes |= _bits(blocks, start, 4, 1, 1) * 16
    return {"scales": _half(blocks, 0), "codes": codes} | ({"offsets": _half(blocks, 2)} if offset else {})


def _q8_0(blocks: Array) -> dict[str, Array]:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:] ^ 128}


def _q2_k(blocks: Array) -> dict[str, Array]:
    factors = {"factors": _half(blocks, 80), "offset_factors": -_half(blocks, 82)}
    return factors | {
        "scales": blocks[:, :16] & 15,
        "offsets": blocks[:, :16] >> 4,
        "codes": _bits(blocks, 16, 64, 2, 32),
    }


def _q3_k(blocks: Array) -> dict[str, Array]:
    scales = (_bits(blocks, 96, 8, 4, 8) + _bits(blocks, 104, 4, 2, 4) * 16).view(np.int8) - 32
    codes = _bits(blocks, 32, 64, 2, 32) + _bits(blocks, 0, 32, 1, 32) * 4
    return {"factors": _half(blocks, 108), "scales": scales, "codes": codes}


def _q4_or_q5_k(blocks: Array, bits: int) -> dict[str, Array]:
    def six_bits(own: Array, shared: Array) -> Array:
        """Four numbers lie in the low bits of four bytes, whose top bits complete four more."""
        return np.concatenate([own & 63, shared + (own >> 6) * 16], 1)

    codes = _bits(blocks, 16 if bits == 4 else 48, 128, 4, 32)
    if bits == 5:
        codes |= _bits(blocks, 16, 32, 1, 32) * 16
    return {
        "factors": _half(blocks, 0),
        "offset_factors": -_half(blocks, 2),
        "scales": six_bits(blocks[:, 4:8], blocks[:, 12:16] & 15),
        "offsets": six_bits(blocks[:, 8:12], blocks[:, 12:16] >> 4),
        "codes": codes,
    }


def _q6_k(blocks: Array) -> dict[str, Array]:
    codes = _bits(blocks, 0, 128, 4, 64) + _bits(blocks, 128, 64, 2, 32) * 16
    return {"factors": _half(blocks, 208), "scales": blocks[:, 192:208].view(np.int8), "codes": codes}


def _iq4_xs(blocks: Array) -> dict[str, Array]:
    scales = (_bits(blocks, 4, 4, 4, 1) + _bits(blocks, 2, 2, 2, 1) * 16).view(np.int8) - 32
    return {"factors": _half(blocks, 0), "scales": scales, "codes": _bits(blocks, 8, 128, 4, 16)}


KINDS: dict[str, tuple[BlockFormat, Callable[[Array], dict[str, Array]]]] = {
    "Q8_0": (BlockFormat(8, zero=128), _q8_0),
    "Q4_0": (BlockFormat(4, zero=8), partial(_q4_or_q5, bits=4, offset=False)),
    "Q4_1": (BlockFormat(4, offsets="added"), partial(_q4_or_q5, bits=4, offset=True)),
    "Q5_0": (BlockFormat(5, zero=16), partial(_q4_or_q5, bits=5, offset=False)),
    "Q5_1": (BlockFormat(5, offsets="added"), partial(_q4_or_q5, bits=5, offset=True)),
    "Q2_K": (BlockFormat(2, 16, scales=I8, offsets="added"), _q2_k),
    "Q3_K": (BlockFormat(3, 16, zero=4, scales=I8), _q3_k),
    "Q4_K": (BlockFormat(4, scales=I8, offsets="added"), partial(_q4_or_q5_k, bits=4)),
    "Q5_K": (BlockFormat(5, scales=I8, offsets="added"), partial(_q4_or_q5_k, bits=5)),
    "Q6_K": (BlockFormat(6, 16, zero=32, scales=I8), _q6_k),
    "IQ4_NL": (BlockFormat(4, levels=NON_LINEAR_LEVELS), partial(_q4_or_q5, bits=4, offset=False)),
    "IQ4_XS": (BlockFormat(4, scales=I8, levels=NON_LINEAR_LEVELS), _iq4_xs),
}
