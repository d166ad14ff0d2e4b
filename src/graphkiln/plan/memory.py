"""Giving every buffer its place: an offset in the arena of its pool, or in memory that the caller lends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.errors import OptionError
from graphkiln.format.description import Placement, Pool
from graphkiln.plan import packing
from graphkiln.plan.aliases import Storage, find_storage
from graphkiln.plan.conflicts import find_conflicts, users_of
from graphkiln.plan.lifetimes import Lifetimes, find_lifetimes
from graphkiln.plan.options import Options
from graphkiln.plan.output_reuse import lend
from graphkiln.plan.packing import Block, Piece, Problem
from graphkiln.plan.program import (
    KEPT_POOL,
    MAIN_POOL,
    STREAM_POOL,
    Buffer,
    Program,
    is_bounded,
    planned_size,
)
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
    lend(storage, program, lifetimes, streams, options)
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
        problem = Problem(blocks, tuple(find_conflicts(own, blocks, lifetimes, streams)))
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


def _separate_streams(storage: Sequence[Storage], program: Program, lifetimes: Lifetimes, streams: Streams) -> None:
    """Long streams that seldom meet can share little, and their conflicts are quadratic. Each then gets an arena."""
    if streams.count == 1:
        return
    main = [s for s in storage if s.pool == MAIN_POOL and not s.host and s.pin is None]
    pairs = find_conflicts(main, [_block(s, program, lifetimes, is_bounded(s.size)) for s in main], lifetimes, streams)
    for s in main if next(islice(pairs, _MOST_CONFLICTS, None), None) else ():
        if len(used := {streams.stream[user] for user in users_of(s, lifetimes)}) == 1:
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
