"""Normalisation layers and their gradients."""

from collections.abc import Sequence
from typing import Any

from graphkiln import ops
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis
from graphkiln.frontends.mindir.registry import Ints, Ref, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flat
from graphkiln.ops.nn import norms
from graphkiln.ops.nn.channels import each_per_channel
from graphkiln.ops.nn.norms import affine, axes_from, inverse_deviation

mindir_op("GroupNorm")(norms.group_norm)
mindir_op("RmsNormGrad")(norms.rms_norm_gradients)


def _for_gain(gradients: Sequence[Value], gain: Value) -> Values:
    """The gradients of a norm, with those of its gain and bias in the gain's type."""
    dx, *totals = gradients
    return dx, *(ops.cast(total, gain.dtype) for total in totals)


@mindir_op("BatchNorm", mode="inference")
def batch_norm(
    x: Value, gain: Value, bias: Value, mean: Value, var: Value, is_training: bool, epsilon: float, _: Any, format: Code
) -> Values:
    vectors = gain, bias, mean, var
    gain, bias, mean, var = each_per_channel(x, *vectors, axis=channel_axis(format))
    return ops.batch_norm(x, gain, bias, mean, var, epsilon), *vectors


@mindir_op("BatchNorm", mode="training")
def train_batch_norm(
    x: Value,
    gain: Value,
    bias: Value,
    mean: Ref,
    var: Ref,
    is_training: bool,
    epsilon: float,
    rate: float,
    format: Code,
) -> Values:
    y, *batch = norms.train_batch_norm(x, gain, bias, epsilon, axis := channel_axis(format))
    for ref, new in zip((mean, var), norms.follow_batch(x, [mean.value, var.value], batch, rate, axis)):
        ref.store(new)
    return y, gain, bias, *map(flat, batch)


@mindir_op("BatchNormGrad")
def batch_norm_gradients(
    dy: Value, x: Value, gain: Value, mean: Value, variance: Value, _: Any, batch: bool, epsilon: float, format: Code
) -> Values:
    inverse = inverse_deviation(variance, epsilon)
    return _for_gain(norms.batch_norm_gradients(dy, x, mean, inverse, gain, batch, channel_axis(format)), gain)


@mindir_op("BatchNormExt", mode="inference")
def batch_norm_ext(
    x: Value, gain: Value, bias: Value, mean: Value, variance: Value, is_training: bool, _: Any, epsilon: float
) -> Values:
    y, *_ = batch_norm(x, gain, bias, mean, variance, False, epsilon, _, "NCHW")
    return y, mean, inverse_deviation(variance, epsilon)


@mindir_op("BatchNormExt", mode="training")
def train_batch_norm_ext(
    x: Value, gain: Value, bias: Value, mean: Ref, variance: Ref, is_training: bool, momentum: float, epsilon: float
) -> Values:
    y, *_, centre, spread = train_batch_norm(x, gain, bias, mean, variance, True, epsilon, momentum, "NCHW")
    return y, centre, inverse_deviation(spread, epsilon)


@mindir_op("BatchNormGradExt")
def batch_norm_gradients_ext(
    dy: Value, x: Value, gain: Value, _: Any, __: Any, mean: Value, inverse: Value, batch: bool, *rest: Any
) -> Values:
    return _for_gain(norms.batch_norm_gradients(dy, x, mean, inverse, gain, batch), gain)


def _layer_norm_gradients(dy: Value, x: Value, mean: Value, inverse: Value, gain: Value, axis: int) -> Values:
    shared = range(x.rank - gain.rank)
    return _for_gain(norms.layer_norm_gradients(dy, x, mean, inverse, gain, axes_from(axis, x), shared), gain)


@mindir_op("LayerNorm")
def layer_norm(x: Value, gain: Value | None, bias: Value | None, axis: int, _: Any, epsilon: float) -> Values:
    wide, axes = ops.widen(x), axes_from(axis, x)
    return ops.cast(affine(ops.layer_norm(wide, axes, epsilon), gain, bias), x.dtype), *norms.statistics(wide, axes)


@mindir_op("LayerNormGrad")
def layer_norm_gradients(
    x: Value, dy: Value, variance: Value, mean: Value, gain: Value, axis: int, _: Any, *, epsilon: float = 1e-12
) -> Values:
    return _layer_norm_gradients(dy, x, mean, inverse_deviation(variance, epsilon), gain, axis)


@mindir_op("LayerNormExt")
def layer_norm_ext(x: Value, shape: Shape, gain: Value | None, bias: Value | None, epsilon: float) -> Values:
    y, mean, variance = layer_norm(x, gain, bias, -len(shape), None, epsilon)
    return y, mean, inverse_deviation(variance, epsilon)


@mindir_op("LayerNormGradExt")
def layer_norm_gradients_ext(
    dy: Value, x: Value, shape: Shape, mean: Value, inverse: Value, gain: Value | None, *_: Any
) -> Values:
    gain = ops.full(shape, 1, x.dtype) if gain is None else gain
    return _layer_norm_gradients(dy, x, mean, inverse, gain, -len(shape))


@mindir_op("GroupNormGrad")
def group_norm_gradients(dy: Value, x: Value, mean: Value, inverse: Value, gain: Value, groups: int, *_: Any) -> Values:
    return _for_gain(norms.group_norm_gradients(dy, x, mean, inverse, gain, groups), gain)


@mindir_op("RmsNorm")
def rms_norm(x: Value, gain: Value, epsilon: float) -> Values:
    wide, axes = ops.widen(x), axes_from(-gain.rank, x)
    return ops.cast(affine(ops.rms_norm(wide, axes, epsilon), gain), x.dtype), norms.inverse_rms(wide, axes, epsilon)


def _length(x: Value, axes: Ints, epsilon: float) -> Value:
    return ops.sqrt(ops.maximum(ops.reduce("add", x * x, axes), epsilon))


@mindir_op("L2Normalize")
def l2_normalize(x: Value, *, axis: Ints, epsilon: float) -> Value:
    return ops.cast(ops.widen(x) / _length(ops.widen(x), axis, epsilon), x.dtype)


@mindir_op("L2NormalizeGrad")
def l2_normalize_gradient(x: Value, y: Value, dy: Value, *, axis: Ints, epsilon: float) -> Value:
    return (dy - y * ops.reduce("add", y * dy, axis)) / _length(x, axis, epsilon)


@mindir_op("LRN")
def local_response_norm(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    return norms.local_response_norm(x, 2 * depth_radius + 1, bias, alpha, beta)


@mindir_op("LRNGrad")
def local_response_gradient(
    dy: Value, x: Value, y: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return norms.local_response_gradient(dy, x, y, 2 * depth_radius + 1, bias, alpha, beta)
