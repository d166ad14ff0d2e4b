"""The training forms of norms, softmax, attention and dropout, and their gradients.

Gains, biases and statistics must broadcast against `x`, and results over some axes keep those with size 1.
"""

import math
from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, U32
from graphkiln.graph import Type, Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.attention import attend, share_heads
from graphkiln.ops.contractions import matmul
from graphkiln.ops.core import apply, normalize_axis
from graphkiln.ops.elementwise import cast, erf, exp, lift, maximum, shift_right, sigmoid, sqrt
from graphkiln.ops.randomness import Uniform
from graphkiln.ops.reductions import mean, reduce, widen
from graphkiln.ops.views import iota, move_axis, narrow, reindex, reshape, squeeze
from graphkiln.symbolic import Shape

# The shifts and factors of the 32-bit hash "lowbias32" (Wellons, 2018).
_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, in at least float32, from one pass over `x`."""
    x, axes = widen(x), [normalize_axis(axis, x.rank) for axis in axes]
    # Measured from one of the elements, the squares do not swamp a small variance.
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    origin = lift(0, x.dtype) if 0 in x.shape else reindex(x, kept, lambda *i: i)
    drift = mean(x - origin, axes)
    return origin + drift, maximum(mean((x - origin) * (x - origin), axes) - drift * drift, 0)


def norm_gradient(dy: Value, x: Value, centre: Value, inverse_deviation: Value, axes: Sequence[int]) -> Value:
    """Of `x`, for (x - centre) * inverse_deviation, whose statistics are those of `x` along the axes.

    A gain that varies along the axes must have been applied to `dy`. One that does not is cheaper after this.
    """
    wide, centred = widen(dy), widen(x) - centre
    slope = mean(wide * centred, axes) * (inverse_deviation * inverse_deviation)
    return cast((wide - mean(wide, axes) - centred * slope) * inverse_deviation, dy.dtype)


def gain_gradient(dy: Value, x: Value, centre: Value, inverse_deviation: Value, axes: Sequence[int]) -> Value:
    """Of the gain after a norm, where the gain is shared along the axes."""
    products, axes = widen(dy) * (widen(x) - centre), [normalize_axis(axis, x.rank) for axis in axes]
    shape = (1,) * (x.rank - inverse_deviation.rank) + inverse_deviation.shape
    if all(shape[axis] == 1 for axis in axes):
        # As in a batch norm, where this is the very sum that `norm_gradient` needs.
        return reduce("add", products, axes) * inverse_deviation
    return reduce("add", products * inverse_deviation, axes)


def softmax_gradient(dy: Value, y: Value, axis: int) -> Value:
    wide, weights = widen(dy), widen(y)
    return cast(weights * (wide - reduce("add", wide * weights, [axis])), dy.dtype)


def log_softmax_gradient(dy: Value, y: Value, axis: int) -> Value:
    return cast(widen(dy) - exp(widen(y)) * reduce("add", widen(dy), [axis]), dy.dtype)


def gelu_gradient(dy: Value, x: Value, tanh: bool = False) -> Value:
    wide = widen(x)
    if tanh:
        scale, square = math.sqrt(8 / math.pi), wide * wide
        gate = sigmoid(wide * (scale + scale * 0.044715 * square))
        slope = gate + wide * gate * (1 - gate) * (scale + 3 * scale * 0.044715 * square)
    else:
        slope = 0.5 + 0.5 * erf(wide * math.sqrt(0.5)) + wide * exp(-0.5 * wide * wide) * (1 / math.sqrt(math.tau))
    return cast(widen(dy) * slope, dy.dtype)


def attention_gradients(
    dy: Value, q: Value, k: Value, v: Value, masks: Sequence[Value] = (), scale: float | None = None
) -> tuple[Value, Value, Value]:
    """Of the queries, keys and values of `attend`. The weights are computed again, so the forward pass keeps none."""
    weights, wide = attend(q, k, v, masks, scale).weights, [widen(x) for x in (dy, q)]
    keys, values = (share_heads(widen(x), q.shape[1]) for x in (k, v))
    factor = 1 / sqrt(lift(q.shape[3], weights.dtype)) if scale is None else scale
    scores = softmax_gradient(matmul(wide[0], move_axis(values, 2, 3)), weights, -1) * factor

    def per_own_head(x: Value, like: Value) -> Value:
        shared = reshape(x, (x.shape[0], like.shape[1], x.shape[1] // like.shape[1], *x.shape[2:]))
        return cast(reduce("add", shared, [2], keepdims=False), like.dtype)

    dk, dv = matmul(move_axis(scores, 2, 3), wide[1]), matmul(move_axis(weights, 2, 3), wide[0])
    return cast(matmul(scores, keys), q.dtype), per_own_head(dk, k), per_own_head(dv, v)


def keep_mask(shape: Shape, keep: Operand, key: Value, seed: int) -> Value:
    """Bools, each true with the chance `keep`. They are a hash of their position, and so fuse with what reads them."""
    salts = cast(apply(Uniform(Type(F64, (2,)), seed), key) * 2.0**32, U32)
    bits = cast(iota(shape, lambda *i: sym.flatten(i, shape)), U32)
    for number in range(2):
        bits ^= squeeze(narrow(salts, 0, number, 1), [0])
        for shift, factor in _ROUNDS:
            bits = (bits ^ shift_right(bits, shift)) * factor
    # The top 31 bits, so that a chance of 1 has a limit that fits.
    return shift_right(bits, 1) < cast(cast(lift(keep, F64), F64) * 2.0**31, U32)
