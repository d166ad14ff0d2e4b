"""Unsigned codes packed into words along the last axis, the lowest bits first. Each row starts a new word."""

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import U8, U32, U64, DType
from graphkiln.graph import Value
from graphkiln.ops.primitives.core import constant, require
from graphkiln.ops.primitives.elementwise import cast, remainder, shift_left, shift_right
from graphkiln.ops.primitives.movement import pad
from graphkiln.ops.primitives.reductions import reduce
from graphkiln.ops.primitives.views import iota, narrow, reindex, reshape, unsqueeze
from graphkiln.symbolic import Dim


def bit_fields(words: Value, width: int) -> Value:
    """The fields of each word, along a new last axis. The width must divide the word's."""
    shifts = constant(np.arange(0, words.dtype.bits, width), words.dtype)
    return shift_right(unsqueeze(words, [-1]), shifts) & (1 << width) - 1


def pack(codes: Value, radix: int, group: int, word: DType) -> Value:
    """Each `group` of codes is the digits of one number, which takes as few bits as any such number could."""
    width, powers = _digits(radix, group)
    count = sym.ceildiv(codes.shape[-1], group)
    digits = reshape(_extend(codes, count * group), (*codes.shape[:-1], count, group))
    numbers = reduce("add", cast(digits, powers.dtype) * powers, [-1], keepdims=False)
    return cast(_recut(numbers, width, word.bits, sym.ceildiv(count * width, word.bits)), word)


def unpack(words: Value, radix: int, group: int, count: Dim) -> Value:
    """The first `count` codes of what `pack` made."""
    width, powers = _digits(radix, group)
    groups = sym.ceildiv(count, group)
    needed = sym.ceildiv(groups * width, words.dtype.bits)
    words = require(words, sym.equal(words.shape[-1], needed), f"{count} codes take {needed} words, not {words.type}")
    words = narrow(words, -1, 0, needed)
    if words.dtype.bits % width == 0:
        numbers = _flattened(bit_fields(words, width), groups)
    else:
        numbers = _recut(cast(words, powers.dtype), words.dtype.bits, width, groups) & (1 << width) - 1
    if group > 1:
        numbers = _flattened(remainder(unsqueeze(cast(numbers, powers.dtype), [-1]) / powers, radix), count)
    return cast(numbers, U8)


def _digits(radix: int, group: int) -> tuple[int, Value]:
    """The bits of a group's number, and the weight of each digit in a type that holds it."""
    width = (radix**group - 1).bit_length()
    return width, constant([radix**place for place in range(group)], U32 if width <= 32 else U64)


def _extend(x: Value, length: Dim) -> Value:
    return pad(x, [(0, 0)] * (x.rank - 1) + [(0, length - x.shape[-1])])


def _flattened(x: Value, count: Dim) -> Value:
    """The first `count` elements of the last two axes."""
    return narrow(reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])), -1, 0, count)


def _recut(fields: Value, old: int, new: int, count: Dim) -> Value:
    """A string of bits in fields of `old` bits, as `count` fields of `new`. Bits above those are left over."""
    overlaps = -(-(new - 1) // old) + 1
    shape = (*fields.shape[:-1], count, overlaps)
    padded = _extend(fields, fields.shape[-1] + overlaps)
    sources = reindex(padded, shape, lambda *i: (*i[:-2], i[-2] * new // old + i[-1]))
    offsets = iota(shape[-2:], lambda field, source: source * old - field * new % old)
    # Of the two shifts, the one by a negative count gives zero.
    up, down = (cast(counts, fields.dtype) for counts in (offsets, -offsets))
    return reduce("add", shift_left(sources, up) | shift_right(sources, down), [-1], keepdims=False)
