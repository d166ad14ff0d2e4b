"""Normalisation layers and their gradients."""

from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis, other_axes, per_channel, positive
from graphkiln.frontends.mindir.registry import Ints, Ref, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.nn import norms
from graphkiln.ops.nn.norms import grouped, inverse_deviation


def _for_gain(gradients: Values, gain: Value) -> Values:
    """The gradients of a norm, with those of its gain and bias in the gain's shape and type."""
    dx, *totals = gradients
    return dx, *(ops.cast(ops.reshape(total, gain.shape), gain.dtype) for total in totals)


def _affine(normal: Value, gain: Value | None, bias: Value | None = None) -> Value:
    return ops.cast(norms.affine(ops.widen(normal), gain, bias), normal.dtype)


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
    vectors = gain, bias, mean, variance
    gain, bias, mean, variance = (per_channel(vector, x, channel_axis(format)) for vector in vectors)
    return ops.batch_norm(x, gain, bias, mean, variance, epsilon), *vectors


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
    factor, shift = per_channel(gain, x, axis), per_channel(bias, x, axis)
    y, centre, spread = norms.train_batch_norm(x, factor, shift, other_axes(x, axis), epsilon)
    running = norms.follow_batch(
        (mean.value, variance.value), (centre, spread), sym.product(x.shape[n] for n in other_axes(x, axis)), momentum
    )
    mean.store(running[0])
    variance.store(running[1])
    return y, gain, bias, ops.reshape(centre, gain.shape), ops.reshape(spread, gain.shape)


def _batch_norm_gradients(
    dy: Value, x: Value, gain: Value, mean: Value, inverse: Value, batch: bool, axis: int
) -> Values:
    mean, inverse, factor = (ops.widen(per_channel(vector, x, axis)) for vector in (mean, inverse, gain))
    return _for_gain(norms.batch_norm_gradients(dy, x, mean, inverse, factor, other_axes(x, axis), batch), gain)


@mindir_op("BatchNormGrad")
def batch_norm_gradients(
    dy: Value, x: Value, gain: Value, mean: Value, variance: Value, _: Any, batch: bool, epsilon: float, format: Code
) -> Values:
    return _batch_norm_gradients(dy, x, gain, mean, inverse_deviation(variance, epsilon), batch, channel_axis(format))


@mindir_op("BatchNormExt", mode="inference")
def batch_norm_ext(
    x: Value, gain: Value, bias: Value, mean: Value, variance: Value, is_training: bool, _: Any, epsilon: float
) -> Values:
    return (
        batch_norm(x, gain, bias, mean, variance, False, epsilon, _, "NCHW")[0],
        mean,
        inverse_deviation(variance, epsilon),
    )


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
    return _batch_norm_gradients(dy, x, gain, mean, inverse, batch, 1)


def _axes_from(axis: int, x: Value) -> range:
    return range(ops.normalize_axis(axis, x.rank), x.rank)


def _layer_norm_gradients(dy: Value, x: Value, mean: Value, inverse: Value, gain: Value, axis: int) -> Values:
    shared = range(x.rank - gain.rank)
    return _for_gain(norms.norm_gradients(dy, x, mean, inverse, gain, _axes_from(axis, x), shared), gain)


@mindir_op("LayerNorm")
def layer_norm(x: Value, gain: Value | None, bias: Value | None, axis: int, _: Any, epsilon: float) -> Values:
    return _affine(ops.layer_norm(x, _axes_from(axis, x), epsilon), gain, bias), *norms.moments(x, _axes_from(axis, x))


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


@mindir_op("GroupNorm")
def group_norm(x: Value, groups: int, gain: Value | None, bias: Value | None, epsilon: float) -> Values:
    normal, mean, variance = layer_norm(grouped(x, groups), None, None, 2, None, epsilon)
    gain, bias = (None if vector is None else per_channel(vector, x) for vector in (gain, bias))
    statistics = (ops.reshape(s, normal.shape[:2]) for s in (mean, inverse_deviation(variance, epsilon)))
    return _affine(ops.reshape(normal, x.shape), gain, bias), *statistics


@mindir_op("GroupNormGrad")
def group_norm_gradients(dy: Value, x: Value, mean: Value, inverse: Value, gain: Value, groups: int, *_: Any) -> Values:
    axes, factor = range(2, x.rank + 1), grouped(ops.unsqueeze(per_channel(gain, x), [0]), groups)
    mean, inverse = ops.unsqueeze(mean, axes), ops.unsqueeze(inverse, axes)
    dx, *totals = norms.norm_gradients(
        grouped(dy, groups), grouped(x, groups), mean, inverse, factor, axes, [0, *axes[1:]]
    )
    return _for_gain((ops.reshape(dx, x.shape), *totals), gain)


@mindir_op("RmsNorm")
def rms_norm(x: Value, gain: Value, epsilon: float) -> Values:
    wide = ops.widen(x)
    inverse = inverse_deviation(ops.mean(wide * wide, _axes_from(-gain.rank, x)), epsilon)
    return ops.cast(_affine(wide * inverse, gain), x.dtype), inverse


@mindir_op("RmsNormGrad")
def rms_norm_gradients(dy: Value, x: Value, inverse: Value, gain: Value) -> Values:
    normal, scaled = ops.widen(x) * inverse, _affine(ops.widen(dy), gain)
    dx = (scaled - normal * ops.mean(scaled * normal, _axes_from(-gain.rank, x))) * inverse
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
    positive(2 * radius + 1, "the number of channels in the window")
    padded = ops.pad(x, [(0, 0), (radius, radius), *[(0, 0)] * (x.rank - 2)])
    shifted = ops.reindex(padded, (2 * radius + 1, *x.shape), lambda t, n, c, *i: (n, c + t, *i))
    return ops.reduce("add", shifted, [0], keepdims=False)


@mindir_op("LRN")
def local_response_norm(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    return x * (bias + alpha * _neighbours(x * x, depth_radius)) ** -beta


@mindir_op("LRNGrad")
def local_response_gradient(
    dy: Value, x: Value, y: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    base = bias + alpha * _neighbours(x * x, depth_radius)
    return dy * base**-beta - 2 * alpha * beta * x * _neighbours(dy * y / base, depth_radius)
