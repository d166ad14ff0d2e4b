"""When each buffer holds something that is still needed.

Time ticks once for each launch, and for each test of a branch or a loop, in the program's order. The arms of a
branch follow one another in it, so a buffer is idle during an arm that cannot need it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.plan.program import Buffer, Launch, Program, Switch, Task

Range = tuple[int, int]


@dataclass(frozen=True)
class Lifetimes:
    """`ranges` are half-open and in order. `users` are the numbers of the top-level tasks that use each buffer."""

    end: int
    spans: dict[Task, Range]
    ranges: dict[Buffer, list[Range]]
    users: dict[Buffer, list[int]]


def find_lifetimes(program: Program) -> Lifetimes:
    spans: dict[Task, Range] = {}
    uses: dict[int, dict[Buffer, list[int]]] = {}

    def number(tasks: Sequence[Task], time: int) -> int:
        uses[id(tasks)] = own = defaultdict[Buffer, list[int]](list)
        for index, task in enumerate(tasks):
            reads, writes = program.accesses(task)
            for buffer in reads | writes:
                own[buffer].append(index)
            start, time = time, time + 1
            for block in () if isinstance(task, Launch) else task.blocks:
                time = number(block, time) + 1
            spans[task] = start, time
        return time

    def during(buffer: Buffer, tasks: Sequence[Task], before: bool, after: bool) -> list[Range]:
        """Its ranges in a block, given whether it holds a value at the start, and is needed at the end."""
        if not tasks:
            return []
        start, end = spans[tasks[0]][0], spans[tasks[-1]][1]
        if not (indices := uses[id(tasks)].get(buffer)) or (before and after):
            return [(start, end)] * after
        first, last = tasks[indices[0]], tasks[indices[-1]]
        if first is last:
            middle = inside(buffer, first, before, after)
        else:
            between = spans[first][1], spans[last][0]
            middle = [*inside(buffer, first, before, True), between, *inside(buffer, last, True, after)]
        return [*[(start, spans[first][0])] * before, *middle, *[(spans[last][1], end)] * after]

    def inside(buffer: Buffer, task: Task, before: bool, after: bool) -> list[Range]:
        # What a loop carries or reads lives through all of it.
        if isinstance(task, Launch) or (before and after) or (not isinstance(task, Switch) and (before or after)):
            return [spans[task]]
        test = [(spans[task][0], spans[task][0] + 1)] * before
        return test + [found for block in task.blocks for found in during(buffer, block, before, after)]

    end = number(program.tasks, 0)
    users = dict(uses[id(program.tasks)])
    ranges = {buffer: _merge(during(buffer, program.tasks, False, False)) for buffer in users}
    return Lifetimes(end, spans, ranges, users)


def _merge(ranges: list[Range]) -> list[Range]:
    merged: list[Range] = []
    for start, end in (r for r in ranges if r[0] < r[1]):
        merged.append((merged.pop()[0] if merged and merged[-1][1] >= start else start, end))
    return merged
