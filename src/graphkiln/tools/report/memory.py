"""Where and when each temporary lies, at given sizes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.format.description import BufferReport, Variant
from graphkiln.runtime.core.shape_plan import stack


class _Box(NamedTuple):
    """A buffer's bytes, and the half-open ranges of steps for which it holds them."""

    offset: int
    size: int
    spans: list[tuple[int, int]]


def at_sizes(x: sym.Dim, sizes: Mapping[str, int]) -> sym.Dim:
    """Its value, unless it needs a size that only a run can tell."""
    return max(int(sym.evaluate(x, sizes)), 0) if _known([x], sizes) else x


def figure(x: sym.Dim, sizes: Mapping[str, int]) -> int | str:
    return value if isinstance(value := at_sizes(x, sizes), int) else str(value)


def map_memory(variant: Variant, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """A map of each pool, and of each input or output that holds temporaries. One that lacks sizes has no arena."""
    pools = {pool.name: (number, pool) for number, pool in enumerate(variant.memory.pools)}
    homes: dict[str, list[BufferReport]] = {name: [] for name in pools}
    for row in variant.buffers:
        homes.setdefault(row.memory, []).append(row)
    maps = []
    for name, rows in homes.items():
        number, pool = pools.get(name, (-1, None))
        placed = [placement.size for placement in variant.placements if placement.pool == number]
        own: dict[str, Any] = {"name": name, "lent": pool is None, "arena": None, "bound": None}
        own["buffers"] = buffers = [_described(row, sizes) for row in rows]
        if _known([*placed, *(x for row in rows for x in (row.offset, row.size))], sizes):
            starts: dict[int, int] = {}
            height = stack(variant, number, sizes, starts)
            boxes = [_box(row, sizes, starts) for row in rows]
            for buffer, box in zip(buffers, boxes):
                buffer |= box._asdict()
            own["live"] = live = _live_bytes(boxes)
            if pool and pool.arena_bytes is not None:
                own |= {"arena": pool.arena_bytes, "bound": pool.lower_bound_bytes}
                own["atUpperBounds"] = any(sym.symbols(row.size) for row in rows)
            else:
                own["arena"] = max([height, *(box.offset + box.size for box in boxes)])
                own["bound"] = max((amount for _, amount in live), default=0)
        if rows:
            maps.append(own)
    return maps


def _known(dims: Sequence[sym.Dim], sizes: Mapping[str, int]) -> bool:
    return all(symbol.name in sizes for symbol in sym.symbols(*dims))


def _described(row: BufferReport, sizes: Mapping[str, int]) -> dict[str, Any]:
    users = {"writers": row.writers, "readers": row.readers}
    return {"name": row.name, "size": figure(row.size, sizes), "note": row.note, "spans": [], **users}


def _box(row: BufferReport, sizes: Mapping[str, int], starts: Mapping[int, int]) -> _Box:
    offset = int(sym.evaluate(row.offset, sizes)) + (0 if row.placement is None else starts[row.placement])
    ends = [row.first_step, *(step for idle in row.idle for step in idle), row.last_step + 1]
    spans = [(start, end) for start, end in zip(ends[::2], ends[1::2]) if start < end]
    return _Box(offset, max(int(sym.evaluate(row.size, sizes)), 0), spans)


def _live_bytes(boxes: Sequence[_Box]) -> list[tuple[int, int]]:
    """The bytes in use from each step at which they change. Those that a result shares with its operand count once."""
    edges = sorted({edge for box in boxes for edge in (box.offset, box.offset + box.size)})
    ranks, changes = {edge: n for n, edge in enumerate(edges)}, defaultdict[int, list[tuple[slice, int]]](list)
    for box in boxes:
        for start, end in box.spans:
            covered = slice(ranks[box.offset], ranks[box.offset + box.size])
            changes[start].append((covered, 1))
            changes[end].append((covered, -1))
    widths = np.diff(np.array(edges, np.float64))
    users, live = np.zeros(len(widths), np.int32), []
    for step in sorted(changes):
        for covered, change in changes[step]:
            users[covered] += change
        live.append((step, int(widths.sum(where=users > 0))))
    return live
