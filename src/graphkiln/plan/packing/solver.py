"""The solver's strategy: cheap methods first, stopping as soon as one reaches the goal.

1. A small problem gets first fit in plain Python, which mostly reaches the bound before any code is compiled.
2. The skyline placer and first fit each try a portfolio of orders.
3. Local search on those placers' orders takes turns with exact search, until the budget is spent.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Literal, TypeAlias

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.plan.packing.bounds import aligned_bound, conflict_bound, loads
from graphkiln.plan.packing.budget import Budget
from graphkiln.plan.packing.first_fit import FirstFit
from graphkiln.plan.packing.first_fit_kernel import NativeFirstFit
from graphkiln.plan.packing.orders import blends, bottom_up, promote, rules, top_down
from graphkiln.plan.packing.problem import Problem
from graphkiln.plan.packing.search import Search, searchable
from graphkiln.plan.packing.search_kernel import Verdict
from graphkiln.plan.packing.skyline import Skyline
from graphkiln.plan.packing.table import UNPINNED, Table, count_meetings, tabulate

# About half a second.
COMPILE_STEPS = 300_000_000

# Plain Python gets problems with up to this many pairs of pieces in use together, for about as long as it takes to
# compile one kernel.
_PLAIN_MEETINGS, _PLAIN_STEPS = 30_000, 40_000_000

Outcome: TypeAlias = Literal["optimal", "fits", "best found", "impossible", "not found"]
# From an order to offsets, or to None if the budget ran out. The flag says to finish regardless.
_Placer: TypeAlias = Callable[[Array, bool], Array | None]


@dataclass(frozen=True)
class Solution:
    """The best placement found. It is valid even when it is higher than the capacity."""

    offsets: tuple[int, ...]
    height: int
    lower_bound: int
    outcome: Outcome


def lower_bound(problem: Problem) -> int:
    """The largest total in use at one time."""
    table = tabulate(problem)
    return int(loads(table.pieces, table.sections).max())


def solve(
    problem: Problem, *, capacity: int | None = None, steps: int | None = None, seconds: float | None = None
) -> Solution:
    """Place the blocks within `capacity`, or else as low as possible. "optimal" and "impossible" are proved.

    Work ends at whichever limit comes first, or after COMPILE_STEPS if neither is given, but never before there is one
    placement. Without `seconds` the result is reproducible. Pins that clash raise ValueError.
    """
    budget = Budget(COMPILE_STEPS if steps is None and seconds is None else steps, seconds)
    table = tabulate(problem)
    offsets = np.array([block.pin or 0 for block in problem.blocks], np.int64)
    sizes = np.array([block.size for block in problem.blocks], np.int64)
    bound = max(int((offsets + sizes).max(initial=0)), aligned_bound(table), conflict_bound(table))
    if len(table):
        solver = _Solver(table, budget, bound, capacity)
        for _ in solver.attempts():
            if solver.done or budget.spent:
                break
        offsets[table.number], bound = solver.offsets, solver.bound

    height = int((offsets + sizes).max(initial=0))
    outcome: Outcome
    if capacity is None:
        outcome = "optimal" if height <= bound else "best found"
    else:
        outcome = "fits" if height <= capacity else "impossible" if bound > capacity else "not found"
    return Solution(tuple(offsets.tolist()), height, int(loads(table.pieces, table.sections).max()), outcome)


class _Solver:
    """The best placement and bound so far. Each method is a generator that pauses after every attempt."""

    def __init__(self, table: Table, budget: Budget, bound: int, capacity: int | None) -> None:
        self.table, self.budget, self.bound, self.capacity = table, budget, bound, capacity
        self.offsets, self.height = np.zeros(0, np.int64), 0
        self.random = np.random.default_rng(0)

    @property
    def goal(self) -> int:
        return self.bound if self.capacity is None else self.capacity

    @property
    def done(self) -> bool:
        return self.height <= self.goal or self.bound > self.goal

    def offer(self, offsets: Array) -> None:
        if not len(self.offsets):
            _check_pins(self.table, offsets)
        if (height := self.table.height(offsets)) < self.height or not len(self.offsets):
            self.offsets, self.height = offsets, height

    def attempts(self) -> Iterator[None]:
        table, budget = self.table, self.budget
        if count_meetings(table) <= _PLAIN_MEETINGS:
            for _ in islice(self.reorder(FirstFit(table, budget).place), 10 * len(table)):
                yield
                if budget.used > _PLAIN_STEPS:
                    break

        first_fit, skyline = NativeFirstFit(table, budget).place, Skyline(table, budget).place

        def settled_skyline(order: Array, finish: bool) -> Array | None:
            """First fit, in the order of the skyline's boxes, adds what those leave out."""
            if (boxes := skyline(order, finish)) is None:
                return None
            valid = _unconstrained(table)
            settled = first_fit(bottom_up(table, boxes), finish and not valid)
            return boxes if settled is None and valid else settled

        # Each method with its share of the steps.
        methods = [
            (self.reorder(skyline if _boxes(table) else settled_skyline), 2),
            (self.reorder(first_fit, fills_holes=True), 1),
        ]
        # The skyline's first few orders often suffice, and then no other kernel is compiled.
        yield from islice(methods[0][0], 6)
        if searchable(table):
            methods.append((self.search(), 8 if len(table) <= 1000 else 1))
        used = [0.0] * len(methods)
        while (least := min(used)) < np.inf:
            turn, before = used.index(least), budget.used
            method, share = methods[turn]
            used[turn] += np.inf if next(method, "ended") == "ended" else (budget.used - before) / share
            yield

    def reorder(self, place: _Placer, fills_holes: bool = False) -> Iterator[None]:
        """Try the rules' orders, and then keep changing the best, accepting whatever is no worse.

        A placer that fills holes can reproduce any placement from its order, so it also takes up the others' results.
        """
        table = self.table
        best: tuple[int, Array, Array] | None = None
        portfolio, fresh, stale = rules(table), blends(table, self.random), 0
        # Only a tiny problem runs out of patience, when its few orders have all been tried many times.
        while stale < 20 * len(table) ** 2:
            if (order := next(portfolio, None)) is None:
                assert best
                if fills_holes and self.height < best[0]:
                    best = self.height, bottom_up(table, self.offsets), self.offsets
                luck = self.random.random()
                if fills_holes and luck < 0.125:
                    order = top_down(table, best[2])
                elif luck > (0.875 if fills_holes else 0.4):
                    order = next(fresh)
                else:
                    order = promote(table, best[1], best[2], self.goal, self.random)
            self.budget.used += 100_000 + 100 * len(table)
            if (offsets := place(order, not len(self.offsets))) is None:
                return
            self.offer(offsets)
            height = table.height(offsets)
            stale = 0 if best is None or height < best[0] else stale + 1
            if best is None or height <= best[0]:
                best = height, order, offsets
            yield

    def search(self) -> Iterator[None]:
        """Aim at the goal, and when minimising, also at heights between the best and the bound."""
        search, floor = Search(self.table, self.budget), self.bound
        for run in count():
            target = max(floor, self.goal)
            if target >= self.height or (self.capacity is not None and target > self.capacity):
                return
            if self.capacity is None and (halvings := run // 12 % 4):
                target = self.height - 1 - (self.height - 1 - target) // (2, 8, 1 << 62)[halvings - 1]
            verdict = search.run(target)
            if verdict == Verdict.FOUND:
                self.offer(search.offsets)
            elif verdict == Verdict.EXHAUSTED:
                floor = target + 1
                if self.table.solid:
                    self.bound = floor
            yield


def _unconstrained(table: Table) -> bool:
    return not table.conflicts.size and bool((table.pin == UNPINNED).all())


def _boxes(table: Table) -> bool:
    """Whether the skyline placer sees the whole problem, and wastes nothing on alignment."""
    whole = len(table.pieces.block) == len(table) and table.solid
    return whole and _unconstrained(table) and bool((table.alignment == table.grain).all())


def _check_pins(table: Table, offsets: Array) -> None:
    """First fit takes pinned blocks first, and moves one only if another pinned one is in its way."""
    pinned = table.pin != UNPINNED
    for block in np.flatnonzero(pinned & (offsets != table.pin)):
        pieces, partners = table.pieces, table.conflicts[1, table.conflicts[0] == block]
        pin, end = table.pin, table.pin + table.size
        others = [partners[(pin[partners] < end[block]) & (end[partners] > pin[block])]]
        start, stop = pin[pieces.block] + pieces.start, pin[pieces.block] + pieces.stop
        for p in np.flatnonzero(pieces.block == block):
            together = (pieces.lower < pieces.upper[p]) & (pieces.upper > pieces.lower[p])
            others.append(pieces.block[together & (start < stop[p]) & (stop > start[p])])
        for other in np.concatenate(others):
            if pinned[other] and other != block:
                a, b = sorted(table.number[[block, other]])
                raise ValueError(f"the pinned blocks {a} and {b} overlap")
