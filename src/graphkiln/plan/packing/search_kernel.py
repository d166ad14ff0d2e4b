"""The exact search's inner loop, in the kernel language.

If any placement fits, then so does one in which no block could drop into a free place, and so each rests on the floor
or on a neighbour. The search builds these from the bottom. Every block has a lowest possible offset. The lowest block
is placed there, or, once that has failed, refused: it then floats until a neighbour is placed under it.

A failure blames a region of time, kept as a bit mask. Undoing a change in that region spreads the blame to its cause,
and decisions outside the region are undone without trying their alternatives.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from graphkiln.base.dtypes import I64
from graphkiln.kernel import ADDRESS, Builder, Operand, Pointer, Reg, maximum, minimum, select
from graphkiln.plan.packing.budget import SLICE
from graphkiln.plan.packing.native import listed, load, round_up, span
from graphkiln.plan.packing.table import INFINITY

T = TypeVar("T")

TRAIL_WORDS = 1 << 23
# An entry of the trail is (address, old value, region touched, region of the cause), or (_DECISION, block, 0, 0).
_ENTRY, _DECISION = 4, 0


class Verdict(IntEnum):
    PAUSED = 0
    FOUND = 1
    EXHAUSTED = 2
    GAVE_UP = 3


class Word(IntEnum):
    BLOCKS = 0
    CLIQUES = 1
    FAILURES_LEFT = 2
    TRAIL_USED = 3
    STEPS = 4


class Arrays(NamedTuple, Generic[T]):
    """The kernel's parameters. A clique is a set of blocks that exclude each other: a section's, or a conflict's."""

    words: T
    trail: T
    # For each block:
    size: T
    alignment: T
    region: T
    reach: T  # its last neighbour, or itself
    rank: T  # of equally low blocks, the one of least rank goes first
    ceiling: T  # its highest allowed offset
    low: T  # its lowest possible offset, or INFINITY once it is placed
    rest: T  # its offset if it lay on its placed neighbours. It floats while this is below `low`.
    support: T  # a neighbour that it could rest on while it floats
    heat: T  # how many failures it was part of
    offset: T
    neighbour_starts: T
    neighbours: T
    clique_starts: T
    cliques: T
    # For each clique:
    bit: T  # its region
    room: T  # the highest offset from which its unplaced members still fit, stacked
    lowest: T  # the member that was lowest when last they were compared
    member_starts: T
    members: T


@cache
def search_kernel() -> Callable[..., int]:
    """search(*arrays): go on from where the last call paused, and give a Verdict."""
    return load(_Search().k.finish())


class _Search:
    """Writes the kernel. Each method appends the code of one part."""

    def __init__(self) -> None:
        k = self.k = Builder("search")
        a = self.a = Arrays(*(k.pointer(I64) for _ in Arrays._fields))
        self.blocks, self.cliques = a.words[Word.BLOCKS], a.words[Word.CLIQUES]
        self.used, self.steps, self.blame = k.variable(a.words[Word.TRAIL_USED]), k.variable(0), k.variable(0)
        with k.loop():
            with k.when(self.steps.value > SLICE):
                self.leave(Verdict.PAUSED)
            # No round makes more changes than this.
            with k.when(self.used.value + _ENTRY * (3 * self.blocks + self.cliques + 4) > TRAIL_WORDS):
                self.leave(Verdict.GAVE_UP)
            self.steps.value += 3 * self.blocks + self.cliques
            lifted = self.lift_floating()
            with k.when(self.blame.value == 0):
                self.check_room()
            with k.when((self.blame.value == 0) & ~lifted):
                self.place(self.choose())
            with k.when(self.blame.value != 0):
                self.backtrack()

    def lift_floating(self) -> Reg:
        """Raise each floating block to the lowest top that it could rest on. Says whether any moved."""
        k, a, lifted = self.k, self.a, self.k.variable(False)
        for b in span(k, 0, self.blocks):
            low, rest, support = a.low[b], a.rest[b], a.support[b]
            # One that was just refused is 1 above its rest.
            with k.when(low > rest), k.when((low == rest + 1) | (a.low[support] + a.size[support] > low)):
                bottom, top = k.variable(INFINITY), k.variable(INFINITY)
                for c in self.each(a.neighbour_starts, a.neighbours, b):
                    bottom.value = minimum(bottom.value, a.low[c])
                    with k.when((end := a.low[c] + a.size[c]) < top.value):
                        top.value, a.support[b] = end, c
                new = round_up(maximum(low, top.value), a.alignment[b])
                # If nothing can take the place that it refused, then it could drop back there.
                with k.when((bottom.value >= rest + a.size[b]) | (new > a.ceiling[b])):
                    self.blame.value = a.region[b]
                k.break_if(self.blame.value != 0)
                with k.when(new > low):
                    self.change(a.low, b, new, a.region[b], a.region[b])
                    lifted.value = True
        return lifted.value

    def check_room(self) -> None:
        """Fail if some clique's unplaced members all start too high to fit."""
        k, a = self.k, self.a
        for s in span(k, 0, self.cliques):
            with k.when(a.low[a.lowest[s]] > a.room[s]):
                floor, lowest = k.variable(INFINITY), k.variable(a.lowest[s])
                for c in self.each(a.member_starts, a.members, s):
                    lowest.value = select(a.low[c] < floor.value, c, lowest.value)
                    floor.value = minimum(floor.value, a.low[c])
                a.lowest[s] = lowest.value
                with k.when(floor.value == INFINITY):
                    self.change(a.room, s, INFINITY)
                with k.otherwise(), k.when(floor.value > a.room[s]):
                    self.blame.value = a.bit[s]
                    for c in self.each(a.member_starts, a.members, s):
                        a.heat[c] += (a.low[c] < INFINITY).to(I64)
                k.break_if(self.blame.value != 0)

    def choose(self) -> Reg:
        """The lowest block of the hottest independent part. To finish one part at a time keeps failures near."""
        k, a = self.k, self.a
        best, best_heat, pick, end = (k.variable(-1) for _ in range(4))
        low, rank, heat = k.variable(INFINITY), k.variable(0), k.variable(0)
        for b in span(k, 0, self.blocks):
            with k.when(a.low[b] < INFINITY):
                with k.when((a.low[b] < low.value) | (a.low[b] == low.value) & (a.rank[b] < rank.value)):
                    pick.value, low.value, rank.value = b, a.low[b], a.rank[b]
                heat.value, end.value = maximum(heat.value, a.heat[b]), maximum(end.value, a.reach[b])
            with k.when(b == end.value):
                with k.when(heat.value > best_heat.value):
                    best.value, best_heat.value = pick.value, heat.value
                low.value, heat.value = INFINITY, 0
        with k.when(best.value < 0):
            self.leave(Verdict.FOUND)
        return best.value

    def place(self, b: Reg) -> None:
        k, a = self.k, self.a
        size, region, top = a.size[b], a.region[b], a.low[b] + a.size[b]
        a.offset[b] = a.low[b]
        self.record(_DECISION, b, 0, 0)
        self.change(a.low, b, INFINITY, region, region)
        self.change(a.rest, b, INFINITY)
        for s in self.each(a.clique_starts, a.cliques, b):
            self.change(a.room, s, a.room[s] + size)
        for c in self.each(a.neighbour_starts, a.neighbours, b):
            with k.when(a.rest[c] < top):
                rest = round_up(top, a.alignment[c])
                self.change(a.rest, c, rest, a.region[c], region)
                self.change(a.low, c, maximum(rest, a.low[c]))
                with k.when(rest > a.ceiling[c]):
                    self.blame.value = a.region[c]

    def backtrack(self) -> None:
        """Undo up to the latest decision that is to blame, and refuse it."""
        k, a = self.k, self.a
        a.words[Word.FAILURES_LEFT] -= 1
        with k.when(a.words[Word.FAILURES_LEFT] < 0):
            self.leave(Verdict.GAVE_UP)
        with k.loop():
            with k.when(self.used.value == 0):
                self.leave(Verdict.EXHAUSTED)
            self.used.value -= _ENTRY
            self.steps.value += _ENTRY
            address, old, touched, cause = (a.trail[self.used.value + i] for i in range(_ENTRY))
            with k.when(address != _DECISION):
                Pointer(address.bitcast(ADDRESS), I64)[0] = old
                self.blame.value |= select(touched & self.blame.value != 0, cause, 0)
            with k.otherwise(), k.when(a.region[old] & self.blame.value != 0):
                self.change(a.low, old, a.low[old] + 1, a.region[old], self.blame.value)
                self.blame.value = 0
            k.break_if(self.blame.value == 0)

    def change(self, array: Pointer, index: Reg, value: Operand, touched: Operand = 0, cause: Operand = 0) -> None:
        """Store a value so that backtracking can undo it."""
        self.record((array + index).address.bitcast(I64), array[index], touched, cause)
        array[index] = value

    def record(self, *entry: Operand) -> None:
        used = self.used.value
        for i, word in enumerate(entry):
            self.a.trail[used + i] = word
        self.used.value = used + _ENTRY

    def each(self, starts: Pointer, items: Pointer, owner: Reg) -> Iterator[Reg]:
        self.steps.value += starts[owner + 1] - starts[owner]
        return listed(starts, items, owner)

    def leave(self, verdict: Verdict) -> None:
        self.a.words[Word.TRAIL_USED], self.a.words[Word.STEPS] = self.used.value, self.steps.value
        self.k.leave(int(verdict))
