"""Which tasks must precede which, and a search for the order with the lowest peak of memory."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TypeAlias

from graphkiln import symbolic as sym
from graphkiln.plan.program import Buffer, Launch, Program, launches

# The ready tasks that each partial order tries, earliest first.
_CHOICES = 12


def dependencies(program: Program) -> list[set[int]]:
    """For each task, the earlier ones that write what it uses, read what it writes, or have an edge to it."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    found, shared = [], list[set[Buffer]]()
    for number, task in enumerate(program.tasks):
        reads, writes = program.accesses(task)
        shares = {leaf for b in task.shares for leaf in program.leaves(b)} if isinstance(task, Launch) else set()
        shared.append(shares)
        before = {n for buffer in reads for n in writers[buffer]}
        for buffer in writes:
            before.update(readers[buffer])
            if buffer in shares:
                before.update(n for n in writers[buffer] if buffer not in shared[n])
                writers[buffer].append(number)
            else:
                before.update(writers[buffer])
                writers[buffer], readers[buffer] = [number], []
        for buffer in reads:
            readers[buffer].append(number)
        found.append(before - {number})
    for earlier, later in program.edges:
        found[later].add(earlier)
    return found


def order_effects(program: Program) -> Program:
    """Add the edges that keep every task on its side of each measure, and the collectives in one order on all ranks."""
    edges, since_measure, measure, collective = set(program.edges), list[int](), list[int](), list[int]()
    for number, task in enumerate(program.tasks):
        roles, before = {launch.role for launch in launches([task])}, measure
        since_measure.append(number)
        if "measure" in roles:
            before, since_measure, measure = since_measure[:-1], [number], [number]
        if "collective" in roles:
            before, collective = before + collective, [number]
        edges.update((earlier, number) for earlier in before)
    return replace(program, edges=frozenset(edges))


# Tasks from the newest back.
_Trail: TypeAlias = "tuple[int, _Trail] | None"


@dataclass(eq=False, slots=True)
class _Prefix:
    """The start of an order. `done` has a bit for each task in it. `ready` is its parent's until it joins the beam."""

    peak: int
    live: int
    done: int
    ready: list[int]
    last: _Trail = None


def reorder(program: Program, steps: int) -> Program:
    """The program in an order with a lower peak, if a beam search of about this many steps finds one."""
    count = len(program.tasks)
    if not (width := steps // max(4 * count, 1)):
        return program
    before = dependencies(program)
    needs, followers = [sum(1 << n for n in earlier) for earlier in before], [list[int]() for _ in before]
    for number, earlier in enumerate(before):
        for n in earlier:
            followers[n].append(number)
    used = [[b for b in reads | writes if b.home == "arena"] for reads, writes in map(program.accesses, program.tasks)]
    users: dict[Buffer, int] = defaultdict(int)
    for number, buffers in enumerate(used):
        for buffer in buffers:
            users[buffer] |= 1 << number
    sizes = {buffer: sym.nominal(buffer.size) for buffer in users}

    def extend(prefix: _Prefix, number: int) -> _Prefix:
        done, task = prefix.done | 1 << number, program.tasks[number]
        born = sum(sizes[b] for b in used[number] if not users[b] & prefix.done)
        dead = [b for b in used[number] if users[b] & done == users[b]]
        pairs = task.in_place if isinstance(task, Launch) else ()
        saved = max((sizes[old] for new, old in pairs if old in dead and new in sizes), default=0)
        live, trail = prefix.live + born, (number, prefix.last)
        return _Prefix(max(prefix.peak, live - saved), live - sum(sizes[b] for b in dead), done, prefix.ready, trail)

    def update_ready(prefix: _Prefix) -> None:
        assert prefix.last
        number, done = prefix.last[0], prefix.done
        prefix.ready = prefix.ready + [n for n in followers[number] if needs[n] & done == needs[n]]
        prefix.ready.remove(number)
        prefix.ready.sort()

    given = start = _Prefix(0, 0, 0, [n for n in range(count) if not needs[n]])
    for number in range(count):
        given = extend(given, number)
    beam = [start]
    for _ in range(count):
        best: dict[int, _Prefix] = {}
        for longer in (extend(prefix, number) for prefix in beam for number in prefix.ready[:_CHOICES]):
            if longer.peak < best.get(longer.done, given).peak:
                best[longer.done] = longer
        # Among equals, keep to the given order, in which a kernel follows those whose results are still in cache.
        beam = sorted(best.values(), key=lambda prefix: (prefix.peak, prefix.live, prefix.done))[:width]
        beam += [p for p in [min(best.values(), key=lambda prefix: prefix.done, default=None)] if p and p not in beam]
        if not beam:
            return program
        for prefix in beam:
            update_ready(prefix)
    order, link = [], beam[0].last
    while link:
        order.append(link[0])
        link = link[1]
    return program.in_order(reversed(order))
