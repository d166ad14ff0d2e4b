"""The gradients of softmax, GELU and attention, and the masks of dropout."""

import math
from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, U32
from graphkiln.graph import Type, Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math.randomness import Uniform
from graphkiln.ops.nn.attention import attend, share_heads
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import apply
from graphkiln.ops.primitives.elementwise import cast, erf, exp, lift, shift_right, sigmoid, sqrt
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.views import iota, move_axis, narrow, reshape, squeeze
from graphkiln.symbolic import Shape

# The shifts and factors of the 32-bit hash "lowbias32" (Wellons, 2018).
_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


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


def keep_mask(shape: Shape, keep: Operand, key: Value, seed: int = 0) -> Value:
    """Bools, each true with the chance `keep`. They are a hash of their position, and so fuse with what reads them."""
    salts = cast(apply(Uniform(Type(F64, (2,)), seed), key) * 2.0**32, U32)
    bits = cast(iota(shape, lambda *i: sym.flatten(i, shape)), U32)
    for number in range(2):
        bits ^= squeeze(narrow(salts, 0, number, 1), [0])
        for shift, factor in _ROUNDS:
            bits = (bits ^ shift_right(bits, shift)) * factor
    # The top 31 bits, so that a chance of 1 has a limit that fits.
    return shift_right(bits, 1) < cast(cast(lift(keep, F64), F64) * 2.0**31, U32)
