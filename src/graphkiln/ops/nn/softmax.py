"""Softmax and its logarithm, with their gradients."""

from dataclasses import dataclass

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.graph import Value
from graphkiln.ops.primitives.composites import Composite
from graphkiln.ops.primitives.core import apply, normalize_axis
from graphkiln.ops.primitives.elementwise import cast, elementwise, equal, exp, log1p, where
from graphkiln.ops.primitives.reductions import reduce, widen


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int

    def reference(self, x: Array, *rest: Array) -> Array:
        weights = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return np.asarray(weights / weights.sum(self.axis, keepdims=True))

    def decompose(self, x: Value, *rest: Value) -> Value:
        wide = widen(x)
        weights = elementwise("exp_nonpositive", wide - reduce("max", wide, [self.axis]))
        return cast(weights * (1 / reduce("add", weights, [self.axis])), x.dtype)


@dataclass(frozen=True)
class LogSoftmax(Composite):
    axis: int

    def reference(self, x: Array, *rest: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.logaddexp.reduce(shifted, self.axis, keepdims=True))

    def decompose(self, x: Value, *rest: Value) -> Value:
        wide = widen(x)
        shifted = wide - reduce("max", wide, [self.axis])
        # The largest term is 1, and would swallow small ones, which are all there is to a confident prediction's loss.
        largest = equal(shifted, 0)
        others = reduce("add", where(largest, 0, elementwise("exp_nonpositive", shifted)), [self.axis])
        ties = reduce("add", cast(largest, wide.dtype), [self.axis]) - 1
        return cast(shifted - log1p(others + ties), x.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    return apply(Softmax(normalize_axis(axis, x.rank)), x)


def log_softmax(x: Value, axis: int = -1) -> Value:
    return apply(LogSoftmax(normalize_axis(axis, x.rank)), x)


def softmax_gradient(dy: Value, y: Value, axis: int) -> Value:
    wide, weights = widen(dy), widen(y)
    return cast(weights * (wide - reduce("add", wide * weights, [axis])), dy.dtype)


def log_softmax_gradient(dy: Value, y: Value, axis: int) -> Value:
    return cast(widen(dy) - exp(widen(y)) * reduce("add", widen(dy), [axis]), dy.dtype)
