"""Ensembles of decision trees."""

import math
from dataclasses import replace
from typing import Literal, Required, TypedDict, Unpack, get_args

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import F32, F64, I32, Array
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.classical import ML
from graphkiln.frontends.onnx.operators.scores import (
    Transform,
    as_rows,
    best_class,
    either_class,
    labels_of,
    transformed,
    two_scores,
)
from graphkiln.frontends.onnx.registry import FloatArray, IntArray, Ints, Strings, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.special import erf_inverse
from graphkiln.ops.ml.forests import MEMBER, Forest, always_voted, combine_votes

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]
# In the order of `forests`, which is also that of TreeEnsemble's numbers.
_MODES = {f"BRANCH_{name}": n for n, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])} | {"LEAF": -1}


class Nodes(TypedDict, total=False):
    """The attributes of the older operators, in which nodes and leaves are one list. Hit rates are only hints."""

    base_values: FloatArray
    base_values_as_tensor: Array
    nodes_falsenodeids: Required[IntArray]
    nodes_featureids: Required[IntArray]
    nodes_hitrates: FloatArray
    nodes_hitrates_as_tensor: Array
    nodes_missing_value_tracks_true: IntArray
    nodes_modes: Required[Strings]
    nodes_nodeids: Required[IntArray]
    nodes_treeids: Required[IntArray]
    nodes_truenodeids: Required[IntArray]
    nodes_values: FloatArray
    nodes_values_as_tensor: Array


@onnx_op("TreeEnsemble", since=5, domain=ML)
def tree_ensemble(
    x: Value,
    *,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    leaf_targetids: IntArray,
    leaf_weights: Array,
    membership_values: Array | None = None,
    n_targets: int | None = None,
    nodes_falseleafs: IntArray,
    nodes_falsenodeids: IntArray,
    nodes_featureids: IntArray,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: IntArray | None = None,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: IntArray,
    nodes_truenodeids: IntArray,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
    tree_roots: IntArray,
) -> Value:
    nodes, leaves = len(nodes_featureids), len(leaf_targetids)
    missing = _flags(nodes_missing_value_tracks_true, nodes)
    columns = (nodes_falseleafs, nodes_falsenodeids, nodes_trueleafs, nodes_truenodeids, missing)
    if {*map(len, columns), nodes_modes.size, nodes_splits.size} != {nodes} or leaf_weights.size != leaves:
        raise ModelError("the lists of nodes, or those of leaves, differ in length")
    if not len(tree_roots) or not leaves:
        raise ModelError("it has no trees")
    targets = _count_of_targets(int(leaf_targetids.max()) + 1 if n_targets is None else n_targets)
    modes = _in_range(nodes_modes.ravel(), MEMBER + 1, "a node's mode")
    forest = Forest(
        _in_range(tree_roots, nodes, "a root"),
        _in_range(nodes_featureids, I32.highest, "a feature"),
        modes,
        nodes_splits.ravel(),
        missing,
        _places(nodes_truenodeids, nodes_trueleafs, nodes, leaves),
        _places(nodes_falsenodeids, nodes_falseleafs, nodes, leaves),
        *_members(membership_values, np.flatnonzero(modes == MEMBER)),
        leaves,
        targets,
        np.arange(leaves),
        _in_range(leaf_targetids, targets, "a leaf's target"),
        leaf_weights.ravel(),
    )
    scores = ops.cast(_aggregate(forest, x, get_args(Aggregate)[aggregate_function]), ops.widen(x).dtype)
    # Unlike the older operators, this one follows the standard for a single target and for the probit.
    match how := get_args(Transform)[post_transform]:
        case "PROBIT":
            return ops.cast(math.sqrt(2) * erf_inverse(2 * scores - 1), x.dtype)
        case "LOGISTIC":
            return ops.cast(ops.sigmoid(scores), x.dtype)
    return ops.cast(transformed(scores, how) if targets > 1 or how == "NONE" else ops.softmax(scores), x.dtype)


@onnx_op("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Value,
    *,
    aggregate_function: Aggregate = "SUM",
    n_targets: int,
    post_transform: Transform = "NONE",
    target_ids: IntArray,
    target_nodeids: IntArray,
    target_treeids: IntArray,
    target_weights: FloatArray | None = None,
    target_weights_as_tensor: Array | None = None,
    **nodes: Unpack[Nodes],
) -> Value:
    weights = _numbers("target_weights", target_weights, target_weights_as_tensor)
    forest, base = _read(nodes, _count_of_targets(n_targets), target_treeids, target_nodeids, target_ids, weights)
    if base.size not in (0, n_targets):
        raise ModelError(f"it has {base.size} base values for {n_targets} targets")
    return transformed(ops.cast(_aggregate(forest, x, aggregate_function, base), F32), post_transform)


@onnx_op("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Value,
    *,
    class_ids: IntArray,
    class_nodeids: IntArray,
    class_treeids: IntArray,
    class_weights: FloatArray | None = None,
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: Transform = "NONE",
    scope: ops.Scope,
    **nodes: Unpack[Nodes],
) -> tuple[Value, Value]:
    labels, classes = (
        labels_of(classlabels_int64s, classlabels_strings, scope),
        len(classlabels_int64s or classlabels_strings),
    )
    weights = _numbers("class_weights", class_weights, class_weights_as_tensor)
    forest, base = _read(nodes, classes, class_treeids, class_nodeids, class_ids, weights)
    if base.size not in (0, classes) and (base.size, classes) != (1, 2):
        raise ModelError(f"it has {base.size} base values for {classes} classes")
    if classes == 2:
        return _binary(forest, x, labels, base, post_transform)
    scores = ops.cast(_aggregate(forest, x, "SUM", base), F64 if x.dtype is F64 else F32)
    result = transformed(ops.cast(scores, F32), post_transform)
    if classes == 1:
        return either_class(labels, scores > 0), result
    if not base.size and not _votes_decide(forest):
        counts = _aggregate(replace(forest, weights=np.ones(len(forest.weights), np.float32)), x, "SUM")
        scores = ops.where(counts > 0, scores, -math.inf)
    return best_class(labels, scores), result


def _votes_decide(forest: Forest) -> bool:
    """A class with no vote cannot win. Whether the scores alone are sure to show that, as they are in usual models."""
    if (forest.weights >= 0).all() and np.bincount(forest.vote_leaves, forest.weights, forest.leaves).all():
        return True
    votes = np.unique(forest.vote_leaves * forest.targets + forest.vote_targets)
    return len(votes) == forest.leaves * forest.targets or bool(always_voted(forest).all())


def _binary(forest: Forest, x: Value, labels: Value, base: Array, how: Transform) -> tuple[Value, Value]:
    """ONNX Runtime's rules for two classes. Most exporters write votes for class 0 alone, and mean them for class 1."""
    voted = np.bincount(forest.vote_targets, minlength=2) > 0
    is_probability = not voted.all() and bool((forest.weights >= 0).all())
    threshold, dtype = 0.5 if is_probability else 0.0, F64 if x.dtype is F64 else F32
    if not voted[1]:
        score = ops.cast(_aggregate(replace(forest, targets=1), x, "SUM", base[:1]), dtype)
        label, score = either_class(labels, score > threshold), ops.cast(score, F32)
        if base.size < 2:
            return label, two_scores(score, how, is_probability)
        return label, transformed(ops.pad(score, [(0, 0), (0, 1)]), how)
    first, second = ops.split(_aggregate(forest, x, "SUM"), 1, [1, 1])
    if base.size == 2:
        second = first + float(base[1])
    first = (-second if base.size == 2 else first + float(base.sum())) if voted[0] else first
    scores = ops.cast(ops.concat([first, second], 1), F32)
    return either_class(labels, ops.cast(second, dtype) > threshold), transformed(scores, how)


def _aggregate(forest: Forest, x: Value, how: Aggregate, base: Array | None = None) -> Value:
    votes = combine_votes(forest, as_rows(x), "min" if how == "MIN" else "max" if how == "MAX" else "add")
    votes = votes / len(forest.roots) if how == "AVERAGE" else votes
    return votes if base is None or not base.size else votes + ops.constant(base, F64)


def _read(nodes: Nodes, targets: int, trees: Array, ids: Array, voted: Array, weights: Array) -> tuple[Forest, Array]:
    """The forest with these votes, and the base values."""
    base = _numbers("base_values", nodes.get("base_values"), nodes.get("base_values_as_tensor"))
    splits = _numbers("nodes_values", nodes.get("nodes_values"), nodes.get("nodes_values_as_tensor"))
    if unknown := set(nodes["nodes_modes"]) - set(_MODES):
        raise ModelError(f"a node's mode cannot be {min(unknown)!r}")
    modes = np.fromiter(map(_MODES.__getitem__, nodes["nodes_modes"]), np.int64)
    tree, node, features = nodes["nodes_treeids"], nodes["nodes_nodeids"], nodes["nodes_featureids"]
    if_true, if_false = nodes["nodes_truenodeids"], nodes["nodes_falsenodeids"]
    missing = _flags(nodes.get("nodes_missing_value_tracks_true"), len(modes))
    if {*map(len, (tree, node, features, if_true, if_false, splits, missing))} != {len(modes)}:
        raise ModelError("the lists of nodes differ in length")
    if {*map(len, (trees, ids, voted))} != {len(weights)}:
        raise ModelError("the lists of votes differ in length")
    if not len(modes):
        raise ModelError("it has no trees")
    inner = modes >= 0
    count, places = int(inner.sum()), np.where(inner, np.cumsum(inner), inner.sum() + np.cumsum(~inner)) - 1
    names = _names(tree, node)
    order = np.argsort(names, kind="stable")
    if (repeated := order[1:][np.diff(names[order]) == 0]).size:
        raise ModelError(f"tree {tree[repeated[0]]} has node {node[repeated[0]]} twice")

    def place_of(trees: Array, ids: Array) -> Array:
        wanted = _names(trees, ids)
        found = order[np.minimum(np.searchsorted(names[order], wanted), len(order) - 1)]
        if (absent := np.flatnonzero(names[found] != wanted)).size:
            raise ModelError(f"tree {trees[absent[0]]} has no node {ids[absent[0]]}")
        return np.asarray(places[found])

    # Old exporters also wrote votes for nodes that are no leaves, which no row ends at.
    leaves = place_of(trees, ids) - count
    # With one target, ONNX Runtime reads only a leaf's first vote. skl2onnx's decision paths rely on that.
    kept = np.unique(leaves, return_index=True)[1] if targets == 1 else np.arange(len(leaves))
    kept = kept[leaves[kept] >= 0]
    forest = Forest(
        places[np.sort(np.unique(tree, return_index=True)[1])],
        _in_range(features[inner], I32.highest, "a feature"),
        modes[inner],
        splits[inner],
        missing[inner],
        place_of(tree[inner], if_true[inner]),
        place_of(tree[inner], if_false[inner]),
        *_members(None, np.zeros(0, np.int64)),
        len(modes) - count,
        targets,
        leaves[kept],
        _in_range(voted, targets, "a leaf's target")[kept],
        weights[kept],
    )
    return forest, base


def _names(trees: Array, ids: Array) -> Array:
    return np.asarray(_in_range(trees, I32.highest, "a tree's id") << 32 | _in_range(ids, I32.highest, "a node's id"))


def _numbers(name: str, floats: Array | None, tensor: Array | None) -> Array:
    given = [x.ravel() for x in (floats, tensor) if x is not None and x.size]
    if len(given) > 1:
        raise ModelError(f"it has both `{name}` and `{name}_as_tensor`")
    return given[0] if given else np.zeros(0, np.float32)


def _flags(numbers: Array | None, count: int) -> Array:
    return np.zeros(count, bool) if numbers is None or not numbers.size else numbers.astype(bool)


def _count_of_targets(count: int) -> int:
    if not 0 < count < I32.highest:
        raise ModelError(f"it cannot have {count} targets")
    return count


def _in_range(numbers: Array, limit: float, what: str) -> Array:
    array = np.asarray(numbers, np.int64)
    if (outside := array[(array < 0) | (array >= limit)]).size:
        raise ModelError(f"{what} cannot be {outside[0]}")
    return array


def _places(places: Array, are_leaves: Array, nodes: int, leaves: int) -> Array:
    is_leaf = are_leaves != 0
    _in_range(places[~is_leaf], nodes, "a branch's node")
    _in_range(places[is_leaf], leaves, "a branch's leaf")
    return np.where(is_leaf, places + nodes, places)


def _members(values: Array | None, nodes: Array) -> tuple[Array, Array]:
    """The node and the value of each member, from a set for each of these nodes, with NaN after it."""
    flat = np.zeros(0, np.float32) if values is None else values.ravel()
    ends = np.isnan(flat)
    if ends.sum() + (flat.size and not ends[-1]) < len(nodes):
        raise ModelError(f"`membership_values` must have a set for each of {len(nodes)} nodes")
    sets = np.cumsum(ends)
    kept = ~ends & (sets < len(nodes))
    return nodes[sets[kept]], flat[kept]
