"""Linear models and support vector machines. They compute in float32, whatever their input is."""

import math
from typing import Literal, TypedDict, Unpack

import numpy as np

from graphkiln import ops
from graphkiln.base import limits
from graphkiln.base.dtypes import F32, Array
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
from graphkiln.frontends.onnx.registry import FloatArray, Floats, Ints, Strings, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.ml.coupling import CouplePairs

# A squared distance that comes from a matmul is off by a few roundings of the squared lengths. That is harmless while
# those are at most this, in the units of the exponent.
_SHORT_VECTORS = 16
# libsvm keeps the probability of each pair of classes this far from 0 and 1.
_LEAST_PROBABILITY = 1e-7


class Kernel(TypedDict, total=False):
    kernel_params: Floats
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"]
    support_vectors: FloatArray


@onnx_op("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value, *, coefficients: FloatArray, intercepts: Floats = (), post_transform: Transform = "NONE", targets: int = 1
) -> Value:
    return transformed(_linear(x, _matrix("coefficients", coefficients, targets), intercepts), post_transform)


@onnx_op("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: FloatArray,
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
    scope: ops.Scope,
) -> tuple[Value, Value]:
    """`multi_class` only says how the model was trained."""
    labels = labels_of(classlabels_ints, classlabels_strings, scope)
    count = len(intercepts or classlabels_ints or classlabels_strings)
    scores = _linear(x, _matrix("coefficients", coefficients, count), intercepts)
    if count == 1:
        both = two_scores(scores, post_transform, True) if labels.size == 2 else transformed(scores, post_transform)
        return either_class(labels, scores > 0), both
    if count != labels.size:
        raise ModelError(f"it has {count} intercepts for {labels.size} class labels")
    return best_class(labels, scores), transformed(scores, post_transform)


@onnx_op("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: FloatArray,
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Literal["NONE"] = "NONE",
    rho: Floats,
    **kernel: Unpack[Kernel],
) -> Value:
    features = _similarities(x, n_supports, kernel) if n_supports else x
    scores = _linear(features, _matrix("coefficients", coefficients, 1), rho[:1])
    return ops.where(scores > 0, ops.constant(1, F32), -1) if one_class else scores


@onnx_op("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: FloatArray,
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats,
    vectors_per_class: Ints = (),
    scope: ops.Scope,
    **kernel: Unpack[Kernel],
) -> tuple[Value, Value]:
    labels, classes = (
        labels_of(classlabels_ints, classlabels_strings, scope),
        len(classlabels_ints or classlabels_strings),
    )
    if not any(vectors_per_class):
        scores = _linear(x, _matrix("coefficients", coefficients, classes), rho[:1] * classes)
        return best_class(labels, scores), transformed(scores, post_transform)

    pairs = classes * (classes - 1) // 2
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0 or not pairs:
        raise ModelError(f"`vectors_per_class` must have a count for each of the {classes} classes, at least two")
    if len(rho) != pairs or len(prob_a) != len(prob_b) or len(prob_a) not in (0, pairs):
        raise ModelError(
            f"`rho`, and any `prob_a` and `prob_b`, must have a number for each of {pairs} pairs of classes"
        )
    similarities = _similarities(x, sum(vectors_per_class), kernel)
    weights = _matrix("coefficients", coefficients, classes - 1)
    scores = _pair_scores(similarities, weights, np.array(vectors_per_class)) + ops.constant(rho, F32)
    # The pairs (i, j) with i < j are in row-major order, and i wins if their score is positive.
    first, second = np.triu_indices(classes, 1)
    numbers = np.zeros((classes, classes), np.int64)
    numbers[first, second] = numbers[second, first] = np.arange(pairs)
    own, other = (ops.iota([classes, classes], lambda *i, axis=axis: i[axis]) for axis in (0, 1))
    duels = ops.take(scores, ops.constant(numbers), 1) > 0
    wins = ops.cast((duels & (own < other)) | (~duels & (own > other)), F32)
    label = best_class(labels, ops.reduce("add", wins, [2], keepdims=False))
    if prob_a:
        chances = ops.sigmoid(-(scores * ops.constant(prob_a, F32) + ops.constant(prob_b, F32)))
        chances = ops.clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return label, transformed(ops.apply(CouplePairs(classes), chances), post_transform)
    if classes == 2:
        return label, two_scores(scores, post_transform, post_transform != "NONE")
    return label, transformed(scores, post_transform)


def _matrix(name: str, numbers: Array, rows: int) -> Array:
    if rows < 1 or not len(numbers) or len(numbers) % rows:
        raise ModelError(f"the {len(numbers)} numbers of `{name}` do not make {rows} rows")
    return numbers.reshape(rows, -1)


def _features(x: Value, count: int) -> Value:
    x = ops.cast(as_rows(x), F32)
    return ops.with_shape(x, (x.shape[0], count), f"it takes rows of {count} features, not {list(x.shape)}")


def _linear(x: Value, weights: Array, intercepts: Floats) -> Value:
    if len(intercepts) not in (0, len(weights)):
        raise ModelError(f"it has {len(intercepts)} intercepts for {len(weights)} scores")
    scores = ops.matmul(_features(x, weights.shape[1]), ops.constant(weights.T))
    return scores + ops.constant(intercepts, F32) if intercepts else scores


def _similarities(x: Value, count: int, kernel: Kernel) -> Value:
    """The kernel function of each row and each support vector."""
    vectors, kind = (
        _matrix("support_vectors", kernel.get("support_vectors", np.zeros(0)), count),
        kernel.get("kernel_type"),
    )
    if len(parameters := kernel.get("kernel_params") or (0.0, 0.0, 0.0)) != 3:
        raise ModelError("`kernel_params` must be gamma, coef0 and the degree")
    gamma, offset, degree = parameters
    if kind == "RBF":
        return ops.exp(_squared_distances(_features(x, vectors.shape[1]), vectors, gamma) * -gamma)
    products = _linear(x, vectors, ())
    if kind == "POLY":
        return ops.power(products * gamma + offset, degree)
    return ops.tanh(products * gamma + offset) if kind == "SIGMOID" else products


def _squared_distances(x: Value, vectors: Array, gamma: float) -> Value:
    with np.errstate(all="ignore"):
        centred = vectors - (centre := vectors.mean(0))
        lengths = np.square(centred, dtype=np.float64).sum(1)
        are_short = abs(gamma) * lengths.max() <= _SHORT_VECTORS
    if not are_short:
        differences = ops.unsqueeze(x, [2]) - ops.constant(vectors.T.copy())
        return ops.reduce("add", differences * differences, [1], keepdims=False)
    x = x - ops.constant(centre)
    own = ops.reduce("add", x * x, [1])
    distances = ops.matmul(x, ops.constant(-2 * centred.T)) + ops.constant(lengths, F32) + own
    return ops.where(own < math.inf, ops.maximum(distances, 0), own)


def _pair_scores(similarities: Value, weights: Array, counts: Array) -> Value:
    """Each class's vectors have a row of weights against each other class. A pair adds up its two classes' sums."""
    if weights.shape[1] != counts.sum():
        raise ModelError(f"it has {weights.size} coefficients for {counts.sum()} vectors and {len(counts)} classes")
    classes, rows, slots = len(counts), similarities.shape[0], np.arange(counts.max())
    if classes == 2:
        return ops.matmul(similarities, ops.constant(weights.T))
    limits.generate(classes * len(slots) * weights[:, 0].nbytes, weights.nbytes)
    # Classes with fewer vectors are padded with weights of zero.
    real = slots < counts[:, None]
    vectors = np.where(real, (np.cumsum(counts) - counts)[:, None] + slots, 0)
    grouped = ops.move_axis(ops.take(similarities, ops.constant(vectors), 1), 1, 0)
    sums = ops.matmul(grouped, ops.constant(np.where(real[..., None], weights.T[vectors], 0)))
    first, second = np.triu_indices(classes, 1)

    def against(own: Array, other: Array) -> Value:
        return ops.gather(sums, (rows, len(own)), lambda row, _: (ops.constant(own), row, ops.constant(other)))

    return against(first, second - 1) + against(second, first)
