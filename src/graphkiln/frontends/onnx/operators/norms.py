"""Normalisation."""

from collections.abc import Sequence
from typing import Literal

from graphkiln import ops
from graphkiln.base.dtypes import F64
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.nn.norms import grouped


def per_channel(vector: Value, x: Value) -> Value:
    """A vector with one element for each channel of x [batch, channels, *space], shaped to broadcast against it."""
    if x.rank < 2 or vector.rank != 1:
        raise ModelError(f"{list(vector.shape)} is not one number for each channel of {list(x.shape)}")
    return ops.reshape(vector, (x.shape[1], *[1] * (x.rank - 2)))


def _variance(x: Value, centre: Value, axes: Sequence[int]) -> Value:
    return ops.mean((ops.widen(x) - centre) ** 2, axes)


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in a type at least as exact as the one asked for. The norms never work in less than float32."""
    return ops.cast(x, F64) if element_type(stash_type) is F64 else x


@onnx_op("BatchNormalization", since=7)
def batch_norm(
    x: Value,
    gain: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
) -> list[Value]:
    if output_count > 1 and not training_mode:
        raise UnsupportedError("the outputs for training are supported only with training_mode, from opset 14")
    shape, x = x.shape, ops.unsqueeze(x, [1]) if x.rank == 1 else x
    given = (gain, bias, mean, variance)
    gain, bias, centre, spread = (per_channel(v, x) if spatial else ops.reshape(v, x.shape[1:]) for v in given)
    running = []
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centre = ops.mean(ops.widen(x), axes)
        spread = _variance(x, centre, axes)
        for old, new in ((mean, centre), (variance, spread)):
            running.append(old * momentum + ops.cast(ops.reshape(new, old.shape), old.dtype) * (1 - momentum))
    return [ops.reshape(ops.batch_norm(x, gain, bias, centre, spread, epsilon), shape), *running]


@onnx_op("InstanceNormalization")
def instance_norm(x: Value, gain: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return ops.layer_norm(x, range(2, x.rank), epsilon) * per_channel(gain, x) + per_channel(bias, x)


@onnx_op("GroupNormalization")
def group_norm(
    x: Value, gain: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Value:
    groups = grouped(x, num_groups)
    normal = ops.cast(ops.layer_norm(_stashed(groups, stash_type), range(2, groups.rank), epsilon), x.dtype)
    # Before opset 21, gain and bias have one element for each group.
    normal = ops.reshape(normal, x.shape) if opset >= 21 else normal
    return ops.reshape(normal * per_channel(gain, normal) + per_channel(bias, normal), x.shape)


@onnx_op("LayerNormalization")
def layer_norm(
    x: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> list[Value]:
    axes, stashed = range(ops.normalize_axis(axis, x.rank), x.rank), _stashed(x, stash_type)
    result = ops.cast(ops.layer_norm(stashed, axes, epsilon), x.dtype) * ops.broadcast_to(gain, x.shape)
    result = result if bias is None else result + ops.broadcast_to(bias, x.shape)
    if output_count == 1:
        return [result]
    centre = ops.mean(ops.widen(stashed), axes)
    inverse_deviation = 1 / ops.sqrt(_variance(stashed, centre, axes) + epsilon)
    return [result, *(ops.cast(v, element_type(stash_type)) for v in (centre, inverse_deviation))]


@onnx_op("RMSNormalization")
def rms_norm(x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    axes, wide = range(ops.normalize_axis(axis, x.rank), x.rank), ops.widen(_stashed(x, stash_type))
    normal = wide * (1 / ops.sqrt(ops.mean(wide * wide, axes) + epsilon))
    return ops.cast(normal, gain.dtype) * ops.broadcast_to(gain, x.shape)


@onnx_op("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    over, wide = axes or range(x.rank), ops.widen(x)
    centre = ops.mean(wide, over)
    return ops.cast((wide - centre) / (ops.sqrt(_variance(wide, centre, over)) + epsilon), x.dtype)


@onnx_op("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    wide = ops.widen(x)
    norm = ops.reduce("add", abs(wide), [axis]) if p == 1 else ops.sqrt(ops.reduce("add", wide * wide, [axis]))
    return ops.cast(ops.where(ops.equal(norm, 0), 0, wide / norm), x.dtype)
