"""What a plan comes to, for `model.memory` and `inspect --memory`."""

from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from graphkiln.format.description import BufferReport, Memory
from graphkiln.plan.memory import Plan
from graphkiln.plan.program import Buffer, is_bounded, launches, planned_size


def summarise_memory(plan: Plan) -> Memory:
    weights = sum(weight.nbytes for weight in plan.program.weights)
    if plan.arena_bytes is None:
        return Memory(None, None, weights, None, plan.pools)
    buffers = (b for b in plan.lifetimes.ranges if b.home == "arena" and is_bounded(b.size))
    unshared = sum(planned_size(b.size) + -planned_size(b.size) % plan.program.traits_of(b).alignment for b in buffers)
    return Memory(
        plan.arena_bytes, sum(pool.lower_bound_bytes or 0 for pool in plan.pools), weights, unshared, plan.pools
    )


def alive_at_the_peak(plan: Plan) -> list[tuple[str, int]]:
    """(name, bytes) of the arena's buffers at the moment when they come to the most, largest first."""
    ranges, load = plan.lifetimes.ranges, np.zeros(plan.lifetimes.end + 1, np.int64)
    owned = [(b, s) for s in plan.storage if not s.host for b in s.offsets if b in ranges]
    # A result in place takes over its operand's bytes once its launch has run.
    spans = [
        (b, start + (b in s.overwrites and n == 0), end) for b, s in owned for n, (start, end) in enumerate(ranges[b])
    ]
    private = {b for s in plan.storage if s.is_private(plan.program) for b in s.offsets}
    spans = list(dict.fromkeys((b, 0, len(load)) if b in private else (b, start, end) for b, start, end in spans))
    for buffer, start, end in spans:
        load[start:end] += planned_size(buffer.size)
    peak = load.argmax()
    return sorted(
        ((b.name, planned_size(b.size)) for b, start, end in spans if start <= peak < end), key=lambda x: -x[1]
    )


def name_buffers(plan: Plan) -> dict[Buffer, str]:
    """A name for each buffer that no other temporary has, or no other weight.

    A buffer is called after a node, and a node may fill several. The last has its result, and keeps the plain name.
    """
    used = [buffer for launch in launches(plan.program.tasks) for buffer in launch.arguments]
    grouped = [buffer for group in plan.program.groups for buffer in (*group.members, group.whole)]
    buffers = dict.fromkeys([*used, *grouped, *(buffer for storage in plan.storage for buffer in storage.offsets)])
    last, counts, names = {(b.home, b.name): b for b in buffers}, Counter[str](), {}
    for buffer in buffers:
        name = buffer.name
        while buffer.home in ("arena", "weight") and last.setdefault((buffer.home, name), buffer) is not buffer:
            counts[buffer.name] += 1
            name = f"{buffer.name} ({counts[buffer.name]})"
        names[buffer] = name
    return names


def list_buffers(plan: Plan) -> tuple[BufferReport, ...]:
    names = name_buffers(plan)
    ticks = [plan.lifetimes.spans[launch][0] for launch in launches(plan.program.tasks)]
    wholes = {member: names[group.whole] for group in plan.program.groups for member in group.members}
    readers, writers = defaultdict[Buffer, list[int]](list), defaultdict[Buffer, list[int]](list)
    for number, launch in enumerate(launches(plan.program.tasks)):
        for users, used in zip((readers, writers), plan.program.accesses(launch)):
            for buffer in used:
                users[buffer].append(number)
    rows = []
    for storage in plan.storage:
        for buffer in (b for b in storage.offsets if b in plan.lifetimes.ranges and b.home == "arena"):
            place, traits, ranges = plan.places[buffer], plan.program.traits_of(buffer), plan.lifetimes.ranges[buffer]
            notes = [f"in place of {names[storage.overwrites[buffer]]}"] if buffer in storage.overwrites else []
            notes += [f"part of {wholes[buffer]}"] if buffer in wholes else []
            notes += {"private": ["not reused: private"], "kept": ["not reused: kept between runs"]}.get(
                traits.sharing, []
            )
            if traits.sharing == "reusable" and storage.is_private(plan.program):
                notes.append("not reused: grouped with a private buffer")
            notes += ["pinned"] * (traits.pin is not None) + ["cleared at the start"] * traits.zeroed
            streams = sorted({plan.streams.stream[user] for user in plan.lifetimes.users[buffer]})
            notes += ["reused only after events from each of its streams"] * (len(streams) > 1)
            where = f"{place.base.home} {place.base.name}" if isinstance(place.base, Buffer) else storage.pool
            spans = [(bisect_left(ticks, start), bisect_left(ticks, end)) for start, end in ranges]
            row = BufferReport(
                name=names[buffer],
                memory=where,
                offset=place.offset,
                size=buffer.size,
                first_step=spans[0][0],
                last_step=spans[-1][1] - 1,
                streams=tuple(streams),
                note="; ".join(notes),
                placement=place.placement,
                writers=tuple(writers[buffer]),
                readers=tuple(readers[buffer]),
                idle=tuple((end, start) for (_, end), (start, _) in pairwise(spans) if end < start),
            )
            rows.append(row)
    return tuple(sorted(rows, key=lambda row: row.first_step))
