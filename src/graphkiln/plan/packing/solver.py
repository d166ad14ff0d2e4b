"""First fit, largest block first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from graphkiln.plan.packing.problem import Block, Problem

COMPILE_STEPS = 200_000_000

Outcome = Literal["optimal", "fits", "best found", "impossible", "not found"]


@dataclass(frozen=True)
class Solution:
    offsets: tuple[int, ...]
    height: int
    lower_bound: int
    outcome: Outcome


def lower_bound(problem: Problem) -> int:
    """The largest total in use at one time."""
    changes: Counter[int] = Counter()
    for block in problem.blocks:
        times = sorted({time for piece in block.pieces for time in (piece.lower, piece.upper)})
        for lower, upper in zip(times, times[1:]):
            used = end = 0
            for start, size in sorted((p.start, p.size) for p in block.pieces if p.lower <= lower < p.upper):
                used += max(0, start + size - max(start, end))
                end = max(end, start + size)
            changes[lower] += used
            changes[upper] -= used
    peak = total = 0
    for time in sorted(changes):
        total += changes[time]
        peak = max(peak, total)
    return peak


def _forbidden(block: Block, other: Block, offset: int, conflict: bool) -> Iterator[tuple[int, int]]:
    if conflict and block.size and other.size:
        yield offset - block.size, offset + other.size
    for a in block.pieces:
        for b in other.pieces:
            if a.size and b.size and max(a.lower, b.lower) < min(a.upper, b.upper):
                yield offset + b.start - a.start - a.size, offset + b.start + b.size - a.start


def solve(
    problem: Problem, *, capacity: int | None = None, steps: int | None = None, seconds: float | None = None
) -> Solution:
    blocks, conflicts = problem.blocks, {frozenset(pair) for pair in problem.conflicts}
    placed: dict[int, int] = {}
    for i in sorted(range(len(blocks)), key=lambda i: (blocks[i].pin is None, -blocks[i].size)):
        block, at = blocks[i], blocks[i].pin or 0
        for low, high, j in sorted(
            (*span, j) for j in placed for span in _forbidden(block, blocks[j], placed[j], {i, j} in conflicts)
        ):
            if low < at < high:
                if block.pin is not None:
                    raise ValueError(f"the pinned blocks {min(i, j)} and {max(i, j)} overlap")
                at = high + -high % block.alignment
        placed[i] = at
    height, bound = max((placed[i] + blocks[i].size for i in placed), default=0), lower_bound(problem)
    outcome: Outcome = "optimal" if height == bound else "best found"
    if capacity is not None:
        outcome = "fits" if height <= capacity else "impossible" if bound > capacity else "not found"
    return Solution(tuple(placed[i] for i in range(len(blocks))), height, bound, outcome)
