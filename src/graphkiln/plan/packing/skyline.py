"""The skyline placer, in the kernel language: fill the lowest stretch of the outline, or give it up.

The lowest stretch takes the first block in the order whose lifetime lies within it. If there is none, it rises to join
its lower neighbour. A block counts as a box from its first use to its last, and pins and conflicts are ignored.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from graphkiln.base.dtypes import I64, Array
from graphkiln.kernel import Builder, Function, Operand, Pointer, Reg, minimum, select
from graphkiln.plan.packing.budget import SLICE, Budget
from graphkiln.plan.packing.native import addresses, load, round_up, words
from graphkiln.plan.packing.table import INFINITY, Table, starts_of

T = TypeVar("T")


class _Word(IntEnum):
    BLOCKS_LEFT = 0
    BLOCK_LEAVES = 1
    SECTION_LEAVES = 2


class _Arrays(NamedTuple, Generic[T]):
    """In a tree, node i holds the least of nodes 2i and 2i + 1, and a leaf that stands for nothing holds INFINITY."""

    words: T
    stack: T
    # For each block:
    order: T
    offset: T
    size: T
    alignment: T
    lower: T
    ranks: T  # a tree of the unplaced blocks' places in the order
    uppers: T  # a tree of the ends of their lifetimes
    # For each section:
    rows: T  # the first block that starts here or later
    heights: T  # a tree of the heights of the stretches that start here
    end: T  # of the stretch that starts here
    begin: T  # of the stretch that ends here


class Skyline:
    def __init__(self, table: Table, budget: Budget) -> None:
        n, sections = len(table), table.sections
        self._table, self._budget = table, budget
        # One leaf more than the sections: a wall of infinite height after the last.
        self._leaves = 1 << (n - 1).bit_length(), 1 << sections.bit_length()
        self._arrays = _Arrays(
            words=words(len(_Word)),
            stack=words(256),
            order=words(n),
            offset=words(n),
            size=table.padded(table.size),
            alignment=table.alignment,
            lower=table.lower,
            ranks=words(2 * self._leaves[0]),
            uppers=words(2 * self._leaves[0]),
            rows=starts_of(table.lower, sections),
            heights=words(2 * self._leaves[1]),
            end=words(sections + 1),
            begin=words(sections + 1),
        )
        self._addresses = addresses(self._arrays)

    def place(self, order: Array, finish: bool = False) -> Array | None:
        """Offsets, or None if the budget ran out first and `finish` is not set."""
        a, table = self._arrays, self._table
        a.words[:], a.order[:] = (len(table), *self._leaves), order
        a.end[0], a.begin[table.sections] = table.sections, 0
        for tree, leaves in ((a.ranks, np.argsort(order)), (a.uppers, table.upper), (a.heights, words(1))):
            _plant(tree, leaves)
        self._budget.used += 50_000
        while a.words[_Word.BLOCKS_LEFT]:
            if self._budget.spent and not finish:
                return None
            self._budget.used += _kernel()(*self._addresses)
        return a.offset.copy()


def _plant(tree: Array, leaves: Array) -> None:
    width = len(tree) // 2
    tree[width:] = INFINITY
    tree[width : width + len(leaves)] = leaves
    while width := width // 2:
        tree[width : 2 * width] = np.minimum(tree[2 * width : 4 * width : 2], tree[2 * width + 1 : 4 * width : 2])


@cache
def _set_leaf() -> Function:
    """set_leaf(tree, node, value)."""
    k = Builder("set_leaf")
    tree, node = k.pointer(I64), k.variable(k.parameter(I64))
    tree[node.value] = k.parameter(I64)
    with k.loop():
        k.break_if(node.value == 1)
        least = minimum(tree[node.value], tree[node.value ^ 1])
        node.value >>= 1
        k.break_if(tree[node.value] == least)
        tree[node.value] = least
    return k.finish()


def _least_leaf(k: Builder, tree: Pointer, leaves: Reg) -> Reg:
    node = k.variable(1)
    with k.loop():
        k.break_if(node.value >= leaves)
        node.value = 2 * node.value + (tree[2 * node.value] != tree[1]).to(I64)
    return node.value - leaves


def _subtrees(k: Builder, lower: Reg, upper: Reg) -> Iterator[Reg]:
    """Visit the fewest nodes that make up the leaves [lower, upper)."""
    first, end = k.variable(lower), k.variable(upper)
    with k.loop():
        k.break_if(first.value >= end.value)
        with k.when(first.value & 1 == 1):
            yield first.value
        with k.when(end.value & 1 == 1):
            yield end.value - 1
        first.value, end.value = (first.value + 1) >> 1, end.value >> 1


def _first_within(k: Builder, a: _Arrays[Pointer], begin: Reg, end: Reg) -> tuple[Reg, Reg]:
    """The least rank of an unplaced block within the sections [begin, end), or INFINITY; and the steps taken."""
    leaves, best, depth, steps = a.words[_Word.BLOCK_LEAVES], k.variable(INFINITY), k.variable(0), k.variable(0)

    def push(node: Reg) -> None:
        a.stack[depth.value] = node
        depth.value += 1

    for node in _subtrees(k, a.rows[begin] + leaves, a.rows[end] + leaves):
        push(node)
    with k.loop():
        k.break_if(depth.value == 0)
        depth.value -= 1
        steps.value += 4
        node = a.stack[depth.value]
        with k.when((a.ranks[node] < best.value) & (a.uppers[node] <= end)):
            with k.when(node >= leaves):
                best.value = a.ranks[node]
            with k.otherwise():
                better = 2 * node + (a.ranks[2 * node] != a.ranks[node]).to(I64)
                push(better ^ 1)
                push(better)
    return best.value, steps.value


@cache
def _kernel() -> Callable[..., int]:
    """skyline(*arrays): place blocks for one slice of time, and give the steps taken."""
    k = Builder("skyline")
    a = _Arrays(*(k.pointer(I64) for _ in _Arrays._fields))
    leaves, steps = a.words[_Word.SECTION_LEAVES], k.variable(0)
    height_at = a.heights + leaves

    def set_height(section: Reg, height: Operand) -> None:
        k.call(_set_leaf(), a.heights, leaves + section, height)

    def stretch(begin: Reg, end: Reg, height: Reg) -> None:
        with k.when(begin < end):
            a.end[begin], a.begin[end] = end, begin
            set_height(begin, height)

    with k.loop():
        k.break_if((a.words[_Word.BLOCKS_LEFT] == 0) | (steps.value > SLICE))
        begin, height = _least_leaf(k, a.heights, leaves), a.heights[1]
        # It is the leftmost of the lowest, so only those to its right can be level with it.
        with k.loop():
            following = a.end[begin]
            k.break_if(height_at[following] != height)
            set_height(following, INFINITY)
            stretch(begin, a.end[following], height)
        end = a.end[begin]
        rank, looked = _first_within(k, a, begin, end)
        steps.value += 100 + looked
        with k.when(rank == INFINITY):
            set_height(begin, minimum(select(begin > 0, height_at[a.begin[begin]], INFINITY), height_at[end]))
        with k.otherwise():
            b = a.order[rank]
            leaf = a.words[_Word.BLOCK_LEAVES] + b
            lower, upper, a.offset[b] = a.lower[b], a.uppers[leaf], round_up(height, a.alignment[b])
            stretch(begin, lower, height)
            stretch(lower, upper, a.offset[b] + a.size[b])
            stretch(upper, end, height)
            for tree in (a.ranks, a.uppers):
                k.call(_set_leaf(), tree, leaf, INFINITY)
            a.words[_Word.BLOCKS_LEFT] -= 1
    k.leave(steps.value)
    return load(k.finish())
