"""Plan a list of buffers, or check a plan: read, solve each pool, and prove the result safe."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

from graphkiln.base.calls import explain_calls
from graphkiln.base.errors import InputError, OptionError, suggest
from graphkiln.tools.buffers.buffer import Buffer, Group
from graphkiln.tools.buffers.check import faults, peak, uses
from graphkiln.tools.buffers.columns import doubts, read_buffers, split_pools, with_plain_numbers
from graphkiln.tools.buffers.groups import Ids, alignment, find_groups, implied_pins
from graphkiln.tools.buffers.numbers import LIMIT
from graphkiln.tools.buffers.result import Arena, BufferPlan
from graphkiln.tools.buffers.table import Table, from_records, read_csv

Source = str | os.PathLike[str] | Iterable[Any]
Capacity = int | Mapping[str, int] | None

TIME_LIMIT = 5.0
_FAULTS_SHOWN, _BUFFERS_SHOWN = 10, 5


@explain_calls
def plan_buffers(
    source: Source,
    *,
    capacity: Capacity = None,
    time_limit: float = TIME_LIMIT,
    groups: Ids = (),
    tight_groups: Ids = (),
) -> BufferPlan:
    """Give each buffer an offset, so that bytes in use at the same time never overlap.

    `source` is the path of a CSV file, or mappings, dataclasses or named tuples with the same columns: `id`, `lower`,
    `upper`, `size` and the optional ones. The search stops at the lower bound, at a plan within `capacity` (bytes
    for every pool, or by pool), or after `time_limit` seconds. Each list of ids in `groups` lies side by side in its
    order, padded to each buffer's alignment; those in `tight_groups` have no padding.
    """
    if not isinstance(time_limit, Real) or not 0 <= float(time_limit) < math.inf:
        raise OptionError(f"the time limit must be a number of seconds, 0 or more, not {time_limit!r}")
    table, buffers, pools = _read(source)
    capacities = _capacities(capacity, pools)
    contiguous = find_groups(buffers, groups, tight_groups)
    pins = {buffer.id: buffer.pin for buffer in buffers if buffer.pin is not None}
    for group in contiguous:
        pins |= implied_pins(group)
    clashes = (fault for pool in pools.values() for fault in faults([x for x in pool if x.id in pins], pins))
    if found := _listed(clashes):
        raise InputError(
            f"{table.source}: the pinned offsets cannot all hold. Change them, or clear the 'offset' cells.{found}"
        )

    offsets: dict[str, int] = {}
    arenas = {}
    deadline = time.monotonic() + float(time_limit)
    # Small pools go first, and leave the time that they do not need to the large ones.
    for done, name in enumerate(sorted(pools, key=lambda name: len(pools[name]))):
        seconds = max(deadline - time.monotonic(), 0) / (len(pools) - done)
        own = [group for group in contiguous if group.members[0].pool == name]
        where = f"{table.source}, pool {name!r}" if name else table.source
        placed, arenas[name] = _plan_pool(where, pools[name], own, pins, capacities.get(name), seconds)
        offsets |= placed
    return _finish(table, buffers, pools, offsets, arenas)


def check_buffers(source: Source, *, capacity: Capacity = None) -> BufferPlan:
    """The plan that the `offset` column gives, if it is safe."""
    table, buffers, pools = _read(source)
    capacities = _capacities(capacity, pools)
    if "offset" not in table.headings:
        raise InputError(f"{table.source} has no 'offset' column, so there is no plan to check")
    offsets = {}
    for row, buffer in enumerate(buffers):
        if buffer.pin is None:
            raise table.error(row, f"{buffer.id!r} has no offset to check")
        offsets[buffer.id] = buffer.pin
    if found := _listed(fault for name, pool in pools.items() for fault in faults(pool, offsets, capacities.get(name))):
        raise InputError(f"{table.source}: the offsets are not valid.{found}")
    arenas = {
        name: Arena(len(pool), _height(pool, offsets), peak(pool)[0], capacities.get(name), "valid")
        for name, pool in pools.items()
    }
    return _finish(table, buffers, pools, offsets, arenas)


def _read(source: Source) -> tuple[Table, list[Buffer], dict[str, list[Buffer]]]:
    if not isinstance(source, os.PathLike | Iterable):
        raise InputError(f"the buffers must be the path of a CSV file, or records, not {type(source).__name__}")
    table = with_plain_numbers(read_csv(source) if isinstance(source, str | os.PathLike) else from_records(source))
    buffers = read_buffers(table)
    return table, buffers, split_pools(table, buffers)


def _capacities(capacity: Capacity, pools: Mapping[str, object]) -> dict[str, int]:
    if capacity is None:
        return {}
    given = {str(x): capacity[x] for x in capacity} if isinstance(capacity, Mapping) else dict.fromkeys(pools, capacity)
    for name, size in given.items():
        if name not in pools:
            raise OptionError(
                f"a capacity is given for {name!r}, which is not a pool. {suggest(name, filter(None, pools))}"
            )
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= int(size) < LIMIT:
            raise OptionError(f"the capacity must be a whole number of bytes, from 0 to 2^62, not {size!r}")
    return {name: int(size) for name, size in given.items()}


def _plan_pool(
    where: str,
    buffers: Sequence[Buffer],
    groups: Sequence[Group],
    pins: Mapping[str, int],
    capacity: int | None,
    seconds: float,
) -> tuple[dict[str, int], Arena]:
    from graphkiln.tools.buffers.blocks import pack  # it brings in LLVM, which checking does not need

    most = sum(x.size + x.alignment for x in buffers) + sum(map(alignment, groups))
    if most + max(pins.values(), default=0) >= LIMIT:
        raise InputError(f"{where}: the buffers add up to more than 2^62 bytes, which is the limit")
    bound, busiest = peak(buffers)
    impossible = f"{where}: proved impossible in {capacity} bytes"
    if capacity is not None:
        if bound > capacity:
            raise OptionError(f"{impossible}: {bound} bytes are in use at time {busiest}, by {_live(buffers, busiest)}")
        for buffer in buffers:
            if (end := pins.get(buffer.id, 0) + buffer.size) > capacity:
                raise OptionError(f"{impossible}: {buffer} cannot end before {end}")
    offsets, outcome = pack(buffers, groups, pins, capacity, seconds)
    if outcome == "impossible":
        raise OptionError(f"{impossible}: only {bound} are in use at once, but no placement fits. Raise the capacity.")
    if outcome == "not found":
        raise OptionError(
            f"{where}: a plan in {capacity} bytes was not found in time. One may exist, since the lower bound is "
            f"{bound}. Raise the time limit or the capacity."
        )
    if found := _listed(faults(buffers, offsets, capacity, groups)):
        raise AssertionError(f"the solver's plan is unsafe, which is a bug in graphkiln:{found}")
    return offsets, Arena(len(buffers), _height(buffers, offsets), bound, capacity, outcome)


def _finish(
    table: Table,
    buffers: Sequence[Buffer],
    pools: Mapping[str, Sequence[Buffer]],
    offsets: Mapping[str, int],
    arenas: Mapping[str, Arena],
) -> BufferPlan:
    by_id = MappingProxyType({buffer.id: offsets[buffer.id] for buffer in buffers})
    by_pool = MappingProxyType({name: arenas[name] for name in pools})
    return BufferPlan(by_id, by_pool, tuple(doubts(table, buffers)), table, pools)


def _height(buffers: Iterable[Buffer], offsets: Mapping[str, int]) -> int:
    return max(offsets[buffer.id] + buffer.size for buffer in buffers)


def _live(buffers: Iterable[Buffer], now: int) -> str:
    """The largest buffers in use."""
    live = sorted((first - last, str(x)) for lower, upper, first, last, x in uses(buffers) if lower <= now < upper)
    more = len(live) - _BUFFERS_SHOWN
    return ", ".join(name for _, name in live[:_BUFFERS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _listed(found: Iterator[str]) -> str:
    lines = list(islice(found, _FAULTS_SHOWN))
    return "".join(f"\n  {line}" for line in lines + ["and more"] * any(found))
