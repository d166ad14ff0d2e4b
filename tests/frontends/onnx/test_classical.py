"""The linear models, support vector machines and encoders of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from ml_nodes import agrees, assert_same, by_runtime, ml_node
from onnx import numpy_helper
from single_node import compiled, evaluated, noise

import graphkiln as gk

X = noise(37, 5)
NAMES = ["ant", "bée", "", "cat"]


def numbers(count, seed=1):
    return noise(count, seed=seed).tolist()


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX_ZERO", "SOFTMAX", "LOGISTIC"])
@pytest.mark.parametrize(("scores", "classes"), [(1, 2), (2, 2), (4, 4)])
def test_linear_models(scores, classes, transform):
    weights = {"coefficients": numbers(5 * scores), "intercepts": numbers(scores), "post_transform": transform}
    agrees(*ml_node("LinearClassifier", X.astype(np.float64), classlabels_ints=[7, 5, 1, 2][:classes], **weights))
    agrees(*ml_node("LinearRegressor", X[0], targets=scores, **weights))


def machine(kernel, counts, probabilities=False, gamma=0.3):
    pairs, vectors = len(counts) * (len(counts) - 1) // 2, sum(counts)
    return {
        "kernel_type": kernel,
        "kernel_params": [gamma, 0.5, 3.0],
        "support_vectors": numbers(5 * vectors),
        "vectors_per_class": counts,
        "coefficients": numbers(vectors * (len(counts) - 1), 2),
        "rho": (0.1 * noise(pairs)).tolist(),
        "classlabels_ints": list(range(10, 10 + len(counts))),
    } | ({"prob_a": numbers(pairs, 3), "prob_b": numbers(pairs, 4)} if probabilities else {})


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "SIGMOID", "RBF"])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("counts", [[3, 4], [2, 9, 1], [3, 1, 0, 4, 2, 5]])
def test_support_vector_classifiers(counts, probabilities, kernel):
    model, feed = ml_node("SVMClassifier", X, **machine(kernel, counts, probabilities))
    agrees(model, feed, rows=(1, 37))
    assert_same(evaluated(model, feed), by_runtime(model, feed))


@pytest.mark.parametrize("transform", ["LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("counts", [[3, 4], [2, 9, 1]])
def test_transforms_of_support_vector_classifiers(counts, transform):
    model, feed = ml_node("SVMClassifier", X, **machine("RBF", counts), post_transform=transform)
    assert_same(evaluated(model, feed), by_runtime(model, feed))


def test_machines_without_vectors_are_linear():
    linear = {"rho": [0.5], "kernel_params": [0.0, 0, 0]}
    agrees(*ml_node("SVMClassifier", X, coefficients=numbers(15), classlabels_strings=NAMES[:3], **linear))
    agrees(*ml_node("SVMRegressor", X, coefficients=numbers(5), one_class=1, **linear))


@pytest.mark.parametrize(("spread", "offset"), [(1, 1000), (1, 0), (1000, 0)])
def test_distances_do_not_cancel(spread, offset):
    vectors = noise(37, 5, seed=1) * np.float32(spread) + np.float32(offset)
    x = vectors + 0.3 * X
    x[0, 0], x[1, 1] = np.inf, np.nan
    attributes = {"support_vectors": vectors.ravel().tolist(), "n_supports": 37, "coefficients": numbers(37)}
    agrees(*ml_node("SVMRegressor", x, kernel_type="RBF", kernel_params=[0.5, 0, 0], rho=[1.0], **attributes))


GAPS = np.float32([[1, np.nan, -3], [0, 0, 0], [-1, -2, -4], [np.inf, 2, 0]])
COUNTS = np.int64([[1, 0, -3], [0, 0, 0], [7, 2, 4]])
WORDS = np.array([["cat", "dog"], ["", "bée"], ["ant", "cat"]], object)
FAR = np.random.default_rng(0).permutation(np.arange(-2500, 2500) * (1 << 50))
CASES = {
    "scale each": ("Scaler", COUNTS, {"offset": [1.0, 2, 3], "scale": [0.5, 2, -1]}),
    "scale all": ("Scaler", GAPS.astype(np.float64), {"offset": [1.0], "scale": [0.1]}),
    "max": ("Normalizer", GAPS, {"norm": "MAX"}),
    "l1": ("Normalizer", COUNTS, {"norm": "L1"}),
    "l2": ("Normalizer", GAPS[1:3], {"norm": "L2"}),
    "impute nan": ("Imputer", GAPS, {"imputed_value_floats": [5.0, 6, 7], "replaced_value_float": np.nan}),
    "impute zero": ("Imputer", COUNTS, {"imputed_value_int64s": [5], "replaced_value_int64": 0}),
    "one hot": ("OneHotEncoder", COUNTS.astype(np.float32) + 0.5, {"cats_int64s": [7, 0, -2]}),
    "one hot words": ("OneHotEncoder", WORDS, {"cats_strings": NAMES}),
    "words to numbers": ("CategoryMapper", WORDS, {"cats_strings": NAMES, "cats_int64s": [4, 0, 7, 9]}),
    "numbers to words": ("CategoryMapper", COUNTS, {"cats_strings": NAMES, "cats_int64s": [4, 0, 7, 9]}),
    "old words": ("LabelEncoder", WORDS, {"classes_strings": NAMES, "default_int64": 8, "version": 1}),
    "old numbers": ("LabelEncoder", COUNTS, {"classes_strings": NAMES, "default_string": "?", "version": 1}),
    "floats": (
        "LabelEncoder",
        GAPS,
        {"keys_floats": [np.nan, -0.0, np.inf, -2], "values_strings": NAMES, "version": 4},
    ),
    "renaming": ("LabelEncoder", WORDS, {"keys_strings": NAMES, "values_strings": NAMES[::-1]}),
    "one key": ("LabelEncoder", COUNTS, {"keys_int64s": [2], "values_floats": [0.5]}),
    "tensors": (
        "LabelEncoder",
        GAPS.astype(np.float64),
        {
            "keys_tensor": numpy_helper.from_array(np.float64([2, np.nan, -4])),
            "values_tensor": numpy_helper.from_array(np.int64([5, 6, 7])),
            "default_tensor": numpy_helper.from_array(np.int64([42])),
            "version": 4,
        },
    ),
    "many keys": (
        "LabelEncoder",
        np.stack([FAR, FAR + 1, FAR * 2], 1),
        {"keys_int64s": FAR.tolist(), "values_int64s": list(range(len(FAR)))},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_preprocessing(case):
    op_type, x, attributes = CASES[case]
    agrees(*ml_node(op_type, x, **attributes))


def test_features_are_cut_and_padded():
    agrees(*ml_node("FeatureVectorizer", X[:3], X[3:6], X[:6].reshape(3, 2, 5), inputdimensions=[2, 7, 10]))


def test_a_strict_encoder_fails_on_an_unknown_category():
    model, feed = ml_node("OneHotEncoder", COUNTS, cats_int64s=[1, 0, -3], zeros=0)
    agrees(model, feed, rows=(2,))
    with pytest.raises(gk.RunError, match="none of the encoder's categories"):
        compiled(model, feed)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("LinearRegressor", {"coefficients": numbers(4)}, "rows of 4 features"),
        ("LinearRegressor", {"coefficients": numbers(5), "targets": 2}, "do not make 2 rows"),
        ("LinearClassifier", {"coefficients": numbers(5)}, "one list of class labels"),
        ("SVMClassifier", machine("RBF", [2, 2, 2]) | {"rho": [1.0]}, "each of 3 pairs"),
        ("SVMClassifier", machine("RBF", [2, 2]) | {"coefficients": [1.0]}, "1 coefficients for 4 vectors"),
        ("SVMClassifier", machine("RBF", [2, 2]) | {"vectors_per_class": [5, -1]}, "a count for each"),
        ("Scaler", {"offset": [1.0, 2]}, "`offset` do not fit"),
        ("LabelEncoder", {"keys_int64s": [1], "values_int64s": [1]}, "not of the input's type"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(op_type, attributes, message):
    with pytest.raises(gk.ModelError, match=message):
        gk.compile(ml_node(op_type, X, **attributes)[0])
