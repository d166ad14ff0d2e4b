"""The parts of batch, layer and group norms, and their gradients.

Gains, biases and statistics must broadcast against `x`. What is summed over some axes is in at least float32, and keeps
those axes with size 1.
"""

from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.primitives.core import normalize_axis
from graphkiln.ops.primitives.elementwise import cast, lift, maximum, sqrt
from graphkiln.ops.primitives.movement import pad
from graphkiln.ops.primitives.reductions import mean, reduce, widen
from graphkiln.ops.primitives.views import reindex, reshape


def affine(x: Value, gain: Value | None, bias: Value | None = None) -> Value:
    """In the type of `x`."""
    x = x if gain is None else x * cast(gain, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def grouped(x: Value, groups: int) -> Value:
    """From [batch, channels, *space] to [batch, groups, channels / groups, *space]."""
    if x.rank < 2 or groups < 1:
        raise ModelError(f"cannot divide the channels of {list(x.shape)} into {groups} groups")
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def inverse_deviation(variance: Value, epsilon: float) -> Value:
    return 1 / sqrt(widen(variance) + epsilon)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, from one pass over `x`."""
    x, axes = widen(x), [normalize_axis(axis, x.rank) for axis in axes]
    # Measured from one of the elements, the squares do not swamp a small variance.
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    # An axis that turns out to be empty has no such element, and gives a zero.
    present = [sym.minimum(size, 1) if axis in axes else size for axis, size in enumerate(x.shape)]
    first = pad(reindex(x, present, lambda *i: i), [(0, want - have) for want, have in zip(kept, present)])
    origin = reindex(first, kept, lambda *i: i)
    drift = mean(x - origin, axes)
    return origin + drift, maximum(mean((x - origin) * (x - origin), axes) - drift * drift, 0)


def train_batch_norm(
    x: Value, gain: Value | None, bias: Value | None, axes: Sequence[int], epsilon: float
) -> tuple[Value, Value, Value]:
    """Normalise by the batch's own statistics. Gives the result, the mean and the biased variance."""
    centre, variance = moments(x, axes)
    y = affine(widen(x) - centre, affine(inverse_deviation(variance, epsilon), gain), bias)
    return cast(y, x.dtype), centre, variance


def follow_batch(
    running: tuple[Value, Value], batch: tuple[Value, Value], count: Operand, momentum: Operand
) -> list[Value]:
    """The next running mean and unbiased variance, given the `moments` of a batch with `count` elements a channel."""
    centre, variance = batch
    count, share = lift(count, centre.dtype), cast(lift(momentum, centre.dtype), centre.dtype)
    news = centre, variance * (count / maximum(count - 1, 1))
    return [
        cast(cast(old, new.dtype) * (1 - share) + reshape(new, old.shape) * share, old.dtype)
        for old, new in zip(running, news)
    ]


def norm_gradients(
    dy: Value, x: Value, centre: Value, inverse: Value, gain: Value | None, axes: Sequence[int], shared: Sequence[int]
) -> tuple[Value, Value, Value]:
    """Of the input, gain and bias of a norm along `axes`, whose gain is the same all along `shared`."""
    wide = widen(dy)
    dx = _input_gradient(affine(wide, gain), x, centre, inverse, axes)
    return cast(dx, dy.dtype), _gain_gradient(wide, x, centre, inverse, shared), reduce("add", wide, shared)


def batch_norm_gradients(
    dy: Value, x: Value, centre: Value, inverse: Value, gain: Value | None, axes: Sequence[int], training: bool
) -> tuple[Value, Value, Value]:
    """Of the input, gain and bias. Unless `training`, the statistics did not depend on `x`."""
    wide = widen(dy)
    # The gain does not vary along the axes, so it can come last, and the sums serve all three gradients.
    dx = affine(_input_gradient(wide, x, centre, inverse, axes) if training else wide * inverse, gain)
    return cast(dx, dy.dtype), _gain_gradient(wide, x, centre, inverse, axes), reduce("add", wide, axes)


def _input_gradient(dy: Value, x: Value, centre: Value, inverse: Value, axes: Sequence[int]) -> Value:
    """For (x - centre) * inverse, whose statistics are those of `x` along the axes."""
    centred = widen(x) - centre
    slope = mean(dy * centred, axes) * (inverse * inverse)
    return (dy - mean(dy, axes) - centred * slope) * inverse


def _gain_gradient(dy: Value, x: Value, centre: Value, inverse: Value, shared: Sequence[int]) -> Value:
    products, shape = dy * (widen(x) - centre), (1,) * (x.rank - inverse.rank) + inverse.shape
    if all(shape[axis] == 1 for axis in shared):
        # As in a batch norm, where this is the very sum that `_input_gradient` needs.
        return reduce("add", products, shared) * inverse
    return reduce("add", products * inverse, shared)
