"""A problem as arrays, in a form that depends neither on the order of its blocks nor on the direction of time.

Time is cut into sections: the moments at which a largest set of pieces is in use. No other moment matters.
"""

from dataclasses import dataclass
from math import gcd

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.plan.packing.problem import Problem

# Above every offset, with room to add a size to it.
INFINITY = 1 << 62
UNPINNED = -1


@dataclass(frozen=True)
class Pieces:
    """Bytes [start, stop) of a block, in use in sections [lower, upper). Sorted by block."""

    block: Array
    lower: Array
    upper: Array
    start: Array
    stop: Array


@dataclass(frozen=True)
class Table:
    """One row for each block that can be in another's way, sorted by `lower`."""

    number: Array  # in the problem
    size: Array
    alignment: Array
    pin: Array
    lower: Array  # the sections from first use to last
    upper: Array
    pieces: Pieces
    conflicts: Array  # pairs of rows, each both ways round, sorted
    sections: int
    grain: int  # every piece starts on a multiple of this, wherever its block goes

    def __len__(self) -> int:
        return len(self.number)

    def padded(self, ends: Array) -> Array:
        """Rounded up to the grain. That loses nothing, since no piece can start in between."""
        return np.asarray(ends + -ends % self.grain)

    def height(self, offsets: Array) -> int:
        return int((offsets + self.size).max(initial=0))

    @property
    def solid(self) -> bool:
        """Whether each block uses all of its bytes or none."""
        return bool((self.pieces.stop - self.pieces.start == self.size[self.pieces.block]).all())


def tabulate(problem: Problem) -> Table:
    blocks = problem.blocks
    if sum(b.size + b.alignment for b in blocks) + max((b.pin or 0 for b in blocks), default=0) >= INFINITY:
        raise ValueError("the blocks are too large: together they must stay below 2**62 bytes")
    for i, b in enumerate(blocks):
        if b.size < 0 or b.alignment < 1:
            raise ValueError(f"block {i} has a negative size, or an alignment below 1")
        if b.pin is not None and (b.pin < 0 or b.pin % b.alignment):
            raise ValueError(f"block {i} is pinned at {b.pin}, which is negative or breaks its alignment")
    size, alignment, pin = _columns([(b.size, b.alignment, UNPINNED if b.pin is None else b.pin) for b in blocks], 3)
    owner, lower, upper, start, stop = _columns(
        [
            (i, p.lower, p.upper, p.start, p.start + p.size)
            for i, b in enumerate(blocks)
            for p in b.pieces
            if p.size > 0 and p.lower < p.upper
        ],
        5,
    )
    if len(outside := owner[(start < 0) | (stop > size[owner])]):
        raise ValueError(f"block {outside[0]} has a piece outside its bytes")
    pairs = _columns([(a, b) for a, b in problem.conflicts if a != b and blocks[a].size and blocks[b].size], 2)
    lower, upper, sections = _cut_time(lower, upper)

    kept = np.flatnonzero(np.bincount(np.concatenate([owner, *pairs])))
    first, last = np.full(len(blocks), sections - 1), np.ones(len(blocks), np.int64)
    np.minimum.at(first, owner, lower)
    np.maximum.at(last, owner, upper)
    first = np.minimum(first, last - 1)

    def in_order(first: Array, last: Array) -> Array:
        keys = np.stack([pin, alignment, size, last, first])[:, kept]
        return kept[np.lexsort(keys)]

    # Of the two directions of time, take the one whose sorted rows come first.
    number, mirrored = in_order(first, last), in_order(sections - last, sections - first)
    forward = np.concatenate([first[number], last[number], size[number]])
    backward = np.concatenate([sections - last[mirrored], sections - first[mirrored], size[mirrored]])
    if len(differ := np.flatnonzero(forward != backward)) and backward[differ[0]] < forward[differ[0]]:
        number, first, last = mirrored, sections - last, sections - first
        lower, upper = sections - upper, sections - lower

    row = np.zeros(len(blocks), np.int64)
    row[number] = np.arange(len(number))
    by_row = np.argsort(row[owner], kind="stable")
    return Table(
        number,
        size[number],
        alignment[number],
        pin[number],
        first[number],
        last[number],
        Pieces(*(column[by_row] for column in (row[owner], lower, upper, start, stop))),
        both_ways(row[pairs[0]], row[pairs[1]], len(number)),
        sections,
        gcd(int(np.gcd.reduce(alignment[number])), int(np.gcd.reduce(start))) or 1,
    )


def _columns(rows: list[tuple[int, ...]], width: int) -> Array:
    return np.array(rows, np.int64).reshape(-1, width).T


def _cut_time(lower: Array, upper: Array) -> tuple[Array, Array, int]:
    """Lifetimes in sections, and the number of those. A section is the last start before some end."""
    starts = np.sort(lower)
    moments = distinct(starts[np.searchsorted(starts, upper) - 1])
    return np.searchsorted(moments, lower), np.searchsorted(moments, upper), max(len(moments), 1)


def distinct(values: Array) -> Array:
    """Like np.unique, which is several times slower on integers."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def both_ways(a: Array, b: Array, rows: int) -> Array:
    """The distinct pairs (a, b) and (b, a), sorted, as two rows."""
    return np.stack(np.divmod(distinct(np.concatenate([a * rows + b, b * rows + a])), max(rows, 1)))


def starts_of(owners: Array, count: int) -> Array:
    """Where each owner's run starts in a sorted array, and where the last ends."""
    return np.searchsorted(owners, np.arange(count + 1))


def expand(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Every (i, x) with lower[i] <= x < upper[i]."""
    lengths = upper - lower
    owners = np.repeat(np.arange(len(lower)), lengths)
    return owners, np.arange(len(owners)) + (upper - np.cumsum(lengths))[owners]


def count_meetings(table: Table) -> int:
    """How many pairs of pieces are in use together, plus the conflicts."""
    pieces, count = table.pieces, len(table.pieces.block)
    before_end = np.searchsorted(np.sort(pieces.lower), pieces.upper)
    return int(before_end.sum()) - count * (count + 1) // 2 + len(table.conflicts[0]) // 2


def meetings(table: Table) -> tuple[Array, Array]:
    """The pairs of pieces, of different blocks, that are in use together. Ask `count_meetings` first."""
    pieces = table.pieces
    order = np.argsort(pieces.lower, kind="stable")
    a, b = expand(np.arange(len(order)) + 1, np.searchsorted(pieces.lower[order], pieces.upper[order]))
    a, b = order[a], order[b]
    apart = pieces.block[a] != pieces.block[b]
    return a[apart], b[apart]
