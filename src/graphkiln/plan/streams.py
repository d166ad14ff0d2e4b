"""Dealing independent tasks to streams, and the events that keep the others in order."""

from dataclasses import dataclass

from graphkiln import symbolic as sym
from graphkiln.plan.ordering import dependencies
from graphkiln.plan.program import Program, Task, launches

# In nanoseconds on one core, roughly: only the ratios matter.
_FLOP, _BYTE, _LAUNCH, _EVENT = 0.012, 0.04, 500, 2000


@dataclass(frozen=True)
class Streams:
    """By the number of each task of the program.

    A wait (stream, count) holds a task back until that stream has finished so many tasks. A clock says, for each
    stream, how many of its tasks are certain to have finished when this task has.
    """

    count: int
    stream: tuple[int, ...]
    waits: tuple[tuple[tuple[int, int], ...], ...]
    clocks: tuple[tuple[int, ...], ...]

    def precedes(self, a: int, b: int) -> bool:
        """Whether task `a` is, or is certain to finish before, task `b`."""
        return self.clocks[a][self.stream[a]] <= self.clocks[b][self.stream[a]]


def assign_streams(program: Program, most: int) -> Streams:
    """Each task goes, in order, to the stream on which it could start first."""
    before = dependencies(program) if most > 1 else [set() for _ in program.tasks]
    stream, ends, free = list[int](), list[float](), [0.0] * most
    for task, earlier in zip(program.tasks, before):
        starts = [max([free[s], *(ends[n] + _EVENT * (stream[n] != s) for n in earlier)]) for s in range(most)]
        stream.append(chosen := starts.index(min(starts)))
        free[chosen] = starts[chosen] + _duration(task)
        ends.append(free[chosen])
    count = max(stream, default=0) + 1

    waits, clocks, latest = [], list[tuple[int, ...]](), [(0,) * count] * count
    for own, earlier in zip(stream, before):
        clock, needed = latest[own], []
        # Newest first: waiting for a task makes a wait for anything before it redundant.
        for n in sorted(earlier, reverse=True):
            if clock[stream[n]] < clocks[n][stream[n]]:
                needed.append((stream[n], clocks[n][stream[n]]))
                clock = tuple(map(max, clock, clocks[n]))
        latest[own] = tuple(ticks + (s == own) for s, ticks in enumerate(clock))
        clocks.append(latest[own])
        waits.append(tuple(needed))
    return Streams(count, tuple(stream), tuple(waits), tuple(clocks))


def _duration(task: Task) -> float:
    works = (launch.work for launch in launches([task]))
    return sum(_LAUNCH + max(_FLOP * sym.nominal(w.flops), _BYTE * sym.nominal(w.bytes_moved)) for w in works)
