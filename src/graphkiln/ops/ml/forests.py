"""Ensembles of decision trees, and how they are packed into the tables that `WalkTrees` reads.

A forest may have millions of nodes, so every step here works on whole arrays, or on a level of all trees at a time.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import F32, F64, Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.ml.tree_walk import EXITS, LOW_NAN, STRIPE, WalkTrees, keys_of
from graphkiln.ops.primitives.core import apply, constant, require
from graphkiln.ops.primitives.elementwise import cast, equal, is_nan, where
from graphkiln.ops.primitives.reductions import identity, reduce

# A node's test of a feature against its split, or of whether the feature is one of its members.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
# A step of a walk takes about as long as this many 32-bit tests in a crown.
_TESTS_PER_STEP = 12
# The votes for up to this many targets are one run. More targets come in runs of the second length.
_ONE_RUN, _RUN = 16, 8
# A key that only NaN is below.
_BELOW_NUMBERS = LOW_NAN + 1


@dataclass(frozen=True)
class Forest:
    """Trees as arrays. A place is the number of a node, or that of a leaf plus the number of nodes."""

    roots: Array
    # For each node. NaN fails every test but NEQ, unless it is set to pass. The branches are places.
    features: Array
    tests: Array
    splits: Array
    nan_passes: Array
    if_true: Array
    if_false: Array
    # For each member of a set, its node and its value.
    member_nodes: Array
    members: Array
    leaves: int
    targets: int
    # For each vote, of which a leaf has any number.
    vote_leaves: Array
    vote_targets: Array
    weights: Array


@dataclass(frozen=True)
class _Splits:
    """Trees in which a row goes right if its key is above a threshold. Here leaves are the first places."""

    roots: Array
    # For each place. A column is twice a feature, plus one if NaN goes right. The children of a leaf are -1.
    columns: Array
    thresholds: Array
    children: Array


def combine_votes(forest: Forest, x: Value, combiner: Literal["add", "min", "max"]) -> Value:
    """The float64 [rows, targets] from the leaves that each row of `x` reaches. A target with no votes gets 0."""
    needed = int(forest.features.max(initial=-1)) + 1
    x = require(x, sym.at_most(needed, x.shape[1]), f"feature {needed - 1} is out of range for {list(x.shape)}")
    is_double = x.dtype is F64 or any(
        a.itemsize == 8 and a.size for a in (forest.splits, forest.members, forest.weights)
    )
    x = cast(x, F64 if is_double else F32)
    op, tables = _pack(forest, x.dtype.numpy, combiner)
    votes = apply(op, x if needed else reduce("add", x, [1]), *map(constant, tables))
    if combiner == "add":
        return reduce("add", votes, [0], keepdims=False)
    best = reduce(combiner, where(is_nan(votes), identity(combiner, F64), votes), [0], keepdims=False)
    return where(reduce("max", equal(votes, votes), [0], keepdims=False), best, 0)


def always_voted(forest: Forest) -> Array:
    """For each target, whether it is sure of a vote because some tree votes for it alone, at every leaf."""
    count = len(forest.tests)
    children = np.r_[np.stack([forest.if_true, forest.if_false], 1), np.full((forest.leaves, 2), -1)]
    target = np.full(len(children), -1)
    target[count + forest.vote_leaves] = forest.vote_targets
    for level in reversed(_levels(children)):
        left, right = target[children[level]].T
        target[level] = np.where(left == right, left, -1)
    return np.isin(np.arange(forest.targets), target[forest.roots])


def _pack(forest: Forest, dtype: np.dtype, combiner: Literal["add", "min", "max"]) -> tuple[WalkTrees, list[Array]]:
    splits = _as_splits(forest, dtype)
    roots, children, places = splits.roots, splits.children, len(splits.columns)
    levels = _levels(children)
    # Trees may share a place. It then lies with the last of them, so that every jump is forward.
    owner, depth, height, mean = np.full(places, -1), *np.zeros((2, places), np.int64), np.zeros(places)
    np.maximum.at(owner, roots, np.arange(len(roots)))
    for number, level in enumerate(levels):
        depth[level] = number
        np.maximum.at(owner, children[level].ravel(), owner[level].repeat(2))
    for level in reversed(levels):
        height[level], mean[level] = height[children[level]].max(1) + 1, mean[children[level]].mean(1) + 1

    # Each tree is its root, and then pairs of children a level at a time.
    parents = np.flatnonzero((owner >= 0) & (height > 0))
    pairs = np.concatenate([roots.repeat(2).reshape(-1, 2), children[parents]])
    order = np.lexsort((np.r_[np.full(len(roots), -1), depth[parents]], np.r_[: len(roots), owner[parents]]))
    starts, first_child, laid = 2 * _inverse(order), np.zeros(places, np.int64), pairs[order].ravel()
    first_child[parents], is_leaf = starts[len(roots) :], height[laid] == 0
    jumps = np.where(is_leaf, 0, first_child[laid] - np.arange(len(laid)))
    used, numbers = np.unique(splits.columns[parents], return_inverse=True)
    offsets, thresholds = np.zeros(places, np.int64), splits.thresholds.copy()
    offsets[parents] = (numbers + 1) * STRIPE
    owners = np.arange(len(roots)).repeat(np.diff(np.r_[starts[: len(roots)], len(laid)]))
    shared = (owner[laid] != owners).any()
    thresholds[: forest.leaves], targets, runs = _votes(forest, dtype, combiner, None if shared else owner)

    narrow = dtype.itemsize == 4 and max(jumps.max(), offsets.max()) < 1 << 16
    nodes, key = np.zeros((len(laid), 4), np.uint16 if narrow else np.uint32), thresholds.dtype
    nodes.view(key)[:, 0], nodes[:, 2], nodes[:, 3] = thresholds[laid], offsets[laid], jumps
    columns = np.zeros((len(used) + 1, 2), key)
    columns[1:, 0], columns[1:, 1] = used // 2, np.array([LOW_NAN, np.iinfo(key).max], key)[used % 2]
    crowns, sizes, below = _crowns(starts[: len(roots)], jumps, height[laid], offsets[laid], thresholds[laid])
    crown_starts = np.cumsum(4 * sizes + 1) - (4 * sizes + 1)
    trees = np.stack([starts[: len(roots)], height[roots], targets, crown_starts, sizes, below], 1)

    # The slowest of a few walks is nearly as long as the tree is high, unless most leaves are near its root.
    steps, uneven = int(height[roots].sum()) + len(roots), height[roots].sum() > 1.5 * mean[roots].sum() + len(roots)
    # Small trees leave L1 to the keys. Large ones miss the caches less if more rows go down each at once.
    room = min(max(8 * nodes.nbytes // len(roots), 16 << 10), 256 << 10)
    block = min(max(room // (len(columns) * key.itemsize + 8 * forest.targets) // STRIPE, 1), 32) * STRIPE
    parts = max(min(len(roots) // 8, steps // (4 * len(columns) + forest.targets), 16), 1)
    op = WalkTrees(combiner, forest.targets, steps, block, len(columns) <= 2 * steps, bool(uneven), parts)
    return op, [columns, nodes, trees, crowns, *runs]


def _as_splits(forest: Forest, dtype: np.dtype) -> _Splits:
    """Each test of order is one split, and each set is a binary search among the keys where membership changes."""
    forest = _join_sets(_with_sets(forest, dtype))
    tests, count, leaves = forest.tests, len(forest.tests), forest.leaves
    roots, if_true, if_false = (
        (a + leaves) % (count + leaves) for a in (forest.roots, forest.if_true, forest.if_false)
    )
    true_right, splits = (tests == GT) | (tests == GTE), forest.splits.astype(dtype)
    keys = keys_of(splits, _BELOW_NUMBERS)
    keys[np.isnan(splits) & true_right] = np.iinfo(keys.dtype).max - 1
    thresholds = [np.zeros(leaves, keys.dtype), keys - ((tests == LT) | (tests == GTE))]
    columns = [
        np.zeros(leaves, np.int64),
        2 * forest.features + ((forest.nan_passes == true_right) & (tests != MEMBER)),
    ]
    pairs = np.stack([if_true, if_false], 1)
    children = [np.full((leaves, 2), -1), np.where(true_right[:, None], pairs[:, ::-1], pairs)]

    sets = np.flatnonzero(tests == MEMBER)
    # Every set has one key that is no number: that of NaN if it passes, or else one that nothing has.
    extra = np.where(forest.nan_passes[sets], LOW_NAN, _BELOW_NUMBERS).astype(keys.dtype)
    needed = forest.nan_passes[sets] | ~np.isin(sets, forest.member_nodes)
    nodes = np.r_[forest.member_nodes, sets[needed]]
    members = np.r_[keys_of(forest.members.astype(dtype), _BELOW_NUMBERS), extra[needed]]
    order = np.lexsort((members, nodes))
    nodes, members = nodes[order], members[order]
    distinct = np.r_[True, (nodes[1:] != nodes[:-1]) | (members[1:] != members[:-1])][: len(nodes)]
    nodes, edges = nodes[distinct].repeat(2), np.stack([members - 1, members], 1)[distinct].ravel()
    # Edge i is place `first + i`. A key that is above an odd number of edges is a member.
    first, forks = leaves + count, np.zeros((len(edges), 2), np.int64)
    low, high = np.searchsorted(nodes, sets), np.searchsorted(nodes, sets, "right")
    tops = (low + high) // 2
    while low.size:
        middle = (low + high) // 2
        low, high = np.r_[low, middle + 1], np.r_[middle, high]
        node, more = np.tile(nodes[middle], 2), low < high
        ends = np.where(low % 2, if_true[node], if_false[node])
        forks[middle] = np.where(more, first + (low + high) // 2, ends).reshape(2, -1).T
        low, high = low[more], high[more]
    thresholds[1][sets], children[1][sets] = edges[tops], forks[tops]
    parts = [*columns, 2 * forest.features[nodes]], [*thresholds, edges], [*children, forks]
    return _Splits(roots, *map(np.concatenate, parts))


def _with_sets(forest: Forest, dtype: np.dtype) -> Forest:
    """EQ and NEQ as sets of one member."""
    equal, unequal = forest.tests == EQ, forest.tests == NEQ
    single = np.flatnonzero(equal | unequal)
    return replace(
        forest,
        tests=np.where(equal | unequal, MEMBER, forest.tests),
        nan_passes=forest.nan_passes & ~unequal,
        if_true=np.where(unequal, forest.if_false, forest.if_true),
        if_false=np.where(unequal, forest.if_true, forest.if_false),
        member_nodes=np.r_[forest.member_nodes, single],
        members=np.r_[forest.members.astype(dtype), forest.splits[single]],
    )


def _join_sets(forest: Forest) -> Forest:
    """Make one set of each chain of them that tests one feature for one branch. That is how categories are exported."""
    count, sets = len(forest.tests), forest.tests == MEMBER
    first = np.flatnonzero(sets & (forest.if_false < count))
    second = forest.if_false[first]
    parents = np.bincount(np.r_[forest.roots, forest.if_true, forest.if_false], minlength=count)
    alike = (forest.features[first] == forest.features[second]) & (forest.if_true[first] == forest.if_true[second])
    joined = alike & sets[second] & (parents[second] == 1)
    head, tail, first, second = np.arange(count), np.arange(count), first[joined], second[joined]
    head[second], tail[first] = first, second
    for _ in range(len(first).bit_length()):
        head, tail = head[head], tail[tail]
    return replace(
        forest,
        nan_passes=np.bincount(head, forest.nan_passes, count) > 0,
        if_false=forest.if_false[tail],
        member_nodes=head[forest.member_nodes],
    )


def _levels(children: Array) -> list[Array]:
    """The places that have children, each in a later level than all its parents."""
    inner = children[:, 0] >= 0
    waiting = np.bincount(children[inner].ravel(), minlength=len(children))
    levels, level = list[Array](), np.flatnonzero(inner & (waiting == 0))
    while level.size:
        levels.append(level)
        if len(levels) > limits.TREE_DEPTH:
            raise limits.exceeded("a decision tree has too many levels", limits.TREE_DEPTH)
        reached, times = np.unique(children[level], return_counts=True)
        waiting[reached] -= times
        level = reached[inner[reached] & (waiting[reached] == 0)]
    if waiting.any():
        raise ModelError("a tree has a cycle")
    return levels


def _inverse(permutation: Array) -> Array:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def _votes(forest: Forest, dtype: np.dtype, combiner: str, owner: Array | None) -> tuple[Array, Array, list[Array]]:
    """What each leaf holds, each tree's target, and the tables of runs unless every tree votes for only that target."""
    combine = {"add": np.add, "min": np.fmin, "max": np.fmax}[combiner]
    none, key = 0.0 if combiner == "add" else np.nan, np.dtype(f"u{dtype.itemsize}")
    cast = forest.weights != none
    leaves, targets, weights = forest.vote_leaves[cast], forest.vote_targets[cast], forest.weights[cast].astype(dtype)
    # One more for the leaves that no tree reaches.
    own = np.zeros(len(forest.roots) + 1, np.int64)
    if owner is not None:
        own[owner[leaves]] = targets
    if forest.targets == 1 or (owner is not None and (own[owner[leaves]] == targets).all()):
        combine.at(held := np.full(forest.leaves, none, dtype), leaves, weights)
        return held.view(key), own[:-1], []

    width = min(-(-forest.targets // 4) * 4, 2 * forest.targets - 2) if forest.targets <= _ONE_RUN else _RUN
    per_leaf, silent = -(-forest.targets // width), np.setdiff1d(np.arange(forest.leaves), leaves)
    found, run = np.unique(np.r_[leaves * per_leaf + targets // width, silent * per_leaf], return_inverse=True)
    combine.at(table := np.full((len(found), width), none, dtype), (run[: len(leaves)], targets % width), weights)
    if per_leaf == 1:
        # Most leaves of a classifier are pure, and so the same.
        rows, held = np.unique(table.view(f"V{width * dtype.itemsize}").ravel(), return_inverse=True)
        return held.astype(key), own[:-1], [np.zeros(len(rows), np.int64), rows.view(dtype).reshape(-1, width)]
    voters = found // per_leaf
    runs = found % per_leaf * width * 2 + np.r_[voters[1:] == voters[:-1], False]
    return np.searchsorted(voters, np.arange(forest.leaves)).astype(key), own[:-1], [runs, table]


def _crowns(
    roots: Array, jumps: Array, heights: Array, offsets: Array, thresholds: Array
) -> tuple[Array, Array, Array]:
    """All the crowns end to end, the number of tests in each, and the height of what is below it."""
    cost = thresholds.itemsize / 4 / _TESTS_PER_STEP
    # Grow each as far as it can go to see which size is best, and then again to that size.
    *_, below = _grow(roots, jumps, heights, np.full(len(roots), EXITS - 1))
    sizes = np.argmin(below + cost * np.arange(EXITS), axis=1)
    tests, masks, exits, below = _grow(roots, jumps, heights, sizes)
    entries = np.stack([a.astype(thresholds.dtype) for a in (offsets[tests], thresholds[tests], masks)], 2)
    whole = np.concatenate([entries.reshape(len(roots), -1), exits.astype(thresholds.dtype)], 1)
    kept = np.concatenate([np.arange(3 * EXITS - 3) < 3 * sizes[:, None], np.arange(EXITS) <= sizes[:, None]], 1)
    return whole[kept], sizes, below[:, -1]


def _grow(roots: Array, jumps: Array, heights: Array, sizes: Array) -> tuple[Array, Array, Array, Array]:
    """Take the tallest exit of each crown into it, again and again.

    Give the node of each test and the mask of the exits to its left, the exits, and the height after each test.
    """
    exits, slots, trees = roots.repeat(EXITS).reshape(-1, EXITS), np.arange(EXITS), np.arange(len(roots))
    tests, masks = np.zeros((2, len(roots), EXITS - 1), np.int64)
    below = heights[exits]
    for size in range(1, EXITS):
        slot = heights[exits[:, :size]].argmax(1)
        growing = trees[(sizes >= size) & (heights[exits[trees, slot]] > 0)]
        at = slot[growing, None]
        node = tests[growing, size - 1] = exits[growing, at[:, 0]]
        # The exit becomes two, so those to its right move up, and its bit is doubled.
        masks[growing] = masks[growing] & (2 << at) - 1 | masks[growing] >> at << at + 1
        masks[growing, size - 1] = 1 << at[:, 0]
        moved, left = np.take_along_axis(exits[growing], slots - (slots > at), 1), (node + jumps[node])[:, None]
        exits[growing] = np.where((slots == at) | (slots == at + 1), left + slots - at, moved)
        below[growing, size:] = heights[exits[growing, : size + 1]].max(1, keepdims=True)
    return tests, masks, exits, below
