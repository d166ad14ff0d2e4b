"""TreeEnsemble, against ONNX Runtime."""

from statistics import NormalDist

import numpy as np
import pytest
from onnx import helper, numpy_helper
from single_node import Fed, close, compiled, evaluated, model_of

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
    model, feed = model_of("ai.onnx.ml.TreeEnsemble", [Fed(x, "n")], opset=21, **attributes)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 5))
    return model, feed


@pytest.mark.parametrize(
    ("aggregate", "transform", "run"), [(1, 0, compiled), (2, 0, compiled), (0, 0, evaluated), (3, 3, evaluated)]
)
def test_a_forest_agrees_with_onnx_runtime(aggregate, transform, run, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, feed = ensemble(**forest(), aggregate_function=aggregate, post_transform=transform)
    close(run(model, feed), onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed))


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
