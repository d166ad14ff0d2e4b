"""One arena for all of a program's temporaries, planned from their lifetimes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln import symbolic as sym
from graphkiln.format import abi
from graphkiln.format.description import Memory, Placement
from graphkiln.plan.program import Buffer, Launch, Program, Switch, Task


@dataclass(frozen=True)
class Plan:
    """A buffer's place is its offset, or, if the arena is laid out at entry, its number among the placements."""

    program: Program
    places: dict[Buffer, int]
    placements: tuple[Placement, ...]
    memory: Memory


def assign_memory(program: Program, reuse: bool) -> Plan:
    spans: dict[Buffer, list[int]] = {}
    end = _lifetimes(program.tasks, 0, spans)
    bounded = all(math.isfinite(sym.bounds(buffer.size)[1]) for buffer in spans)
    sizes = {b: max(int(sym.bounds(b.size)[1]) if bounded else sym.nominal(b.size), 1) for b in spans}
    offsets: dict[Buffer, int] = {}

    def meets(a: Buffer, b: Buffer) -> bool:
        return not reuse or (spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1])

    for buffer in sorted(spans, key=lambda b: -sizes[b]):
        at = 0
        for other in sorted((other for other in offsets if meets(buffer, other)), key=offsets.__getitem__):
            if at + sizes[buffer] > offsets[other]:
                top = offsets[other] + sizes[other]
                at = max(at, top + -top % abi.ALIGNMENT)
        offsets[buffer] = at
    weight_bytes = sum(weight.nbytes for weight in program.weights)
    if bounded:
        bound = max((sum(sizes[b] for b, (s, e) in spans.items() if s <= t <= e) for t in range(end)), default=0)
        return Plan(
            program, offsets, (), Memory(max((offsets[b] + sizes[b] for b in spans), default=0), bound, weight_bytes)
        )
    order = sorted(spans, key=offsets.__getitem__)
    placements = tuple(Placement(b.size, tuple(n for n in range(i) if meets(b, order[n]))) for i, b in enumerate(order))
    return Plan(program, {b: n for n, b in enumerate(order)}, placements, Memory(None, None, weight_bytes))


def _lifetimes(tasks: Sequence[Task], time: int, spans: dict[Buffer, list[int]]) -> int:
    for task in tasks:
        used = (
            task.arguments if isinstance(task, Launch) else [task.selector if isinstance(task, Switch) else task.flag]
        )
        for buffer in (buffer for buffer in used if buffer.home == "arena"):
            spans.setdefault(buffer, [time, time])[1] = time
        start, time = time, time + 1
        if isinstance(task, Switch):
            for arm in task.arms:
                time = _lifetimes(arm, time, spans)
        elif not isinstance(task, Launch):
            time = _lifetimes(task.body, time, spans)
            for span in spans.values():
                if span[0] < start <= span[1]:
                    span[1] = time - 1
    return time
