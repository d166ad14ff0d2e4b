"""An independent proof that a plan is safe. It runs on every plan.

It trusts only what the generated code will do: the addresses, each stream's tasks, and the waits. It uses no
lifetime, clock or alias that the planner worked out. Instead it runs the program on symbols, noting which buffer
each write leaves where, and then looks for races between the tasks that no chain of waits puts in order.
"""

from collections.abc import Iterator, Sequence
from functools import cache, reduce

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.plan.memory import Plan
from graphkiln.plan.program import STREAM_POOL, Buffer, Contiguous, Launch, Switch, Task, Traits, While, launches

_NOBODY, _SEVERAL = -1, -2


class UnsafePlanError(AssertionError):
    """The planner has made a mistake. No model and no option should be able to cause this."""


def check_plan(plan: Plan) -> None:
    """With symbolic sizes, the proof is made at several values of them, the extremes included."""
    sizes = [b.size for launch in launches(plan.program.tasks) for b in launch.arguments]
    symbols = sorted(sym.symbols(*sizes))
    choices = [(s.low or 0, 97 + 2 * n if s.high is None else sym.nominal(s.high)) for n, s in enumerate(symbols)]
    for picks in dict.fromkeys(tuple((mask >> n % 2) & 1 for n in range(len(symbols))) for mask in range(4)):
        values = {
            s.name: ends[1] if pick else min(max(ends[0], 1), ends[1]) for s, ends, pick in zip(symbols, choices, picks)
        }
        addresses = _Addresses(plan, values)
        _check_traits(plan, addresses, values)
        _simulate(plan, addresses)
        _check_races(plan, addresses)
    _check_edges(plan)


def _used(tasks: Sequence[Task]) -> Iterator[tuple[Buffer, bool, bool]]:
    """(buffer, whether it is written, whether that write is shared) for every use."""
    for task in tasks:
        if isinstance(task, Launch):
            yield from ((buffer, False, False) for buffer in task.reads)
            yield from ((buffer, True, buffer in task.shares) for buffer in task.writes)
        else:
            yield task.control, False, False
            for block in task.blocks:
                yield from _used(block)


class _Addresses:
    """`start` and `end` only rank the addresses, with each arena and each buffer outside them apart from the rest."""

    def __init__(self, plan: Plan, values: dict[str, int]) -> None:
        self.members = {group.whole: group.members for group in plan.program.groups}
        hosts = [place.base for place in plan.places.values() if isinstance(place.base, Buffer)]
        self.buffers = list(dict.fromkeys([*(use[0] for use in _used(plan.program.tasks)), *plan.places, *hosts]))
        self.buffers = [b for b in self.buffers if b.home != "weight"]
        self.number = {buffer: n for n, buffer in enumerate(self.buffers)}
        self.size = {buffer: max(sym.evaluate(buffer.size, values), 0) for buffer in self.buffers}
        landed: list[tuple[int, int]] = []
        for placement in plan.placements:
            start = max((landed[n][1] for n in placement.rests_on), default=0)
            start += -start % placement.alignment
            landed.append((start, start + max(sym.evaluate(placement.size, values), 0)))
        self.offset, self.base = dict[Buffer, int](), dict[Buffer, int]()
        for buffer in self.buffers:
            place = plan.places.get(buffer)
            _need(place is not None or buffer.home != "arena", f"{buffer.name} has no place")
            base = place.base if place else buffer
            self.offset[buffer] = at = sym.evaluate(place.offset, values) if place else 0
            if place and place.placement is not None:
                self.offset[buffer] = at = at + landed[place.placement][0]
            room = self.size[base] if isinstance(base, Buffer) else plan.pools[base].arena_bytes
            fits = at >= 0 and (room is None or at + self.size[buffer] <= room)
            _need(fits or not self.size[buffer], f"{buffer.name} lies outside its memory")
            self.base[buffer] = len(plan.pools) + self.number[base] if isinstance(base, Buffer) else base
        starts = [(self.base[b], self.offset[b]) for b in self.buffers]
        ends = [(self.base[b], self.offset[b] + self.size[b]) for b in self.buffers]
        rank = {address: n for n, address in enumerate(sorted({*starts, *ends}))}
        self.start, self.end = ([rank[address] for address in each] for each in (starts, ends))
        self.stretches, self.span = len(rank), list(map(slice, self.start, self.end))
        # How many leaves lie on each stretch between two addresses.
        self.crowd = np.zeros(self.stretches, np.int64)
        for buffer, span in zip(self.buffers, self.span):
            self.crowd[span] += buffer not in self.members

    def parts(self, buffer: Buffer) -> list[int]:
        if buffer in self.members:
            return [part for member in self.members[buffer] for part in self.parts(member)]
        return [self.number[buffer]] if buffer in self.number else []

    def overlap(self, a: int, b: int) -> bool:
        return a != b and max(self.start[a], self.start[b]) < min(self.end[a], self.end[b])


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise UnsafePlanError(problem)


def _check_traits(plan: Plan, addresses: _Addresses, values: dict[str, int]) -> None:
    # For each buffer in a group, the groups that are tied to it through shared members.
    tied: dict[Buffer, frozenset[Contiguous]] = {}
    for group in (group for group in plan.program.groups if addresses.parts(group.whole)):
        _need(group.whole in addresses.base, f"nothing lies in {group.whole.name}")
        origin = addresses.base[group.whole], addresses.offset[group.whole]
        for member, offset in zip(group.members, group.offsets):
            there = (addresses.base[member], addresses.offset[member] - sym.evaluate(offset, values)) == origin
            _need(there, f"{member.name} is not at its place in {group.whole.name}")
        block = frozenset([group]).union(*{tied.get(buffer, ()) for buffer in (group.whole, *group.members)})
        tied |= {buffer: block for each in block for buffer in (each.whole, *each.members)}

    @cache
    def fellowship(block: frozenset[Contiguous]) -> tuple[set[Buffer], set[Traits]]:
        fellows = {fellow for group in block for fellow in (group.whole, *group.members)}
        return fellows, set(map(plan.program.traits_of, fellows))

    for buffer, place in plan.places.items():
        traits, at, block = plan.program.traits_of(buffer), addresses.offset[buffer], tied.get(buffer, frozenset())
        fellows, theirs = fellowship(block)
        if isinstance(place.base, int):
            pool = plan.pools[place.base]
            wanted = {own.pool for own in (traits, *theirs)} - {"main"} or {"main"}
            in_a_part = wanted == {"main"} and pool.name.startswith(STREAM_POOL)
            _need(wanted == {pool.name} or in_a_part, f"{buffer.name} is in the wrong pool")
            aligned = at % traits.alignment == 0 and pool.alignment % traits.alignment == 0
            # A tight group, or a fellow's pin, decides where a member lies.
            tight = (offset % traits.alignment != 0 for group in block for offset in group.offsets)
            _need(aligned or any(tight) or any(own.pin is not None for own in theirs), f"{buffer.name} is not aligned")
        else:
            _need(traits.pool == "main" and traits.pin is None, f"{buffer.name} is outside its pool")
            lent = place.base.home == "output" and (plan.borrows_outputs or place.base in fellows)
            lent |= place.base.home == "input" and place.base.number in plan.donated
            _need(lent, f"{buffer.name} lies in memory that was not lent")
        _need(traits.pin in (None, at), f"{buffer.name} is not at its pin")
        for part in addresses.parts(buffer) if traits.sharing != "reusable" else ():
            _need((addresses.crowd[addresses.span[part]] == 1).all(), f"{buffer.name} must not share its bytes")


def _simulate(plan: Plan, addresses: _Addresses) -> None:
    """No buffer is read after another has been written over it, on any path.

    The state is the leaf that was last written to each stretch of addresses.
    """
    openers: dict[int, Launch] = {}
    fresh = np.full(addresses.stretches, _NOBODY)

    def read(buffer: Buffer, owners: Array) -> None:
        for part in addresses.parts(buffer):
            intact = {part, _NOBODY}.issuperset(owners[addresses.span[part]].tolist())
            _need(intact, f"{buffer.name} is overwritten while it is alive")

    def launch(task: Launch, owners: Array) -> None:
        for buffer in task.reads:
            read(buffer, owners)
        used = [(buffer, part) for buffer in (*task.reads, *task.writes) for part in addresses.parts(buffer)]
        for buffer in task.writes:
            for part in addresses.parts(buffer):
                for other in (other for other, n in used if addresses.overlap(part, n)):
                    exact = addresses.start[part] == addresses.start[addresses.number[other]]
                    _need(
                        exact and (buffer, other) in task.in_place, f"{buffer.name} overlaps {other.name} in one launch"
                    )
                # Those who share a buffer add to what the first of them wrote.
                if buffer in task.shares and openers.setdefault(part, task) is not task:
                    read(addresses.buffers[part], owners)
                owners[addresses.span[part]] = part

    @cache
    def left_by(loop: While) -> Array:
        return run(loop.body, fresh.copy())

    def run(tasks: Sequence[Task], owners: Array) -> Array:
        for task in tasks:
            if isinstance(task, Launch):
                launch(task, owners)
                continue
            read(task.control, owners)
            if isinstance(task, Switch):
                owners = reduce(_either, [run(block, owners.copy()) for block in task.blocks])
                continue
            # A trip starts from what came before the loop, or from what the last trip left.
            owners = _either(owners, left_by(task))
            run(task.body, owners.copy())
            read(task.control, owners)
        return owners

    owners = run(plan.program.tasks, fresh.copy())
    for buffer in (buffer for buffer in addresses.buffers if buffer.home in ("output", "variable")):
        read(buffer, owners)


def _either(a: Array, b: Array) -> Array:
    return np.where((a == b) | (b == _NOBODY), a, np.where(a == _NOBODY, b, _SEVERAL))


def _check_races(plan: Plan, addresses: _Addresses) -> None:
    """Two tasks that touch the same bytes, one of them to write, are ordered by a stream or by waits."""
    streams = plan.streams
    if len(set(streams.stream)) < 2:
        return
    count = max(streams.stream) + 1
    # For each stretch of addresses and each stream: the last task that read it, wrote it, or shared in `sharer`.
    read, written, shared = (np.zeros((addresses.stretches, count), np.int64) for _ in range(3))
    sharer = np.full(addresses.stretches, _NOBODY)
    for n, (task, stream, clock) in enumerate(zip(plan.program.tasks, streams.stream, _clocks(plan))):
        for buffer, writes, shares in _used([task]):
            for part in addresses.parts(buffer):
                span = addresses.span[part]
                if shares and (stale := sharer[span] != part).any():
                    written[span] = np.maximum(written[span], shared[span] * stale[:, None])
                    sharer[span] = part
                rivals = [written, *[read] * writes, *[shared] * (not shares)]
                ordered = all((last[span] <= clock).all() for last in rivals)
                _need(ordered, f"task {n} races with another for {addresses.buffers[part].name}")
                (shared if shares else written if writes else read)[span, stream] = clock[stream]


def _check_edges(plan: Plan) -> None:
    """Each edge of the program is kept by a stream or by a chain of waits."""
    clocks = _clocks(plan) if plan.program.edges else []
    for earlier, later in plan.program.edges:
        stream = plan.streams.stream[earlier]
        _need(clocks[earlier][stream] <= clocks[later][stream], f"task {later} does not wait for task {earlier}")


def _clocks(plan: Plan) -> list[Array]:
    """For each task: how many tasks of every stream are done once it is."""
    count, clocks = max(plan.streams.stream) + 1, []
    done = [[np.zeros(count, np.int64)] for _ in range(count)]
    for n, (stream, waits) in enumerate(zip(plan.streams.stream, plan.streams.waits)):
        for other, until in waits:
            _need(0 <= other < count and 0 < until < len(done[other]), f"task {n} waits for a task that comes after it")
        clock = np.max([done[stream][-1], *(done[other][until] for other, until in waits)], 0)
        clock[stream] += 1
        done[stream].append(clock)
        clocks.append(clock)
    return clocks
