"""Whether offsets are safe. It works from the user's own description, and shares no logic with the solver."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from graphkiln.tools.buffers.buffer import Buffer, Group

# A buffer uses its bytes [first, last) during [lower, upper): lower, upper, first, last, buffer.
Use = tuple[int, int, int, int, Buffer]


def uses(buffers: Iterable[Buffer]) -> list[Use]:
    """Those of one buffer never overlap in time, and none is empty."""
    found: list[Use] = []
    for buffer in buffers:
        time = buffer.lower
        for gap in buffer.gaps:
            found += (time, gap.lower, 0, buffer.size, buffer), (*gap, buffer)
            time = gap.upper
        found.append((time, buffer.upper, 0, buffer.size, buffer))
    return [use for use in found if use[0] < use[1] and use[2] < use[3]]


def peak(buffers: Iterable[Buffer]) -> tuple[int, int]:
    """The most bytes in use at once, and the first time that they are."""
    change: defaultdict[int, int] = defaultdict(int)
    for lower, upper, first, last, _ in uses(buffers):
        change[lower] += last - first
        change[upper] -= last - first
    times = sorted(change)
    return max(zip(accumulate(change[time] for time in times), times), key=lambda load: load[0], default=(0, 0))


def faults(
    buffers: Sequence[Buffer], offsets: Mapping[str, int], capacity: int | None = None, groups: Iterable[Group] = ()
) -> Iterator[str]:
    """What is wrong with the offsets of one pool: nothing if they are safe, or else at least one thing."""
    for buffer in buffers:
        offset = offsets[buffer.id]
        if offset < 0 or buffer.pin not in (None, offset):
            yield f"{buffer} may not lie at offset {offset}"
        if offset % buffer.alignment:
            yield f"{buffer} is at offset {offset}, which is not a multiple of its alignment, {buffer.alignment}"
        if capacity is not None and offset + buffer.size > capacity:
            yield f"{buffer} ends at {offset + buffer.size}, beyond the capacity of {capacity} bytes"
    for group in groups:
        for before, after in pairwise(group.members):
            padding = offsets[after.id] - offsets[before.id] - before.size
            if not 0 <= padding < (1 if group.tight else after.alignment):
                yield f"{after} does not follow {before}, as their group requires"
    yield from _overlaps(uses(buffers), offsets)


def _overlaps(spans: Sequence[Use], offsets: Mapping[str, int]) -> Iterator[str]:
    """Sweep through time with the live ranges sorted. They are disjoint, so only one can be the first in the way."""
    count = len(spans)
    times = [span[1] for span in spans] + [span[0] for span in spans]
    bottoms = [offsets[span[4].id] + span[2] for span in spans]
    tops = [offsets[span[4].id] + span[3] for span in spans]
    live_bottoms: list[int] = []
    live: list[int] = []
    # The sort is stable, so at any one time the ends come before the starts.
    for event in sorted(range(2 * count), key=times.__getitem__):
        n = event % count
        above = bisect_left(live_bottoms, tops[n])
        below = live[above - 1] if above else None
        if event < count:
            if below == n:  # else it was refused
                del live_bottoms[above - 1], live[above - 1]
        elif below is not None and tops[below] > bottoms[n]:
            shared = f"[{max(bottoms[n], bottoms[below])}, {min(tops[n], tops[below])})"
            yield f"{spans[below][4]} and {spans[n][4]} overlap: both use bytes {shared} at time {times[event]}"
        else:
            live_bottoms.insert(above, bottoms[n])
            live.insert(above, n)
