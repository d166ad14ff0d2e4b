"""Exact search for a placement under a target height: the kernel's arrays, and restarts that learn from failures.

A block counts here as using all of its bytes whenever it uses any. What the search finds is therefore always valid,
but that it finds nothing is a proof only for a solid table.
"""

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.plan.packing.budget import Budget
from graphkiln.plan.packing.native import addresses, words
from graphkiln.plan.packing.search_kernel import TRAIL_WORDS, Arrays, Verdict, Word, search_kernel
from graphkiln.plan.packing.table import (
    INFINITY,
    UNPINNED,
    Table,
    both_ways,
    count_meetings,
    distinct,
    expand,
    meetings,
    starts_of,
)

_FAILURES = 100  # in the shortest run
_COOLING = 0.95  # of the heat, at each restart
_FROM_SCRATCH = 5  # one restart in this many begins at the floor
_NOISE = 0.3
_REGIONS = 63  # the bits of a mask


def searchable(table: Table) -> bool:
    """Whether the lists of neighbours and cliques are short enough. The trail must hold one whole descent."""
    entries = 2 * count_meetings(table) + int((table.pieces.upper - table.pieces.lower).sum())
    return len(table) <= 5000 and entries <= TRAIL_WORDS // 8


class Search:
    def __init__(self, table: Table, budget: Budget) -> None:
        self._table, self._budget, self._random, self._runs = table, budget, np.random.default_rng(0), 0
        n, pieces, size = len(table), table.pieces, table.padded(table.size)
        pairs = table.conflicts[:, table.conflicts[0] < table.conflicts[1]]
        cliques = table.sections + pairs.shape[1]

        piece, section = expand(pieces.lower, pieces.upper)
        of_pairs = np.arange(table.sections, cliques) * n + pairs
        clique, member = np.divmod(distinct(np.concatenate([section * n + pieces.block[piece], *of_pairs])), n)
        by_block = np.argsort(member, kind="stable")
        a, b = (np.concatenate([pieces.block[met], paired]) for met, paired in zip(meetings(table), pairs))
        block, neighbour = both_ways(a, b, n)

        bit = 1 << np.concatenate([np.arange(table.sections), table.lower[pairs[0]]]) * _REGIONS // table.sections
        region, reach, self._padding = words(n), np.arange(n), words(cliques)
        np.bitwise_or.at(region, member, bit[clique])
        np.maximum.at(reach, block, neighbour)
        np.maximum.at(self._padding, clique, (size - table.size)[member])
        member_starts = starts_of(clique, cliques)
        self._heat, self._neighbour_of = np.zeros(n), block
        self._arrays = Arrays(
            words=words(len(Word)),
            trail=words(TRAIL_WORDS),
            size=size,
            alignment=table.alignment,
            region=region,
            reach=reach,
            **{name: words(n) for name in ("rank", "ceiling", "low", "rest", "support", "heat", "offset")},
            neighbour_starts=starts_of(block, n),
            neighbours=neighbour,
            clique_starts=starts_of(member[by_block], n),
            cliques=clique[by_block],
            bit=bit,
            room=words(cliques),
            lowest=member[member_starts[:-1]],
            member_starts=member_starts,
            members=member,
        )
        self._addresses = addresses(self._arrays)
        budget.used += 50 * (len(member) + len(neighbour))

    @property
    def offsets(self) -> Array:
        """What the last run found."""
        return self._arrays.offset.copy()

    def run(self, target: int) -> Verdict:
        """Restart, and search up to a limit on failures. The target must hold each block alone, at its pin."""
        a, table, budget = self._arrays, self._table, self._budget
        self._runs += 1
        # Most restarts keep the bottom of the last attempt. Those prove nothing when they fail.
        placed = (a.low == INFINITY) & (a.offset + table.size <= target)
        level = int(self._random.choice(a.offset[placed])) if self._runs % _FROM_SCRATCH and placed.any() else 0
        self._start(self._keepable(placed, level), target)
        if (a.low > a.ceiling)[a.low < INFINITY].any():
            return Verdict.GAVE_UP
        a.words[:] = len(table), len(a.room), _FAILURES * _luby(self._runs), 0, 0
        a.rank[self._order()] = np.arange(len(table))
        a.heat[:] = before = self._heat.astype(np.int64)
        verdict = Verdict.PAUSED
        while verdict == Verdict.PAUSED and not budget.spent:
            verdict = Verdict(search_kernel()(*self._addresses))
            budget.used += int(a.words[Word.STEPS])
        self._heat = (self._heat + (a.heat - before)) * _COOLING
        return Verdict.GAVE_UP if verdict == Verdict.EXHAUSTED and level else verdict

    def _keepable(self, placed: Array, level: int) -> Array:
        """The placed blocks below a level, and above it those of independent parts that are complete."""
        a, rows = self._arrays, np.arange(len(placed))
        below = placed & (a.offset < level)
        ends = np.maximum.accumulate(np.where(below, rows, a.reach)) == rows
        part = np.cumsum(ends) - ends
        return np.asarray(below | (np.bincount(part, ~placed) == 0)[part])

    def _start(self, kept: Array, target: int) -> None:
        a, table = self._arrays, self._table
        rest = np.maximum(table.pin, 0)
        np.maximum.at(rest, self._neighbour_of, np.where(kept, a.offset + a.size, 0)[a.neighbours])
        a.low[:] = a.rest[:] = np.where(kept, INFINITY, rest + -rest % table.alignment)
        a.ceiling[:] = np.minimum(target - table.size, np.where(table.pin == UNPINNED, INFINITY, table.pin))
        load = np.add.reduceat(np.where(kept, 0, a.size)[a.members], a.member_starts[:-1])
        # The topmost block's padding may stick out.
        a.room[:] = (target + self._padding) // table.grain * table.grain - load
        self._budget.used += 160_000 + 200 * len(table) + 3 * (len(a.neighbours) + len(a.members))

    def _order(self) -> Array:
        """Long-lived blocks and those that often failed go first, weighed differently from run to run."""
        table, heat = self._table, self._heat / (self._heat.max() + 1)
        length = (table.upper - table.lower) * (1 + _NOISE * self._random.random(len(table)))
        if self._runs % 2:
            return np.lexsort((-length, -heat))
        warm = length * (1 + 4 * heat)
        return np.argsort(-warm if self._runs % 6 else -warm * (1 + 4 * heat) * table.size, kind="stable")


def _luby(i: int) -> int:
    """Term i of 1, 1, 2, 1, 1, 2, 4, ...: mostly short runs, yet as much time for runs of each length."""
    while i & (i + 1):
        i -= (1 << i.bit_length() - 1) - 1
    return (i + 1) // 2
