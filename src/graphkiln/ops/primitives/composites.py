"""Operators with one decomposition, which all front ends share. They keep their names for passes to match on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.graph import Graph, Op, Type, Value, parameter
from graphkiln.ops.evaluator import evaluate
from graphkiln.ops.primitives.core import apply, normalize_axis
from graphkiln.ops.primitives.elementwise import cast, elementwise, equal, log1p, sqrt, where
from graphkiln.ops.primitives.reductions import mean, reduce, widen


class Composite(Op):
    def decompose(self, x: Value, *rest: Value) -> Value:
        raise NotImplementedError

    def infer(self, *inputs: Value) -> Type:
        if not inputs[0].dtype.is_float:
            raise ModelError(f"{self.label} cannot take {inputs[0].dtype}")
        return inputs[0].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        inputs = tuple(parameter("x", dtype_of(array.dtype), array.shape) for array in arrays)
        return evaluate(Graph(inputs, (self.decompose(*inputs),)), arrays)[0]


@dataclass(frozen=True)
class Softmax(Composite):
    axis: int

    def decompose(self, x: Value, *rest: Value) -> Value:
        wide = widen(x)
        weights = elementwise("exp_nonpositive", wide - reduce("max", wide, [self.axis]))
        return cast(weights * (1 / reduce("add", weights, [self.axis])), x.dtype)


@dataclass(frozen=True)
class LayerNorm(Composite):
    """Zero mean and unit variance along the axes. Gain and bias are ordinary operators after it."""

    axes: tuple[int, ...]
    epsilon: float

    def decompose(self, x: Value, *rest: Value) -> Value:
        wide = widen(x)
        centred = wide - mean(wide, self.axes)
        return cast(centred * (1 / sqrt(mean(centred * centred, self.axes) + self.epsilon)), x.dtype)


def softmax(x: Value, axis: int = -1) -> Value:
    return apply(Softmax(normalize_axis(axis, x.rank)), x)


def log_softmax(x: Value, axis: int = -1) -> Value:
    wide = widen(x)
    shifted = wide - reduce("max", wide, [axis])
    # The largest term is 1, and would swallow small ones, which are all there is to a confident prediction's loss.
    largest = equal(shifted, 0)
    rest = reduce("add", where(largest, 0, elementwise("exp_nonpositive", shifted)), [axis])
    ties = reduce("add", cast(largest, wide.dtype), [axis]) - 1
    return cast(shifted - log1p(rest + ties), x.dtype)


def layer_norm(x: Value, axes: Iterable[int], epsilon: float) -> Value:
    return apply(LayerNorm(tuple(sorted({normalize_axis(axis, x.rank) for axis in axes})), epsilon), x)


def batch_norm(x: Value, gain: Value, bias: Value, centre: Value, variance: Value, epsilon: float) -> Value:
    """The inference form, as one multiply and one add, which fold into a convolution before it.

    The statistics must broadcast against `x`.
    """
    wide = widen(x)
    gain, bias, centre, variance = (cast(v, wide.dtype) for v in (gain, bias, centre, variance))
    scale = gain / sqrt(variance + epsilon)
    return cast(wide * scale + (bias - centre * scale), x.dtype)
