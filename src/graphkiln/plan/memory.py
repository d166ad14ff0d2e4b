"""Giving every buffer its place: an offset in the arena of its pool, or in memory that the caller lends."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.errors import OptionError
from graphkiln.format import abi
from graphkiln.format.description import Placement, Pool
from graphkiln.ops.dynamic import is_measured
from graphkiln.plan import packing
from graphkiln.plan.aliases import Storage, find_storage
from graphkiln.plan.lifetimes import Lifetimes, find_lifetimes
from graphkiln.plan.options import Options
from graphkiln.plan.packing import Block, Piece, Problem
from graphkiln.plan.program import KEPT_POOL, MAIN_POOL, STREAM_POOL, Buffer, Program, launches
from graphkiln.plan.streams import Streams
from graphkiln.symbolic import Dim

# The search gets steps in proportion to the bytes at stake: alignment often keeps a small arena from its bound.
_FEWEST_STEPS, _STEPS_PER_BYTE = 200_000, 200
_MOST_CONFLICTS = 200_000


@dataclass(frozen=True)
class Place:
    """An offset from the start of a pool's arena (by its number), or of an input or output.

    In an arena that is laid out at entry, it counts from where the numbered placement lands.
    """

    base: int | Buffer
    offset: Dim
    placement: int | None = None


@dataclass(frozen=True)
class Plan:
    program: Program
    streams: Streams
    lifetimes: Lifetimes
    storage: tuple[Storage, ...]
    places: dict[Buffer, Place]
    pools: tuple[Pool, ...]
    placements: tuple[Placement, ...]
    donated: tuple[int, ...]
    borrows_outputs: bool

    @property
    def arena_bytes(self) -> int | None:
        sizes = [pool.arena_bytes for pool in self.pools]
        return None if None in sizes else sum(size or 0 for size in sizes)


def is_bounded(size: Dim) -> bool:
    return math.isfinite(sym.bounds(size)[1])


def planned_size(size: Dim) -> int:
    """The most that it can be. If nothing bounds it, a likely value, which decides only what lies above what."""
    return max(int(sym.bounds(size)[1]) if is_bounded(size) else sym.nominal(size), 0)


def assign_memory(program: Program, streams: Streams, options: Options) -> Plan:
    lifetimes = find_lifetimes(program)
    for buffer in lifetimes.users:
        if (size := int(max(sym.bounds(buffer.size)[0], 0))) > limits.TENSOR_BYTES:
            raise limits.exceeded(
                f"the tensor {buffer.name!r} would take {size:,} bytes of memory", limits.TENSOR_BYTES
            )
    storage = find_storage(program, lifetimes, streams)
    if sum(planned_size(s.size) for s in storage) > limits.ARENA_BYTES:
        largest = max(storage, key=lambda s: planned_size(s.size))
        raise OptionError(
            f"{next(iter(largest.offsets)).name!r} can take {planned_size(largest.size):,} bytes: too many. "
            "Give smaller bounds with dims=, or none."
        )
    _lend(storage, program, lifetimes, streams, options)
    places = {b: Place(s.host, at) for s in storage if s.host for b, at in s.offsets.items() if b is not s.host}
    pools, placements = list[Pool](), list[Placement]()
    _separate_streams(storage, program, lifetimes, streams)
    pooled: dict[str, list[Storage]] = {MAIN_POOL: []}
    for s in storage:
        pooled.setdefault(s.pool, []).extend(() if s.host else [s])
    for name, own in pooled.items():
        bounded, number = all(is_bounded(s.size) for s in own), len(pools)
        if not bounded and (name == KEPT_POOL or any(s.pin is not None for s in own)):
            raise OptionError("a buffer can be pinned or kept only if every size is bounded. Give bounds with dims=.")
        blocks = tuple(_block(s, program, lifetimes, bounded) for s in own)
        problem = Problem(blocks, tuple(_conflicts(own, blocks, lifetimes, streams)))
        solution = _solve(problem, own)
        if bounded:
            starts = [Place(number, offset) for offset in solution.offsets]
        else:
            order, below = _stack(problem, solution.offsets)
            first, rank = len(placements), {block: n for n, block in enumerate(order)}
            starts = [Place(number, 0, first + rank[block]) for block in range(len(own))]
            for block, under in zip(order, below):
                placements.append(
                    Placement(own[block].size, own[block].alignment, number, tuple(first + n for n in under))
                )
        for s, start in zip(own, starts):
            places |= {buffer: replace(start, offset=start.offset + at) for buffer, at in s.offsets.items()}
        height, bound = (solution.height, packing.lower_bound(problem)) if bounded else (None, None)
        pools.append(Pool(name, height, bound, math.lcm(*(s.alignment for s in own))))
    lent = tuple(options.donated), options.borrow_outputs
    return Plan(program, streams, lifetimes, tuple(storage), places, tuple(pools), tuple(placements), *lent)


def _solve(problem: Problem, storage: Sequence[Storage]) -> packing.Solution:
    steps = min(_FEWEST_STEPS + _STEPS_PER_BYTE * packing.lower_bound(problem), packing.COMPILE_STEPS)
    try:
        return packing.solve(problem, steps=steps)
    except ValueError:
        pinned = ", ".join(f"{next(iter(s.offsets)).name!r} at {s.pin}" for s in storage if s.pin is not None)
        if not pinned:
            raise
        raise OptionError(f"pins= puts buffers that are alive together on the same bytes: {pinned}") from None


def _block(storage: Storage, program: Program, lifetimes: Lifetimes, bounded: bool) -> Block:
    size, pieces = max(planned_size(storage.size), not bounded), []
    # Nothing may nest inside a block whose insides move with the sizes.
    solid = not bounded or sym.symbols(*storage.offsets.values())
    private = storage.is_private(program)
    for buffer, at in storage.offsets.items():
        extent = (0, size) if solid else (planned_size(at), min(planned_size(buffer.size), size - planned_size(at)))
        for lower, upper in [(0, lifetimes.end)] if private else lifetimes.ranges.get(buffer, ()):
            pieces.append(Piece(lower, upper, *extent))
    # A chain of results in place is one long piece.
    merged: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (piece.start, piece.size, piece.lower)):
        if (
            merged
            and (merged[-1].start, merged[-1].size) == (piece.start, piece.size)
            and merged[-1].upper >= piece.lower
        ):
            merged[-1] = replace(merged[-1], upper=max(merged[-1].upper, piece.upper))
        else:
            merged.append(piece)
    return Block(size, tuple(merged), storage.alignment, storage.pin)


def _clocks(users: Sequence[int], streams: Streams, strict: bool = False) -> tuple[list[int], list[int]]:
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


def _users(storage: Storage, lifetimes: Lifetimes) -> list[int]:
    return [user for buffer in storage.offsets for user in lifetimes.users.get(buffer, ())]


def _conflicts(
    storage: Sequence[Storage], blocks: Sequence[Block], lifetimes: Lifetimes, streams: Streams
) -> Iterator[tuple[int, int]]:
    """The pairs of which neither is certain to be done with before the other begins, unless their lifetimes say so."""
    if streams.count == 1 or not storage:
        return
    first, last = (np.array(x).T.copy() for x in zip(*(_clocks(_users(s, lifetimes), streams) for s in storage)))
    whole = (next((p for p in block.pieces if p.size == block.size), None) for block in blocks)
    lower, upper = np.array([(p.lower, p.upper) if p else (lifetimes.end, 0) for p in whole]).T.copy()
    for a in range(len(storage)):
        settled = (last[:, a, None] <= first[:, :a]).all(0) | (last[:, :a] <= first[:, a, None]).all(0)
        settled |= np.maximum(lower[:a], lower[a]) < np.minimum(upper[:a], upper[a])
        yield from ((b, a) for b in np.flatnonzero(~settled).tolist())


def _separate_streams(storage: Sequence[Storage], program: Program, lifetimes: Lifetimes, streams: Streams) -> None:
    """Long streams that seldom meet can share little, and their conflicts are quadratic. Each then gets an arena."""
    if streams.count == 1:
        return
    main = [s for s in storage if s.pool == MAIN_POOL and not s.host and s.pin is None]
    pairs = _conflicts(main, [_block(s, program, lifetimes, is_bounded(s.size)) for s in main], lifetimes, streams)
    for s in main if next(islice(pairs, _MOST_CONFLICTS, None), None) else ():
        if len(used := {streams.stream[user] for user in _users(s, lifetimes)}) == 1:
            s.pool = f"{STREAM_POOL}{used.pop()}"


def _stack(problem: Problem, offsets: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The blocks from the bottom up, and for each the places in that order of those that it rests on directly."""
    order, conflicts = sorted(range(len(offsets)), key=offsets.__getitem__), [set[int]() for _ in offsets]
    ranks = {block: rank for rank, block in enumerate(order)}
    for a, b in problem.conflicts:
        conflicts[max(ranks[a], ranks[b])].add(min(ranks[a], ranks[b]))
    below, beneath = list[list[int]](), list[int]()
    # The highest block so far at each moment. All others that are alive then lie beneath it.
    top = np.full(max((piece.upper for block in problem.blocks for piece in block.pieces), default=0), -1)
    for rank, block in enumerate(order):
        direct, covered, near = [], 0, conflicts[rank]
        for piece in problem.blocks[block].pieces:
            under = top[piece.lower : piece.upper]
            near.update(under[np.diff(under, prepend=-1) != 0].tolist())
            under[:] = rank
        for n in sorted(near - {-1, rank}, reverse=True):
            if not covered >> n & 1:
                direct.append(n)
                covered |= beneath[n]
        below.append(direct)
        beneath.append(covered | 1 << rank)
    return order, below


def _lend(storage: list[Storage], program: Program, lifetimes: Lifetimes, streams: Streams, options: Options) -> None:
    """Move temporaries into donated inputs after their last use, and into outputs before their first."""
    hosts = {b: users for b, users in lifetimes.users.items() if b.home == "input" and b.number in options.donated}
    if options.borrow_outputs:
        hosts |= {b: users for b, users in lifetimes.users.items() if b.home == "output" and not is_measured(b.size)}
        hosts |= {s.host: _users(s, lifetimes) for s in storage if s.host}
        # An output of in_place= may lie on an input, so it is in use from the start. Its writer names that input too.
        for launch in launches(program.tasks):
            if any(b.home == "input" for b in launch.writes):
                hosts = {b: users for b, users in hosts.items() if b not in launch.writes}
    for s in storage:
        if s.host and s.is_private(program):
            hosts.pop(s.host, None)
    if not hosts:
        return
    movable = [s for s in storage if not s.host and s.pool == MAIN_POOL and s.pin is None and is_bounded(s.size)]
    # The caller's memory has no known alignment, so it cannot give more than the usual one, which is only for speed.
    movable = [s for s in movable if not s.is_private(program) and abi.ALIGNMENT % s.alignment == 0]
    load = np.zeros(lifetimes.end, np.int64)
    spans = {s: [r for b in s.offsets for r in lifetimes.ranges.get(b, ())] for s in movable}
    hulls = {s: slice(min(ranges)[0], max(end for _, end in ranges)) for s, ranges in spans.items()}
    for s, hull in hulls.items():
        load[hull] += planned_size(s.size)

    clocks = [_clocks(_users(s, lifetimes), streams, strict=True) for s in movable]
    first, last = (np.array([pair[n] for pair in clocks]).reshape(-1, streams.count) for n in range(2))
    # Which of them are wholly after each input's uses, or before each output's.
    welcome = {}
    for host, owners in hosts.items():
        begins, ends = _clocks(owners, streams, strict=True)
        welcome[host] = np.asarray((ends <= first if host.home == "input" else last <= begins).all(1))
    lodged, taken = np.full(len(movable), -1), dict[int, tuple[int, int]]()
    # Those that are alive at the highest load first, since only they can lower it.
    for n, s in sorted(enumerate(movable), key=lambda x: (-load[hulls[x[1]]].max(), -planned_size(x[1].size))):
        rivals, size = ~((last[n] <= first).all(1) | (last <= first[n]).all(1)), planned_size(s.size)
        for number, host in enumerate(hosts):
            if welcome[host][n]:
                at = 0
                for start, end in sorted(taken[m] for m in np.flatnonzero(rivals & (lodged == number)).tolist()):
                    if at + size > start:
                        at = max(at, end + -end % s.alignment)
                if sym.nonnegative(host.size - at - s.size):
                    lodged[n], taken[n] = number, (at, at + size)
                    s.host, s.offsets = host, {buffer: offset + at for buffer, offset in s.offsets.items()}
                    break
