"""The three operators of decision trees, against ONNX Runtime."""

import shutil
from statistics import NormalDist

import numpy as np
import pytest
from emulator import emulate
from ml_nodes import agrees, assert_same, by_runtime, ml_node
from onnx import numpy_helper
from oracle import both_widths
from single_node import close, compiled, evaluated

import graphkiln as gk

TARGETS, FEATURES = 3, 4


def forest(trees=5, seed=0):
    """Random trees of uneven depth, with every mode of node."""
    random, nodes, leaves, sets = np.random.default_rng(seed), [], [], []

    def grow(depth):
        if depth and random.random() < depth / 5:
            leaves.append((int(random.integers(TARGETS)), random.uniform(0.02, 0.18)))
            return 1, len(leaves) - 1
        number, mode = len(nodes), int(random.integers(7))
        nodes.append(None)
        if mode == 6:
            sets.extend([*random.choice(np.arange(1, 5), random.integers(1, 4), replace=False), np.nan])
        test = mode, int(random.integers(FEATURES)), random.integers(1, 5), int(random.integers(2))
        nodes[number] = (*test, *grow(depth + 1), *grow(depth + 1))
        return 0, number

    roots = [grow(0)[1] for _ in range(trees)]
    names = "modes featureids splits missing_value_tracks_true trueleafs truenodeids falseleafs falsenodeids"
    attributes = {f"nodes_{name}": list(column) for name, column in zip(names.split(), zip(*nodes))}
    targets, weights = zip(*leaves)
    tensors = {
        "nodes_modes": np.uint8(attributes["nodes_modes"]),
        "nodes_splits": np.float32(attributes["nodes_splits"]),
        "leaf_weights": np.float32(weights),
        "membership_values": np.float32(sets),
    }
    attributes |= {name: numpy_helper.from_array(x) for name, x in tensors.items()}
    return attributes | {"tree_roots": roots, "leaf_targetids": list(targets), "n_targets": TARGETS}


def ensemble(**attributes):
    x = np.random.default_rng(1).choice(np.float32([0, 1, 2, 3, 4, 5, np.nan]), (37, FEATURES))
    return ml_node("TreeEnsemble", x, version=5, **attributes)


@pytest.mark.parametrize(
    ("aggregate", "transform", "run"), [(1, 0, compiled), (2, 0, compiled), (0, 0, evaluated), (3, 3, evaluated)]
)
def test_a_forest_agrees_with_onnx_runtime(aggregate, transform, run):
    model, feed = ensemble(**forest(), aggregate_function=aggregate, post_transform=transform)
    close(run(model, feed), by_runtime(model, feed))


def test_transforms_follow_the_standard():
    """ONNX Runtime has the numbers of softmax and the logistic function the other way round."""
    scores, *transformed = (evaluated(*ensemble(**forest(), post_transform=how))[0] for how in (0, 1, 2, 4))
    powers, probit = np.exp(scores), np.vectorize(lambda p: NormalDist().inv_cdf(p) if p else -np.inf)
    close(transformed, [powers / powers.sum(1, keepdims=True), powers / (1 + powers), probit(scores)])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 10_000, "cannot be 10000"),
        ("nodes_featureids", -1, "a feature cannot be -1"),
        ("nodes_featureids", FEATURES, "out of range"),
        ("leaf_targetids", TARGETS, "target cannot be 3"),
    ],
)
def test_numbers_out_of_range_are_refused(name, value, message):
    attributes = forest()
    attributes[name][0] = value
    with pytest.raises(gk.KilnError, match=message):
        compiled(*ensemble(**attributes))


def test_a_cycle_is_refused():
    attributes = forest()
    attributes["nodes_trueleafs"][0] = attributes["nodes_truenodeids"][0] = 0
    with pytest.raises(gk.ModelError, match="cycle"):
        compiled(*ensemble(**attributes))


ORDERS = ("LEQ", "LT", "GTE", "GT")
MODES = (*ORDERS, "EQ", "NEQ")
TINY = float(np.finfo(np.float32).tiny)
VALUES = (-np.inf, -2.5, -1, -TINY, -0.0, 0.0, TINY, 1, float(np.nextafter(np.float32(1), 2)), 2, 3, np.inf, np.nan)


def listed(prefix, vote, trees=9, depth=7, features=FEATURES, modes=MODES, stop=0.2, values=VALUES, seed=0):
    """The attributes of the older operators. `vote(random, tree)` gives the (target, weight) pairs of a leaf."""
    random, nodes, votes = np.random.default_rng(seed), [], []

    def grow(tree, first, level):
        nodes.append(None)
        at, number = len(nodes) - 1, len(nodes) - 1 - first
        if level == depth or random.random() < stop:
            nodes[at] = tree, number, "LEAF", 0, 0.0, 0, 0, 0
            votes.extend((tree, number, int(target), float(weight)) for target, weight in vote(random, tree))
        else:
            test = f"BRANCH_{random.choice(modes)}", int(random.integers(features)), float(random.choice(values))
            branches = grow(tree, first, level + 1), grow(tree, first, level + 1)
            nodes[at] = tree, number, *test, int(random.integers(2)), *branches
        return number

    for tree in range(trees):
        grow(tree, len(nodes), 0)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids".split()
    attributes = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*nodes))}
    return attributes | {
        f"{prefix}_{n}": list(c) for n, c in zip(("treeids", "nodeids", "ids", "weights"), zip(*votes))
    }


def rows_of(count=300, features=FEATURES, dtype=np.float32, values=VALUES):
    return np.random.default_rng(1).choice(np.array(values, dtype), (count, features))


def some_of(targets, most, low=-1):
    def vote(random, tree):
        chosen = random.choice(targets, random.integers(1, most + 1), replace=False)
        return zip(chosen, random.uniform(low, 1, most))

    return vote


def one_for_each_tree(targets):
    return lambda random, tree: [(tree % targets, random.normal())]


def regressor(targets, vote, x=None, shape=None, **attributes):
    x, nodes = rows_of() if x is None else x, listed("target", vote, **shape or {})
    return ml_node("TreeEnsembleRegressor", x, n_targets=targets, **nodes | attributes)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MAX", "MIN"])
@pytest.mark.parametrize(
    ("targets", "vote"),
    [(1, some_of(1, 1)), (12, one_for_each_tree(11)), (2, some_of(2, 2)), (7, some_of(7, 3)), (43, some_of(43, 4))],
    ids=["one", "one for each tree", "two", "one run", "several runs"],
)
def test_votes_are_combined_in_every_layout(targets, vote, aggregate):
    model, feed = regressor(targets, vote, aggregate_function=aggregate)
    agrees(model, feed, rows=(1, 7, 8, 33, 300))
    assert_same(evaluated(model, feed), by_runtime(model, feed))


@pytest.mark.parametrize(
    "shape",
    [
        {"trees": 70, "depth": 4},
        {"trees": 1, "depth": 0},
        {"trees": 20, "depth": 1},
        {"trees": 2, "depth": 40, "stop": 0.45, "seed": 5},
        {"trees": 1, "depth": 15, "stop": 0, "modes": ("LEQ",) * 3 + ("EQ",), "values": (-1, 0, 1)},
        {"trees": 3, "depth": 9, "features": 900, "stop": 0},
        {"trees": 5, "depth": 9, "features": 900, "stop": 0},
        {"trees": 300, "depth": 4, "features": 1500, "stop": 0, "modes": ORDERS},
        {"trees": 13, "depth": 9, "stop": 0.05},
    ],
    ids=["many", "a leaf", "stumps", "deep", "long jumps", "wide", "wide forest", "many columns", "uneven"],
)
def test_trees_of_every_shape(shape):
    x = rows_of(2100, shape.get("features", FEATURES))
    agrees(*regressor(1, some_of(1, 1), x, shape), rows=(1, 5, 41, 2100))


@both_widths
@pytest.mark.parametrize("rows", [1, 100])
def test_fixed_sizes(target, rows):
    x = rows_of(rows)
    agrees(*regressor(3, some_of(3, 2), x, {"trees": 40}), target=target, shapes={"x0": x.shape})


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64, from qemu-user")
@pytest.mark.parametrize(("rows", "targets"), [(3, 1), (77, 1), (77, 7)])
def test_on_arm(rows, targets, tmp_path):
    model, feed = regressor(targets, some_of(targets, 1), rows_of(rows))
    results = emulate(gk.compile(model, target="aarch64"), [feed["x0"]], tmp_path / "program", sizes={"n": rows})
    assert_same(results, by_runtime(model, feed))


def test_a_target_with_no_votes_has_its_base_value():
    """As in the standard's reference. ONNX Runtime gives it 0."""
    (plain,) = by_runtime(*regressor(3, some_of(2, 1), aggregate_function="AVERAGE"))
    based = regressor(3, some_of(2, 1), aggregate_function="AVERAGE", base_values=[1.0, 2, 3])
    close(evaluated(*based), [plain + np.float32([1, 2, 3])])


def test_no_rows_give_no_results():
    assert compiled(*regressor(3, some_of(3, 2), rows_of(0), {"trees": 40}))[0].shape == (0, 3)


def test_results_do_not_depend_on_the_threads():
    model, feed = regressor(1, some_of(1, 1), shape={"trees": 200, "depth": 5})
    model = gk.compile(model)
    one, three = (gk.Executor(model, threads=n).run(feed)["y0"] for n in (1, 3))
    np.testing.assert_array_equal(one, three)


def test_doubles_are_compared_as_doubles():
    values = (1, 1 + 1e-12, 1 - 1e-12, -1e300, 1e300, 0, np.nan)
    nodes = listed("target", some_of(3, 2), values=values)
    for name in ("nodes_values", "target_weights"):
        nodes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(nodes.pop(name)))
    x, base = rows_of(dtype=np.float64, values=values), numpy_helper.from_array(np.array([1.0, 2, 3]))
    agrees(*ml_node("TreeEnsembleRegressor", x, n_targets=3, base_values_as_tensor=base, **nodes), rows=(3, 300))


def test_chains_of_categories_that_share_a_branch():
    """Nodes 0 to 3 are one set. Node 4 has two parents, so it cannot join them, and node 5 tests another feature."""
    nodes = {
        "nodes_treeids": [0] * 10,
        "nodes_nodeids": [9, *range(9)],
        "nodes_modes": ["BRANCH_GT", *["BRANCH_EQ"] * 6, *["LEAF"] * 3],
        "nodes_featureids": [2, 0, 0, 0, 0, 0, 1, 0, 0, 0],
        "nodes_values": [0.0, 3, -1, 3, 0, 2, 1, 0, 0, 0],
        "nodes_missing_value_tracks_true": [0, 0, 0, 1, 0, 0, 0, 0, 0, 0],
        "nodes_truenodeids": [4, 6, 6, 6, 6, 6, 6, 0, 0, 0],
        "nodes_falsenodeids": [0, 1, 2, 3, 4, 5, 7, 0, 0, 0],
    }
    votes = {
        "target_treeids": [0] * 3,
        "target_nodeids": [6, 7, 8],
        "target_ids": [0] * 3,
        "target_weights": [1.0, 2, 3],
    }
    x = rows_of()
    passes = (x[:, 0] == 2) | (x[:, 1] == 1) | (~(x[:, 2] > 0) & (np.isin(x[:, 0], [3, -1, 0]) | np.isnan(x[:, 0])))
    (y,) = compiled(*ml_node("TreeEnsembleRegressor", x, n_targets=1, **nodes, **votes))
    np.testing.assert_array_equal(y[:, 0], np.where(passes, 1, 2))


def test_trees_may_share_nodes():
    attributes = forest()
    roots = attributes["tree_roots"]
    singly = [evaluated(*ensemble(**attributes | {"tree_roots": [root]}))[0] for root in (0, 1, roots[2], 0)]
    close(compiled(*ensemble(**attributes | {"tree_roots": [0, 1, roots[2], 0]})), [sum(singly)])


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("base", [None, [0.25], [0.25, -0.5]])
@pytest.mark.parametrize("low", [0, -0.2])
@pytest.mark.parametrize("voted", [[0], [1], [0, 1]])
def test_two_classes_follow_onnx_runtime(voted, low, base, transform):
    nodes = listed("class", lambda random, _: [(c, random.uniform(low, 0.2)) for c in voted], trees=4, depth=3)
    attributes = {"classlabels_int64s": [0, 1], "base_values": base, "post_transform": transform}
    model, feed = ml_node("TreeEnsembleClassifier", rows_of(40), **nodes, **attributes)
    assert_same(evaluated(model, feed), by_runtime(model, feed))


@pytest.mark.parametrize(
    ("vote", "base", "transform", "dtype"),
    [
        (some_of(5, 2), None, "SOFTMAX_ZERO", np.float32),
        (some_of(5, 2), [-0.1, -0.2, 0.0, 0.1, -1.0], "LOGISTIC", np.int32),
        (some_of(5, 5, low=0), None, "NONE", np.float64),
        (lambda random, _: enumerate(random.uniform(0.01, 0.2, 5)), None, "PROBIT", np.float32),
        (one_for_each_tree(5), None, "SOFTMAX", np.float32),
        (lambda random, tree: [(tree + 1, -random.random())], [-9.0] * 5, "SOFTMAX", np.int64),
    ],
)
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [9, 3, 4, -1, 7]}, {"classlabels_strings": list("edcba")}])
def test_many_classes(labels, vote, base, transform, dtype):
    nodes, x = listed("class", vote, trees=2), rows_of(dtype=dtype, values=range(-2, 4))
    agrees(*ml_node("TreeEnsembleClassifier", x, base_values=base, post_transform=transform, **nodes, **labels))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "a tree has a cycle"),
        ("nodes_falsenodeids", 999, "tree 0 has no node 999"),
        ("nodes_nodeids", 3, "tree 0 has node 3 twice"),
        ("nodes_treeids", -1, "a tree's id cannot be -1"),
        ("nodes_modes", "BRANCH_ODD", "mode cannot be 'BRANCH_ODD'"),
        ("target_ids", 1, "target cannot be 1"),
        ("target_treeids", 99, "tree 99 has no node"),
        ("nodes_featureids", FEATURES, "feature 4 is out of range"),
    ],
)
def test_malformed_lists_are_refused(name, value, message):
    nodes = listed("target", some_of(1, 1))
    nodes[name][0] = value
    with pytest.raises(gk.ModelError, match=message):
        gk.compile(ml_node("TreeEnsembleRegressor", rows_of(), n_targets=1, **nodes)[0])


def test_too_few_features_fail_the_run():
    model, feed = regressor(1, some_of(1, 1))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    agrees(model, feed)
    with pytest.raises(gk.KilnError, match="feature 3 is out of range"):
        compiled(model, {"x0": rows_of(features=3)})
