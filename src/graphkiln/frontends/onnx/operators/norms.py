"""Normalisation."""

from typing import Literal

from graphkiln import ops
from graphkiln.base.dtypes import F64
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.math.statistics import vector_norm
from graphkiln.ops.nn import norms
from graphkiln.ops.nn.channels import other_axes, per_channel
from graphkiln.ops.nn.norms import axes_from, grouped, inverse_deviation, statistics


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
        centre, spread = statistics(x, other_axes(x))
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
    axes, stashed = axes_from(axis, x), _stashed(x, stash_type)
    result = ops.cast(ops.layer_norm(stashed, axes, epsilon), x.dtype) * ops.broadcast_to(gain, x.shape)
    result = result if bias is None else result + ops.broadcast_to(bias, x.shape)
    if output_count == 1:
        return [result]
    centre, variance = statistics(stashed, axes)
    return [result, *(ops.cast(v, element_type(stash_type)) for v in (centre, inverse_deviation(variance, epsilon)))]


@onnx_op("RMSNormalization")
def rms_norm(x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    normal = ops.rms_norm(ops.widen(_stashed(x, stash_type)), axes_from(axis, x), epsilon)
    return ops.cast(normal, gain.dtype) * ops.broadcast_to(gain, x.shape)


@onnx_op("MeanVarianceNormalization", until=9)
def early_mean_variance_norm(x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    axes = tuple(range(x.rank) if across_channels else other_axes(x))
    return mean_variance_norm(x, axes=axes) if normalize_variance else x - ops.mean(x, axes)


@onnx_op("MeanVarianceNormalization", since=9)
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centre, variance = statistics(x, axes or range(x.rank))
    return ops.cast((ops.widen(x) - centre) / (ops.sqrt(variance) + epsilon), x.dtype)


@onnx_op("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = vector_norm(x, p, [axis])
    return ops.cast(ops.where(ops.equal(norm, 0), 0, ops.widen(x) / norm), x.dtype)


@onnx_op("LRN")
def local_response_norm(x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int) -> Value:
    return norms.local_response_norm(x, size, bias, alpha / (size or 1), beta)
