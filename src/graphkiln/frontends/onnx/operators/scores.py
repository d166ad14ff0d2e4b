"""What the classifiers and regressors of ai.onnx.ml share. Where the standard is silent, ONNX Runtime sets the rule."""

import math
from typing import Literal

from graphkiln import ops
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, Strings
from graphkiln.graph import Value
from graphkiln.ops import text

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
# The constant of Winitzki's approximation to the inverse error function.
_WINITZKI = 0.147


def as_rows(x: Value) -> Value:
    if x.rank not in (1, 2):
        raise ModelError(f"{list(x.shape)} is not a row of features, or a batch of them")
    return x if x.rank == 2 else ops.unsqueeze(x, [0])


def labels_of(numbers: Ints, names: Strings, scope: ops.Scope) -> Value:
    if bool(numbers) == bool(names):
        raise ModelError("it must have one list of class labels")
    return text.constant(names, scope) if names else ops.constant(numbers, I64)


def best_class(labels: Value, scores: Value) -> Value:
    """The first with the highest score. A NaN never beats an earlier score, and nothing beats it in first place."""
    first, classes = ops.equal(ops.iota(scores.shape[1:]), 0), scores.shape[1]
    scores = ops.where(ops.is_nan(scores), ops.where(first, ops.lift(math.inf, scores.dtype), -math.inf), scores)
    best = ops.where(ops.equal(scores, ops.reduce("max", scores, [1])), ops.iota([classes]), classes)
    return ops.take(labels, ops.reduce("min", best, [1], keepdims=False), 0)


def either_class(labels: Value, is_second: Value) -> Value:
    """By a column of bools. A model with only one label gives 0 and 1."""
    number = ops.cast(ops.squeeze(is_second, [1]), I64)
    if labels.size != 2 and labels.dtype is not I64:
        raise ModelError(f"it has one score for {labels.size} class labels")
    return ops.take(labels, number, 0) if labels.size == 2 else number


def transformed(scores: Value, how: Transform) -> Value:
    """Of a single column, ONNX Runtime takes only the probit."""
    if how == "PROBIT":
        # Both it and the standard's reference approximate the function in this way.
        log = ops.log(4 * scores * (1 - scores))
        middle = 2 / (math.pi * _WINITZKI) + log / 2
        size = ops.sqrt(ops.maximum(2 * (ops.sqrt(middle * middle - log / _WINITZKI) - middle), 0))
        return ops.where(scores < 0.5, -size, size)
    if how == "NONE" or scores.shape[1] == 1:
        return scores
    if how == "LOGISTIC":
        return ops.sigmoid(scores)
    return ops.softmax(ops.where(abs(scores) <= 1e-7, -math.inf, scores) if how == "SOFTMAX_ZERO" else scores)


def two_scores(second: Value, how: Transform, is_probability: bool) -> Value:
    """The scores of both classes from a column with the second's."""
    first = 1 - second if is_probability and how != "LOGISTIC" else -second
    both = ops.where(ops.constant([True, False]), first, second)
    return transformed(both, how) if how in ("LOGISTIC", "PROBIT") else both
