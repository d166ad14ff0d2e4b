"""Which buffers may be in use at once on different streams, whatever their lifetimes say."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphkiln.plan.aliases import Storage
from graphkiln.plan.lifetimes import Lifetimes
from graphkiln.plan.packing import Block
from graphkiln.plan.streams import Streams


def clocks_of(users: Sequence[int], streams: Streams, strict: bool = False) -> tuple[list[int], list[int]]:
    """For each stream: how many of its tasks are done before any of these is, and how many once they all are.

    With `strict`, the first counts those that are done before any of these begins.
    """
    first = [
        min(streams.clocks[u][s] - (strict and streams.stream[u] == s) for u in users) for s in range(streams.count)
    ]
    last = [
        max((streams.clocks[u][s] for u in users if streams.stream[u] == s), default=0) for s in range(streams.count)
    ]
    return first, last


def users_of(storage: Storage, lifetimes: Lifetimes) -> list[int]:
    return [user for buffer in storage.offsets for user in lifetimes.users.get(buffer, ())]


def find_conflicts(
    storage: Sequence[Storage], blocks: Sequence[Block], lifetimes: Lifetimes, streams: Streams
) -> Iterator[tuple[int, int]]:
    """The pairs of which neither is certain to be done with before the other begins, unless their lifetimes say so."""
    if streams.count == 1 or not storage:
        return
    first, last = (np.array(x).T.copy() for x in zip(*(clocks_of(users_of(s, lifetimes), streams) for s in storage)))
    whole = (next((p for p in block.pieces if p.size == block.size), None) for block in blocks)
    lower, upper = np.array([(p.lower, p.upper) if p else (lifetimes.end, 0) for p in whole]).T.copy()
    for a in range(len(storage)):
        settled = (last[:, a, None] <= first[:, :a]).all(0) | (last[:, :a] <= first[:, a, None]).all(0)
        settled |= np.maximum(lower[:a], lower[a]) < np.minimum(upper[:a], upper[a])
        yield from ((b, a) for b in np.flatnonzero(~settled).tolist())
