"""First fit in the kernel language, for any size of problem. It gives the same offsets as the plain version.

A binary tree over the sections keeps two sets of byte ranges at each node: those of pieces in use throughout the node
(but not its parent), and those of pieces in use anywhere below. A lifetime meets O(log n) sets, and ranges that touch
are merged, so a block passes a solid stack of others in one step.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from graphkiln.base.dtypes import I64, Array
from graphkiln.kernel import Builder, Function, Operand, Pointer, Reg, maximum, minimum
from graphkiln.plan.packing.budget import SLICE, Budget
from graphkiln.plan.packing.native import addresses, listed, load, round_up, span, words
from graphkiln.plan.packing.table import Table, starts_of

T = TypeVar("T")

# Set 2 * node + kind belongs to a node. There is no node 0, so set 0 is free to gather a block's conflicts.
_THROUGHOUT, _ANYWHERE, _CONFLICTS = 0, 1, 0
# A cursor walks a set for one piece: (its place in `ranges`, the set's end, the piece's start, the piece's stop).
_CURSOR = 4


class _Word(IntEnum):
    BLOCKS = 0
    LEAVES = 1
    PLACED = 2


class _Arrays(NamedTuple, Generic[T]):
    words: T
    cursors: T
    # For each block:
    order: T
    offset: T  # -1 until it is placed
    size: T
    alignment: T
    pin: T
    conflict_starts: T
    conflicts: T
    piece_starts: T
    # For each piece:
    lower: T
    upper: T
    start: T
    stop: T
    # For each set, where its sorted (start, stop) pairs lie in `ranges`:
    first: T
    end: T
    ranges: T


class NativeFirstFit:
    def __init__(self, table: Table, budget: Budget) -> None:
        n, pieces, leaves = len(table), table.pieces, 1 << (table.sections - 1).bit_length()
        room = 2 * _insertions(pieces.lower + leaves, pieces.upper + leaves, leaves)
        room[_CONFLICTS] = 2 * n
        piece_starts = starts_of(pieces.block, n)
        self._budget = budget
        self._arrays = _Arrays(
            words=np.array([n, leaves, 0]),
            cursors=words(_CURSOR * (4 * leaves.bit_length() * int(np.diff(piece_starts).max()) + 1)),
            order=words(n),
            offset=words(n),
            size=table.padded(table.size),
            alignment=table.alignment,
            pin=table.pin,
            conflict_starts=starts_of(table.conflicts[0], n),
            conflicts=table.conflicts[1],
            piece_starts=piece_starts,
            lower=pieces.lower,
            upper=pieces.upper,
            start=pieces.start,
            stop=table.padded(pieces.stop),
            first=np.cumsum(room) - room,
            end=words(len(room)),
            ranges=words(int(room.sum())),
        )
        self._addresses = addresses(self._arrays)

    def place(self, order: Array, finish: bool = False) -> Array | None:
        """Offsets, or None if the budget ran out first and `finish` is not set."""
        a = self._arrays
        a.order[:], a.offset[:], a.end[:], a.words[_Word.PLACED] = order, -1, a.first, 0
        while a.words[_Word.PLACED] < len(order):
            if self._budget.spent and not finish:
                return None
            self._budget.used += _kernel()(*self._addresses)
        return a.offset.copy()


def _insertions(lower: Array, upper: Array, leaves: int) -> Array:
    """How many pieces each set can come to hold. It follows `_nodes`."""
    counts = words(4 * leaves)
    for level in range(leaves.bit_length()):
        left, right = lower >> level, (upper - 1) >> level
        first, end = (lower + (1 << level) - 1) >> level, upper >> level
        for node, meets in ((left, left < first), (right, (right >= end) & ((right != left) | (left >= first)))):
            np.add.at(counts, 2 * node[meets] + _ANYWHERE, 1)
        for node, meets in ((first, first % 2 == 1), (end - 1, end % 2 == 1)):
            for kind in (_THROUGHOUT, _ANYWHERE):
                np.add.at(counts, 2 * node[meets & (first < end)] + kind, 1)
    return counts


def _nodes(k: Builder, lower: Reg, upper: Reg) -> Iterator[tuple[Reg, bool]]:
    """Visit the nodes that the leaves [lower, upper) cover in part, and the largest that they cover wholly."""
    level = k.variable(0)
    with k.loop():
        shift = level.value
        left, right = lower >> shift, (upper - 1) >> shift
        first, end = (lower + (1 << shift) - 1) >> shift, upper >> shift
        k.break_if(left == 0)
        for node, meets, wholly in (
            (left, left < first, False),
            (right, (right >= end) & ((right != left) | (left >= first)), False),
            (first, (first & 1 == 1) & (first < end), True),
            (end - 1, (end & 1 == 1) & (first < end), True),
        ):
            with k.when(meets):
                yield node, wholly
        level.value += 1


@cache
def _insert() -> Function:
    """insert(ranges, first, &end, start, stop): add a range to a set, merged with those it touches. Gives the steps."""
    k = Builder("insert")
    ranges, first, end_at = k.pointer(I64), k.parameter(I64), k.pointer(I64)
    start, stop, end = k.variable(k.parameter(I64)), k.variable(k.parameter(I64)), end_at[0]
    # The new range replaces [left, right). New ranges tend to be high, so look from the top.
    right = k.variable(end)
    with k.loop():
        k.break_if(right.value == first)
        k.break_if(ranges[right.value - 2] <= stop.value)
        right.value -= 2
    left = k.variable(right.value)
    with k.loop():
        k.break_if(left.value == first)
        k.break_if(ranges[left.value - 1] < start.value)
        left.value -= 2
        start.value, stop.value = minimum(start.value, ranges[left.value]), maximum(stop.value, ranges[left.value + 1])
    growth, above = left.value + 2 - right.value, end - right.value
    with k.when(growth > 0):
        for i in span(k, 0, above):
            ranges[end + 1 - i] = ranges[end - 1 - i]
    with k.when(growth < 0):
        for i in span(k, right.value, end):
            ranges[i + growth] = ranges[i]
    ranges[left.value], ranges[left.value + 1], end_at[0] = start.value, stop.value, end + growth
    k.leave(15 + above)
    return k.finish()


@cache
def _kernel() -> Callable[..., int]:
    """first_fit(*arrays): place blocks for one slice of time, and give the steps taken."""
    k = Builder("first_fit")
    a = _Arrays(*(k.pointer(I64) for _ in _Arrays._fields))
    leaves, steps, cursors = a.words[_Word.LEAVES], k.variable(0), k.variable(0)

    def insert(number: Operand, start: Reg, stop: Reg) -> None:
        at = k.value(number)
        steps.value += k.call(_insert(), a.ranges, a.first[at], a.end + at, start, stop)

    def watch(number: Operand, start: Operand, stop: Reg) -> None:
        at = k.value(number)
        with k.when(a.first[at] < a.end[at]):
            for i, word in enumerate((a.first[at], a.end[at], start, stop)):
                a.cursors[cursors.value + i] = word
            cursors.value += _CURSOR

    for turn in span(k, a.words[_Word.PLACED], a.words[_Word.BLOCKS]):
        b, cursors.value, a.end[_CONFLICTS] = a.order[turn], 0, a.first[_CONFLICTS]
        for other in listed(a.conflict_starts, a.conflicts, b):
            with k.when(a.offset[other] >= 0):
                insert(_CONFLICTS, a.offset[other], a.offset[other] + a.size[other])
        watch(_CONFLICTS, 0, a.size[b])
        for p in span(k, a.piece_starts[b], a.piece_starts[b + 1]):
            for node, wholly in _nodes(k, a.lower[p] + leaves, a.upper[p] + leaves):
                watch(2 * node + (_ANYWHERE if wholly else _THROUGHOUT), a.start[p], a.stop[p])

        at, looked = _lowest_free(a.cursors, cursors.value, a.ranges, maximum(a.pin[b], 0), a.alignment[b])
        steps.value += looked

        for p in span(k, a.piece_starts[b], a.piece_starts[b + 1]):
            for node, wholly in _nodes(k, a.lower[p] + leaves, a.upper[p] + leaves):
                for kind in (_THROUGHOUT, _ANYWHERE) if wholly else (_ANYWHERE,):
                    insert(2 * node + kind, at + a.start[p], at + a.stop[p])
        a.offset[b], a.words[_Word.PLACED] = at, turn + 1
        k.break_if(steps.value > SLICE)
    k.leave(steps.value)
    return load(k.finish())


def _lowest_free(cursors: Pointer, used: Reg, ranges: Pointer, lowest: Reg, alignment: Reg) -> tuple[Reg, Reg]:
    """Let each cursor in turn push the offset past its ranges, until none objects. Gives the offset and the steps."""
    k = used.k
    at, steps = k.variable(lowest), k.variable(0)
    with k.loop():
        before = at.value
        for c in k.range(0, used, _CURSOR):
            place, end, start, stop = k.variable(cursors[c]), cursors[c + 1], cursors[c + 2], cursors[c + 3]
            with k.loop():
                steps.value += 3
                k.break_if(place.value == end)
                k.break_if(ranges[place.value] >= at.value + stop)
                with k.when((above := ranges[place.value + 1] - start) > at.value):
                    at.value = round_up(above, alignment)
                place.value += 2
            cursors[c] = place.value
        k.break_if(at.value == before)
    return at.value, steps.value
