"""The primitive that takes rows of features down decision trees. `forests.py` makes the tables that it reads.

Every test is one comparison of unsigned integers: a row goes right if the key of its feature is above the node's
threshold. So a step has no branch, and a few walks go in step to hide each other's latency. A block of rows is first
transposed into columns of keys, and the top of each tree, its crown, is then tested for many rows at once, as in
QuickScorer (Lucchese et al., 2015).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I32, I64, Array
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Index, Pointer, Reg, maximum, minimum, select
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.symbolic import Dim

# The rows that go through a crown together, and the most ways out of one, which each have a bit in a mask.
STRIPE, EXITS = 32, 32
# The fields of a column, of a node after its threshold, of a tree, and of a test in a crown.
FEATURE, NAN_KEY = range(2)
COLUMN, JUMP = 2, 3
ROOT, HEIGHT, TARGET, CROWN_START, CROWN_SIZE, HEIGHT_BELOW = range(6)
CROWN_COLUMN, CROWN_THRESHOLD, LEFT_EXITS = range(3)
# The key of NaN where it goes left. Where it goes right, it has the highest key.
LOW_NAN = 1
# x86 has the registers for this many walks.
_WALKS = 8
# If there are fewer blocks of rows than this, threads share out the trees too.
_ITEMS = 16


def keys_of(x: Array, nan_key: Array | int) -> Array:
    """Unsigned integers in the order of these floats, with the same for both zeros."""
    unsigned = np.dtype(f"u{x.itemsize}")
    middle, magnitude = unsigned.type(1 << 8 * x.itemsize - 1), np.abs(x).view(unsigned)
    return np.where(np.isnan(x), np.asarray(nan_key, unsigned), np.where(x < 0, middle - magnitude, middle + magnitude))


def _key(x: Reg, nan_key: Reg) -> Reg:
    bits, middle = x.bitcast(I32 if x.dtype is F32 else I64), 1 << x.dtype.bits - 1
    return select(x != x, nan_key, select(bits < 0, -bits, bits ^ middle).bitcast(nan_key.dtype))


def _element(stripe: Pointer, row: int, column: Reg) -> Reg:
    """In this order the row is a constant in the address, and needs no register."""
    return (stripe + column)[row]


@dataclass(frozen=True)
class WalkTrees(Routine):
    """(x, columns, nodes, trees, crowns[, runs, weights]) -> the votes of each part of the trees.

    Those are float64 [parts, rows, targets]. The fewer rows there are, the more parts.

    A column is a feature with a key for NaN. A node is a threshold as wide as `x`, the number of its column times
    STRIPE, and the jump to its left child, which the right one follows. A leaf has column 0, whose keys are 0, and
    jumps to itself. In the place of a threshold it has its vote for the tree's target, or else the number of its first
    run. A run is a row of `weights` for adjacent targets. Its entry of `runs` is twice the first of those, plus one if
    the leaf has the next run too. NaN stands for no vote in a minimum or a maximum.

    A crown is its tests, and then the node at each exit from left to right.
    """

    combiner: Literal["add", "min", "max"]
    targets: int
    # About how many steps a row takes through all the trees.
    steps: int
    # The rows of one item of work, and whether they are worth turning into columns.
    block: int
    transposed: bool
    # Whether walks often end well above the deepest leaf.
    uneven: bool
    most_parts: int
    # The evaluator is far slower than a run.
    foldable = False

    @property
    def label(self) -> str:
        return "trees"

    @property
    def start(self) -> float:
        return 0.0 if self.combiner == "add" else math.nan

    def infer(self, *inputs: Value) -> Type:
        rows = inputs[0].shape[0]
        parts = sym.minimum(sym.ceildiv(_ITEMS * self.block, sym.maximum(rows, 1)), self.most_parts)
        return Type(F64, (1 if self.most_parts == 1 else parts, rows, self.targets))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        x, columns, nodes, trees, _, *tables = arrays
        rows, thresholds = np.arange(len(x)), np.ascontiguousarray(nodes).view(columns.dtype)[:, 0]
        parts = min(-(-_ITEMS * self.block // max(len(x), 1)), self.most_parts)
        width = tables[1].shape[1] if tables else 1
        votes = np.full((parts, len(x), self.targets + width), self.start)
        combine = {"add": np.add, "min": np.fmin, "max": np.fmax}[self.combiner]
        for part, total in enumerate(votes):
            for tree in trees[part * len(trees) // parts : (part + 1) * len(trees) // parts]:
                at = np.full(len(x), tree[ROOT], np.int64)
                while (jump := nodes[at, JUMP].astype(np.int64)).any():
                    column = columns[nodes[at, COLUMN] // STRIPE]
                    keys = keys_of(x[rows, column[:, FEATURE].astype(np.int64)], column[:, NAN_KEY])
                    at += jump + ((keys > thresholds[at]) & (jump > 0))
                if not tables:
                    combine.at(total, (rows, tree[TARGET]), thresholds[at].view(x.dtype))
                    continue
                (runs, weights), voters, run = tables, rows, thresholds[at].astype(np.int64)
                while voters.size:
                    combine.at(total, (voters[:, None], runs[run, None] // 2 + np.arange(width)), weights[run])
                    more = runs[run] % 2 == 1
                    voters, run = voters[more], run[more] + 1
        return votes[..., : self.targets]

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x, columns, nodes, trees, crowns, *tables), (result,) = context.k, inputs, outputs
        (parts, rows, _), count = result.shape, trees.shape[0]
        width = sym.nominal(tables[1].shape[1]) if tables else 1
        pitch = sym.ceildiv(self.targets, width) * width
        block = sym.ceildiv(int(min(sym.bounds(rows)[1], self.block)), STRIPE) * STRIPE
        totals = context.tile(F64, block * pitch)
        keys = context.tile(columns.data.dtype, block * columns.shape[0] * self.transposed)
        walker = _Walker(self, k, x, columns, nodes.data, trees, crowns.data, tables, keys, totals, pitch)
        work = 16 * sym.minimum(rows, self.block) * self.steps // parts
        for part, number in context.items([parts, sym.ceildiv(rows, self.block)], work):
            first, end = (k.index(n * count // parts, 0, count) for n in (part, part + 1))
            top = number * self.block
            height = k.index(sym.minimum(rows - top, self.block), 1, self.block)
            for i in k.range(sym.ceildiv(height, _WALKS) * _WALKS * pitch):
                totals[i] = self.start
            if self.transposed and sym.bounds(rows)[1] >= _WALKS:
                with k.when(k.value(height) >= _WALKS):
                    walker.by_stripes(top, height, first, end)
                with k.otherwise():
                    walker.by_rows(top, height, first, end)
            else:
                walker.by_rows(top, height, first, end)
            for row in k.range(height):
                for target, live in k.tiles(self.targets, 4):
                    votes = totals.load(row * pitch + target, 4, live)
                    result.data.store((part * rows + top + row) * self.targets + target, votes, live)


@dataclass(frozen=True)
class _Walker:
    """The code that adds the votes of trees `first` to `end` to the `totals` of `height` rows from `top` on."""

    op: WalkTrees
    k: Builder
    x: Tensor
    columns: Tensor
    nodes: Pointer
    trees: Tensor
    crowns: Pointer
    tables: Sequence[Tensor]
    # Scratch memory: [stripes, columns, STRIPE], and [rows, pitch].
    keys: Pointer
    totals: Pointer
    pitch: Dim

    def by_rows(self, top: Dim, height: Dim, first: Dim, end: Dim) -> None:
        """Walk a few trees at once for each row, or if trees are too few, a few rows for each tree."""
        k, across_trees = self.k, sym.nominal(self.trees.shape[0]) >= _WALKS // 2
        for row in k.range(0, height, 1 if across_trees else _WALKS):
            if has_keys := across_trees and self.op.transposed:
                self._make_keys(self.keys, top + row, k.value(0))
            for tree in k.range(first, end, _WALKS if across_trees else 1):
                # Walks beyond the end repeat the last one, and do not vote.
                rows = [sym.minimum(row + n, height - 1) if n and not across_trees else row for n in range(_WALKS)]
                trees = [sym.minimum(tree + n, end - 1) if n and across_trees else tree for n in range(_WALKS)]
                readers = [self.keys.__getitem__ if has_keys else partial(self._key_at, top + r) for r in rows]
                deepest = reduce(maximum, [self._tree(t, HEIGHT) for t in dict.fromkeys(trees)])
                leaves = k.local(I64, _WALKS)
                for n, leaf in enumerate(self._descend([self._tree(t, ROOT) for t in trees], deepest, readers)):
                    leaves[n] = leaf
                for walk in k.range(sym.minimum(end - tree if across_trees else height - row, _WALKS)):
                    voter, voted = (tree + walk, row) if across_trees else (tree, row + walk)
                    self._vote(leaves[walk], self._tree(voter, TARGET), voted)

    def by_stripes(self, top: Dim, height: Dim, first: Dim, end: Dim) -> None:
        """Take the whole block down one tree at a time. The last row is repeated to fill its stripe."""
        k, keys, columns, exits = self.k, self.keys, self.columns.shape[0], self.k.local(I32, STRIPE)
        for stripe in k.range(0, height, STRIPE):
            rows = minimum(k.iota(STRIPE, I64), k.value(height - 1 - stripe))
            self._make_keys(keys + stripe * columns, top + stripe, rows)
        for tree in k.range(first, end):
            crown, size = self.crowns + self._tree(tree, CROWN_START), k.index(self._tree(tree, CROWN_SIZE))
            below, target = self._tree(tree, HEIGHT_BELOW), self._tree(tree, TARGET)
            for stripe in k.range(0, height, STRIPE):
                exits.store(0, self._exits(crown, size, keys + stripe * columns))
                for row in k.range(0, sym.minimum(height - stripe, STRIPE), _WALKS):
                    seen = keys + k.index(stripe * columns + row)
                    readers = [partial(_element, seen, n) for n in range(_WALKS)]
                    starts = [(crown + 3 * size)[(exits + row)[n]].to(I64) for n in range(_WALKS)]
                    for n, leaf in enumerate(self._descend(starts, below, readers)):
                        self._vote(leaf, target, stripe + row + n)

    def _make_keys(self, keys: Pointer, top: Dim, rows: Reg) -> None:
        """Of some rows, counted from `top`."""
        corner, width = self.x.data + top * self.x.shape[1], self.x.shape[1]
        keys[0] = self.k.value(0, keys.dtype, rows.lanes)
        for column in self.k.range(1, self.columns.shape[0]):
            entry = self.columns.data + 2 * column
            keys[column * STRIPE] = _key((corner + entry[FEATURE].to(I64))[rows * width], entry[NAN_KEY])

    def _key_at(self, row: Dim, column: Reg) -> Reg:
        entry = self.columns.data + column // STRIPE * 2
        feature = (self.x.data + row * self.x.shape[1])[entry[FEATURE].to(I64)]
        return select(column == 0, 0, _key(feature, entry[NAN_KEY]))

    def _exits(self, crown: Pointer, size: Dim, keys: Pointer) -> Reg:
        """Each test that goes right rules out the exits to its left. The first that is left is the one taken."""
        closed = self.k.variable(0, keys.dtype, STRIPE)
        for test in self.k.range(0, 3 * size, 3):
            entry = crown + test
            right = keys.load(entry[CROWN_COLUMN].to(I64), STRIPE) > entry[CROWN_THRESHOLD]
            closed.value |= select(right, entry[LEFT_EXITS], 0)
        mask = closed.value.to(I32)
        return ((~mask & mask + 1).to(F32).bitcast(I32) >> 23 & 255) - 127

    def _descend(self, starts: Sequence[Reg], levels: Reg, readers: Sequence[Callable[[Reg], Reg]]) -> list[Reg]:
        """The leaves that walks from these nodes reach. Each has a reader, which gives its key in a column."""
        k, places = self.k, [self.k.variable(start) for start in starts]
        for _ in k.range(levels):
            jumps = []
            for place, reader in zip(places, readers):
                at = place.value
                node = self.nodes + 4 * at
                right = reader(node[COLUMN].to(I64)) > node.viewed(self.columns.data.dtype)[0]
                jumps.append(node[JUMP].to(I64))
                place.value = at + jumps[-1] + right.to(I64)
            if self.op.uneven:
                k.break_if(reduce(Reg.__or__, jumps) == 0)
        return [place.value for place in places]

    def _vote(self, leaf: Reg, target: Reg, row: Dim) -> None:
        k, node, totals = self.k, self.nodes + 4 * leaf, self.totals + row * self.pitch
        if not self.tables:
            return self._combine(totals, target if self.op.targets > 1 else 0, node.viewed(self.x.data.dtype)[0])
        (runs, weights), first = self.tables, node.viewed(self.columns.data.dtype)[0].to(I64)
        if (width := sym.nominal(weights.shape[1])) == self.pitch:
            return self._combine(totals, 0, weights.data.load(first * width, width))
        run = k.variable(first)
        with k.loop():
            entry = runs.data[run.value].to(I64)
            self._combine(totals, entry >> 1, weights.data.load(run.value * width, width))
            k.break_if(entry & 1 == 0)
            run.value += 1

    def _combine(self, totals: Pointer, at: Index, votes: Reg) -> None:
        old, new = totals.load(at, votes.lanes), votes.to(F64)
        if self.op.combiner == "add":
            totals.store(at, old + new)
        else:
            totals.store(at, select((new < old if self.op.combiner == "min" else new > old) | (old != old), new, old))

    def _tree(self, tree: Dim, field: int) -> Reg:
        return self.trees.data[tree * self.trees.shape[1] + field].to(I64)
