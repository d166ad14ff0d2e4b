"""Batch, layer and group norms, and their gradients."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.frontends.torch.operators.operands import DTypes, Results, aten, converted, per_channel
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flat
from graphkiln.ops.nn import norms
from graphkiln.ops.nn.norms import affine, grouped, inverse_deviation
from graphkiln.symbolic import Dim, Shape


def _channels(x: Value | None, like: Value) -> Value | None:
    return None if x is None else per_channel(x, like)


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@aten("_native_batch_norm_legit_no_training _batch_norm_no_update")
def batch_norm_fixed(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
    *,
    result: DTypes,
) -> Results:
    wide, nothing = ops.widen(x), ops.full([0], 0, x.dtype)
    gain, bias = (ops.lift(usual, x.dtype) if v is None else v for v, usual in ((gain, 1), (bias, 0)))
    gain, bias, mean, variance = (per_channel(v, wide) for v in (gain, bias, mean, variance))
    return converted([ops.batch_norm(x, gain, bias, mean, variance, epsilon), nothing, nothing, nothing], result)


def _batch_norm(x: Value, gain: Value | None, bias: Value | None, epsilon: float) -> list[Value]:
    """By the batch's own statistics. Gives the result, and their mean, inverse deviation and variance."""
    gain, bias = (_channels(vector, ops.widen(x)) for vector in (gain, bias))
    y, mean, variance = norms.train_batch_norm(x, gain, bias, _all_but_channels(x), epsilon)
    # The inverse is taken before flattening, so that it is the very one that the result uses.
    return [y, flat(mean), flat(inverse_deviation(variance, epsilon)), flat(variance)]


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(
    x: Value, gain: Value | None, bias: Value | None, train: bool, momentum: float, epsilon: float, *, result: DTypes
) -> Results:
    return converted(_batch_norm(x, gain, bias, epsilon), result)


@aten("_native_batch_norm_legit_functional")
def batch_norm_tracked(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    old_mean: Value,
    old_variance: Value,
    train: bool,
    momentum: float,
    epsilon: float,
    *,
    result: DTypes,
) -> Results:
    if not train:
        fixed = batch_norm_fixed(x, gain, bias, old_mean, old_variance, momentum, epsilon, result=result[:3])
        return [*fixed, old_mean, old_variance]
    y, mean, inverse, variance = _batch_norm(x, gain, bias, epsilon)
    count = sym.product(x.shape[axis] for axis in _all_but_channels(x))
    running = norms.follow_batch((old_mean, old_variance), (mean, variance), count, momentum)
    return converted([y, mean, inverse, *running], result)


@aten("_batch_norm_with_update_functional")
def batch_norm_with_update(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
    *,
    result: DTypes,
) -> Results:
    values = batch_norm_tracked(
        x, gain, bias, mean, variance, True, momentum, epsilon, result=[*result[:3], *result[4:]]
    )
    return [*values[:3], *converted([ops.full([0], 0, x.dtype)], result[3:]), *values[3:]]


@aten("native_batch_norm_backward")
def batch_norm_backward(
    dy: Value,
    x: Value,
    gain: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    inverse: Value,
    train: bool,
    epsilon: float,
    wanted: Sequence[bool],
    *,
    result: DTypes,
) -> Results:
    wide = ops.widen(dy)
    if not train:
        mean, inverse = running_mean, inverse_deviation(running_variance, epsilon)
    mean, inverse, gain = per_channel(mean, wide), per_channel(inverse, wide), _channels(gain, wide)
    dx, dgain, dbias = norms.batch_norm_gradients(wide, x, mean, inverse, gain, _all_but_channels(x), train)
    return converted([dx, flat(dgain), flat(dbias)], result)


def _normalised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The statistics are spelt as the composite spells them, so that they are computed once."""
    wide = ops.widen(x)
    mean = ops.mean(wide, axes)
    centred = wide - mean
    return ops.layer_norm(wide, axes, epsilon), mean, inverse_deviation(ops.mean(centred * centred, axes), epsilon)


@aten("native_layer_norm")
def layer_norm(
    x: Value, shape: Shape, gain: Value | None, bias: Value | None, epsilon: float, *, result: DTypes
) -> Results:
    y, mean, inverse = _normalised(x, range(x.rank - len(shape), x.rank), epsilon)
    return converted([affine(y, gain, bias), mean, inverse], result)


def _gradients(
    dy: Value, x: Value, mean: Value, inverse: Value, gain: Value | None, axes: Sequence[int], shared: Sequence[int]
) -> list[Value]:
    """Of the input, gain and bias of a norm along `axes`, whose gain is the same all along `shared`."""
    dy = ops.widen(dy)
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    mean, inverse = (ops.reshape(ops.cast(v, dy.dtype), kept) for v in (mean, inverse))
    dx, *sums = norms.norm_gradients(dy, x, mean, inverse, gain, axes, shared)
    return [dx, *(ops.squeeze(total, shared) for total in sums)]


@aten("native_layer_norm_backward")
def layer_norm_backward(
    dy: Value,
    x: Value,
    shape: Shape,
    mean: Value,
    inverse: Value,
    gain: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
    *,
    result: DTypes,
) -> Results:
    first = x.rank - len(shape)
    return converted(_gradients(dy, x, mean, inverse, gain, range(first, x.rank), range(first)), result)


@aten("native_group_norm")
def group_norm(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    cells: Dim,
    groups: int,
    epsilon: float,
    *,
    result: DTypes,
) -> Results:
    y, *statistics = _normalised(grouped(x, groups), range(2, x.rank + 1), epsilon)
    y = ops.reshape(y, x.shape)
    y = affine(y, _channels(gain, y), _channels(bias, y))
    return converted([y, *(ops.reshape(v, (x.shape[0], groups)) for v in statistics)], result)


@aten("native_group_norm_backward")
def group_norm_backward(
    dy: Value,
    x: Value,
    mean: Value,
    inverse: Value,
    gain: Value | None,
    batch: Dim,
    channels: Dim,
    cells: Dim,
    groups: int,
    wanted: Sequence[bool],
    *,
    result: DTypes,
) -> Results:
    gain = None if gain is None else grouped(per_channel(gain, ops.widen(x)), groups)
    axes, shared = range(2, x.rank + 1), [0, *range(3, x.rank + 1)]
    dx, dgain, dbias = _gradients(grouped(dy, groups), grouped(x, groups), mean, inverse, gain, axes, shared)
    return converted([ops.reshape(dx, x.shape), flat(dgain), flat(dbias)], result)
