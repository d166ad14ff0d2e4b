"""Ensembles of decision trees. Every row goes down every tree at once, a level on each trip of a loop."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL, I64, Array
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.classical import ML
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.control.items import Item
from graphkiln.ops.math.special import erf_inverse

_LESS, _EQUAL, _GREATER, _MISSING = range(4)
# For each mode of a node, whether its test holds in each of those cases. To be a member of a set counts as equal.
_HOLDS = np.array(
    [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0]], bool
)
_MEMBER = 6
_AVERAGE, _SUM, _MIN, _MAX = range(4)
_NONE, _SOFTMAX, _LOGISTIC, _SOFTMAX_ZERO, _PROBIT = range(5)
_DEPTH_LIMIT = 4096


@onnx_op("TreeEnsemble", since=5, domain=ML)
def tree_ensemble(
    x: Value,
    *,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    leaf_targetids: Ints,
    leaf_weights: Array,
    membership_values: Array | None = None,
    n_targets: int | None = None,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
    tree_roots: Ints,
    scope: ops.Scope,
) -> Value:
    """A place in a tree is the number of a node, or that of a leaf plus the number of nodes."""
    if x.rank != 2:
        raise ModelError(f"{list(x.shape)} is not a batch of rows of features")
    nodes, leaves = len(nodes_featureids), len(leaf_targetids)
    missing = nodes_missing_value_tracks_true or (0,) * nodes
    columns = (nodes_falseleafs, nodes_falsenodeids, nodes_trueleafs, nodes_truenodeids, missing)
    if {*map(len, columns), nodes_modes.size, nodes_splits.size} != {nodes} or leaf_weights.size != leaves:
        raise ModelError("the lists of nodes, or those of leaves, differ in length")
    if not tree_roots or not leaves:
        raise ModelError("it has no trees")
    targets = max(leaf_targetids) + 1 if n_targets is None else n_targets
    _check_range(leaf_targetids, targets, "a leaf's target")
    roots = _check_range(tree_roots, nodes, "a root")
    modes = _check_range(nodes_modes.ravel(), len(_HOLDS), "a node's mode")
    features = _check_range(nodes_featureids, I64.highest, "a feature")

    holds = _HOLDS[modes]
    holds[:, _MISSING] |= np.array(missing, bool)
    if_true = _places(nodes_truenodeids, nodes_trueleafs, nodes, leaves)
    if_false = _places(nodes_falsenodeids, nodes_falseleafs, nodes, leaves)
    # A leaf leads to itself, so that rows which arrive early wait there.
    waiting = np.arange(nodes, nodes + leaves).repeat(4).reshape(-1, 4)
    following = np.concatenate([np.where(holds, if_true[:, None], if_false[:, None]), waiting])
    is_member = modes == _MEMBER
    members, set_numbers = _sets(membership_values, int(is_member.sum())), np.cumsum(is_member) * is_member
    # With NaN for its split, a test of membership is equal only by its set.
    splits = np.where(is_member, np.nan, nodes_splits.ravel().astype(np.float64))

    def descend(_: ops.Scope, trip: Value, at: Value, x: Value) -> Sequence[Item]:
        def of_node(column: Array) -> Value:
            return ops.take(ops.constant(column), ops.minimum(at, nodes - 1), 0)

        seen = ops.gather(x, at.shape, lambda row, _: (row, of_node(features)))
        split = of_node(splits.astype(x.dtype.numpy))
        equal = ops.equal(seen, split)
        if is_member.any():
            candidates = ops.take(ops.constant(members, x.dtype), of_node(set_numbers), 0)
            equal |= ops.reduce("max", ops.equal(ops.unsqueeze(seen, [2]), candidates), [2], keepdims=False)
        case = ops.where(ops.is_nan(seen), _MISSING, ops.where(equal, _EQUAL, ops.where(seen < split, _LESS, _GREATER)))
        return None, ops.gather(ops.constant(following), at.shape, lambda *_: (at, case))

    wide, start = ops.widen(x), ops.broadcast_to(ops.constant(roots), (x.shape[0], len(roots)))
    (end,), _ = ops.repeat(scope, ops.Closure(descend, [wide]), [start], _depth(following, roots, nodes))
    assert isinstance(end, Value)
    votes = ops.take(ops.constant(leaf_weights.ravel(), wide.dtype), end - nodes, 0)
    scores = _aggregate(votes, ops.take(ops.constant(leaf_targetids, I64), end - nodes, 0), targets, aggregate_function)
    return ops.cast(_transform(scores, post_transform), x.dtype)


def _check_range(numbers: Ints | Array, limit: float, what: str) -> Array:
    array = np.asarray(numbers, np.int64)
    if (outside := array[(array < 0) | (array >= limit)]).size:
        raise ModelError(f"{what} cannot be {outside[0]}")
    return array


def _places(numbers: Ints, are_leaves: Ints, nodes: int, leaves: int) -> Array:
    places, is_leaf = np.array(numbers, np.int64), np.array(are_leaves, bool)
    _check_range(places[~is_leaf], nodes, "a branch's node")
    _check_range(places[is_leaf], leaves, "a branch's leaf")
    return np.where(is_leaf, places + nodes, places)


def _sets(values: Array | None, count: int) -> Array:
    """An empty set and then those that NaNs end, as rows padded with NaN."""
    flat = np.zeros(0) if values is None else values.ravel().astype(np.float64)
    sets = np.split(flat, np.flatnonzero(np.isnan(flat)) + 1)[:count]
    if len(sets) < count or (count and not flat.size):
        raise ModelError(f"`membership_values` must have a set for each of {count} nodes")
    shape = count + 1, max(map(len, sets), default=0)
    limits.generate(math.prod(shape) * flat.itemsize, flat.nbytes)
    table = np.full(shape, np.nan)
    for row, members in zip(table[1:], sets):
        row[: len(members)] = members
    return table


def _depth(following: Array, roots: Array, nodes: int) -> int:
    level = roots
    for depth in range(1, min(nodes, _DEPTH_LIMIT) + 1):
        level = np.unique(following[level])
        if not (level := level[level < nodes]).size:
            return depth
    raise ModelError(f"a tree has a cycle, or more than {_DEPTH_LIMIT} levels")


def _aggregate(votes: Value, chosen: Value, targets: int, how: int) -> Value:
    """From each tree's vote for its chosen target. A target with no votes gets 0."""
    shape = votes.shape[0], targets

    def combined(x: Value, combiner: Literal["add", "min", "max"]) -> Value:
        start = ops.full(shape, ops.identity(combiner, x.dtype), x.dtype)
        return ops.scatter(start, x, lambda row, _: (row, chosen), combiner)

    if how in (_SUM, _AVERAGE):
        return combined(votes, "add") / (1 if how == _SUM else votes.shape[1])
    voted = combined(ops.full(votes.shape, True, BOOL), "max")
    return ops.where(voted, combined(votes, "min" if how == _MIN else "max"), 0)


def _transform(scores: Value, how: int) -> Value:
    if how == _LOGISTIC:
        return ops.sigmoid(scores)
    if how == _PROBIT:
        return math.sqrt(2) * erf_inverse(2 * scores - 1)
    if how == _SOFTMAX_ZERO:
        scores = ops.where(ops.equal(scores, 0), -math.inf, scores)
    return scores if how == _NONE else ops.softmax(scores)
