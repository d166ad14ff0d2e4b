"""Normalisation layers and their gradients."""

from collections.abc import Sequence
from typing import Any

from graphkiln import ops
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis, other_axes, per_channel
from graphkiln.frontends.mindir.operators.updates import store
from graphkiln.frontends.mindir.registry import Ints, Ref, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops import training


def _inverse(variance: Value, epsilon: float) -> Value:
    return 1 / ops.sqrt(ops.widen(variance) + epsilon)


def _like(x: Value, other: Value) -> Value:
    return ops.cast(ops.reshape(x, other.shape), other.dtype)


def _affine(normal: Value, gain: Value | None, bias: Value | None = None) -> Value:
    wide = ops.widen(normal)
    wide = wide if gain is None else wide * ops.cast(gain, wide.dtype)
    return ops.cast(wide if bias is None else wide + ops.cast(bias, wide.dtype), normal.dtype)


def _parameter_gradients(
    dy: Value, x: Value, centre: Value, inverse: Value, axes: Sequence[int], gain: Value
) -> Values:
    totals = training.gain_gradient(dy, x, centre, inverse, axes), ops.reduce("add", ops.widen(dy), axes)
    return tuple(_like(total, gain) for total in totals)


@mindir_op("BatchNorm", mode="inference")
def batch_norm(
    x: Value,
    gain: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    is_training: bool,
    epsilon: float,
    _: Any,
    format: Code,
) -> Values:
    vectors = (per_channel(vector, x, channel_axis(format)) for vector in (gain, bias, mean, variance))
    return (
        ops.batch_norm(x, next(vectors), next(vectors), next(vectors), next(vectors), epsilon),
        gain,
        bias,
        mean,
        variance,
    )


@mindir_op("BatchNorm", mode="training")
def train_batch_norm(
    x: Value,
    gain: Value,
    bias: Value,
    mean: Ref,
    variance: Ref,
    is_training: bool,
    epsilon: float,
    momentum: float,
    format: Code,
) -> Values:
    axis = channel_axis(format)
    centre, spread = training.moments(x, other_axes(x, axis))
    factor, shift = (ops.cast(per_channel(vector, x, axis), centre.dtype) for vector in (gain, bias))
    y = ops.cast((ops.widen(x) - centre) * (factor * _inverse(spread, epsilon)) + shift, x.dtype)
    count = ops.lift(x.size // gain.size, centre.dtype)
    for running, new in ((mean, centre), (variance, spread * (count / ops.maximum(count - 1, 1)))):
        store(running, running.value * (1 - momentum) + _like(new, running.value) * momentum)
    return y, gain, bias, ops.reshape(centre, gain.shape), ops.reshape(spread, gain.shape)


def _batch_norm_gradients(
    dy: Value, x: Value, gain: Value, mean: Value, inverse: Value, batch: bool, axis: int
) -> Values:
    axes, (centre, inverse, factor) = (
        other_axes(x, axis),
        (ops.widen(per_channel(v, x, axis)) for v in (mean, inverse, gain)),
    )
    dx = training.norm_gradient(ops.widen(dy), x, centre, inverse, axes) if batch else ops.widen(dy) * inverse
    return ops.cast(dx * factor, dy.dtype), *_parameter_gradients(dy, x, centre, inverse, axes, gain)


@mindir_op("BatchNormGrad")
def batch_norm_gradients(
    dy: Value, x: Value, gain: Value, mean: Value, variance: Value, _: Any, batch: bool, epsilon: float, format: Code
) -> Values:
    return _batch_norm_gradients(dy, x, gain, mean, _inverse(variance, epsilon), batch, channel_axis(format))


@mindir_op("BatchNormExt", mode="inference")
def batch_norm_ext(
    x: Value, gain: Value, bias: Value, mean: Value, variance: Value, is_training: bool, _: Any, epsilon: float
) -> Values:
    return batch_norm(x, gain, bias, mean, variance, False, epsilon, _, "NCHW")[0], mean, _inverse(variance, epsilon)


@mindir_op("BatchNormExt", mode="training")
def train_batch_norm_ext(
    x: Value, gain: Value, bias: Value, mean: Ref, variance: Ref, is_training: bool, momentum: float, epsilon: float
) -> Values:
    y, *_, centre, spread = train_batch_norm(x, gain, bias, mean, variance, True, epsilon, momentum, "NCHW")
    return y, centre, _inverse(spread, epsilon)


@mindir_op("BatchNormGradExt")
def batch_norm_gradients_ext(dy: Value, x: Value, gain: Value, *rest: Any) -> Values:
    _, _, mean, inverse, batch, *_ = rest
    return _batch_norm_gradients(dy, x, gain, mean, inverse, batch, 1)


def _from(axis: int, x: Value) -> range:
    return range(ops.normalize_axis(axis, x.rank), x.rank)


def _layer_norm_gradients(dy: Value, x: Value, mean: Value, inverse: Value, gain: Value, axis: int) -> Values:
    dx = training.norm_gradient(_affine(dy, gain), x, mean, inverse, _from(axis, x))
    return dx, *_parameter_gradients(dy, x, mean, inverse, range(x.rank - gain.rank), gain)


@mindir_op("LayerNorm")
def layer_norm(x: Value, gain: Value | None, bias: Value | None, axis: int, _: Any, epsilon: float) -> Values:
    return _affine(ops.layer_norm(x, _from(axis, x), epsilon), gain, bias), *training.moments(x, _from(axis, x))


@mindir_op("LayerNormGrad")
def layer_norm_gradients(
    x: Value, dy: Value, variance: Value, mean: Value, gain: Value, axis: int, _: Any, *, epsilon: float = 1e-12
) -> Values:
    return _layer_norm_gradients(dy, x, mean, _inverse(variance, epsilon), gain, axis)


@mindir_op("LayerNormExt")
def layer_norm_ext(x: Value, shape: Shape, gain: Value | None, bias: Value | None, epsilon: float) -> Values:
    y, mean, variance = layer_norm(x, gain, bias, -len(shape), None, epsilon)
    return y, mean, _inverse(variance, epsilon)


@mindir_op("LayerNormGradExt")
def layer_norm_gradients_ext(
    dy: Value, x: Value, shape: Shape, mean: Value, inverse: Value, gain: Value | None, *_: Any
) -> Values:
    gain = ops.full(shape, 1, x.dtype) if gain is None else gain
    return _layer_norm_gradients(dy, x, mean, inverse, gain, -len(shape))


def _grouped(x: Value, groups: int) -> Value:
    if x.rank < 2 or groups < 1:
        raise ModelError(f"cannot divide the channels of {list(x.shape)} into {groups} groups")
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@mindir_op("GroupNorm")
def group_norm(x: Value, groups: int, gain: Value | None, bias: Value | None, epsilon: float) -> Values:
    grouped = _grouped(x, groups)
    normal, mean, variance = layer_norm(grouped, None, None, 2, None, epsilon)
    gain, bias = (None if vector is None else per_channel(vector, x) for vector in (gain, bias))
    statistics = (ops.reshape(s, grouped.shape[:2]) for s in (mean, _inverse(variance, epsilon)))
    return _affine(ops.reshape(normal, x.shape), gain, bias), *statistics


@mindir_op("GroupNormGrad")
def group_norm_gradients(dy: Value, x: Value, mean: Value, inverse: Value, gain: Value, groups: int, *_: Any) -> Values:
    grouped, spread = _grouped(x, groups), range(2, x.rank + 1)
    mean, inverse, scaled = (
        ops.unsqueeze(mean, spread),
        ops.unsqueeze(inverse, spread),
        _affine(dy, per_channel(gain, x)),
    )
    dx = ops.reshape(training.norm_gradient(_grouped(scaled, groups), grouped, mean, inverse, spread), x.shape)
    return dx, *_parameter_gradients(_grouped(dy, groups), grouped, mean, inverse, [0, *spread[1:]], gain)


@mindir_op("RmsNorm")
def rms_norm(x: Value, gain: Value, epsilon: float) -> Values:
    wide = ops.widen(x)
    inverse = _inverse(ops.mean(wide * wide, _from(-gain.rank, x)), epsilon)
    return ops.cast(_affine(wide * inverse, gain), x.dtype), inverse


@mindir_op("RmsNormGrad")
def rms_norm_gradients(dy: Value, x: Value, inverse: Value, gain: Value) -> Values:
    normal, scaled = ops.widen(x) * inverse, _affine(ops.widen(dy), gain)
    dx = (scaled - normal * ops.mean(scaled * normal, _from(-gain.rank, x))) * inverse
    return ops.cast(dx, x.dtype), ops.reduce("add", ops.widen(dy) * normal, range(x.rank - gain.rank), keepdims=False)


def _length(x: Value, axes: Ints, epsilon: float) -> Value:
    return ops.sqrt(ops.maximum(ops.reduce("add", x * x, axes), epsilon))


@mindir_op("L2Normalize")
def l2_normalize(x: Value, *, axis: Ints, epsilon: float) -> Value:
    return ops.cast(ops.widen(x) / _length(ops.widen(x), axis, epsilon), x.dtype)


@mindir_op("L2NormalizeGrad")
def l2_normalize_gradient(x: Value, y: Value, dy: Value, *, axis: Ints, epsilon: float) -> Value:
    return (dy - y * ops.reduce("add", y * dy, axis)) / _length(x, axis, epsilon)


def _neighbours(x: Value, radius: int) -> Value:
    """The sum over the channels within a radius of each."""
    padded = ops.pad(x, [(0, 0), (radius, radius), *[(0, 0)] * (x.rank - 2)])
    return ops.reduce(
        "add", ops.reindex(padded, (2 * radius + 1, *x.shape), lambda t, n, c, *i: (n, c + t, *i)), [0], False
    )


@mindir_op("LRN")
def local_response_norm(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    return x * (bias + alpha * _neighbours(x * x, depth_radius)) ** -beta


@mindir_op("LRNGrad")
def local_response_gradient(
    dy: Value, x: Value, y: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    base = bias + alpha * _neighbours(x * x, depth_radius)
    return dy * base**-beta - 2 * alpha * beta * x * _neighbours(dy * y / base, depth_radius)
