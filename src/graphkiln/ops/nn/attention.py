"""Attention and rotary embedding, on tensors of [batch, heads, sequence, features].

Attention is spelt as matmul, scale, masks, softmax and matmul, which a pass turns into one tiled kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce as fold

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.primitives.composites import softmax
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import require
from graphkiln.ops.primitives.elementwise import cast, lift, not_equal, sqrt, tanh, where
from graphkiln.ops.primitives.movement import concat
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.views import (
    along,
    broadcast_to,
    iota,
    move_axis,
    narrow,
    reshape,
    split,
    transpose,
    unsqueeze,
)
from graphkiln.symbolic import Dim


@dataclass(frozen=True)
class Attended:
    """Each stage of attention, in at least float32. Those that nothing uses cost nothing."""

    scores: Value
    capped: Value
    masked: Value
    weights: Value
    output: Value


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, sequence, heads * features]."""
    if x.rank != 3 or heads < 1:
        raise ModelError(f"cannot divide {list(x.shape)} into {heads} heads")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * features))


def share_heads(x: Value, heads: Dim) -> Value:
    """The view in which each head is repeated for a group of neighbours, to make `heads` in all."""
    if (own := x.shape[1]) == heads:
        return x
    problem = f"cannot share {own} heads among {heads}"
    x = require(x, sym.at_most(1, own), problem)
    x = require(x, sym.equal(heads % own, 0), problem)
    return along(x, 1, heads, lambda head: head // sym.maximum(heads // own, 1))


def band(queries: Dim, keys: Dim, offset: Operand, left: int | None, right: int | None) -> Value:
    """Whether each key is at most `left` before each query and `right` after it. Query 0 stands at key `offset`."""
    ahead = iota((queries, keys), lambda i, j: j - i) - lift(offset)
    limits = [*([] if left is None else [ahead >= -left]), *([] if right is None else [ahead <= right])]
    return fold(Value.__and__, limits)


def attend(
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value] = (),
    scale: float | None = None,
    softcap: float = 0,
    sinks: Value | None = None,
) -> Attended:
    """Keys and values may have fewer heads than queries. A bool mask says which keys count; any other is added.

    `sinks` is the score, for each head, of one more key whose value is zero.
    """
    if any(x.rank != 4 or not x.dtype.is_float for x in (q, k, v)):
        raise ModelError(f"cannot attend with the queries {q.type}, keys {k.type} and values {v.type}")
    q = widen(q)
    k, v = (share_heads(cast(x, q.dtype), q.shape[1]) for x in (k, v))
    factor = 1 / sqrt(lift(q.shape[3], q.dtype)) if scale is None else scale
    scores = matmul(q, move_axis(k, 2, 3)) * factor
    masked = capped = tanh(scores / softcap) * softcap if softcap > 0 else scores
    for mask in masks:
        if mask.dtype is BOOL:
            masked = where(broadcast_to(mask, scores.shape), masked, -math.inf)
        else:
            masked += broadcast_to(cast(mask, q.dtype), scores.shape)
    if sinks is None:
        weights = softmax(masked)
    else:
        extra = broadcast_to(unsqueeze(cast(sinks, q.dtype), [-2, -1]), (*scores.shape[:3], 1))
        weights = narrow(softmax(concat([masked, extra], 3)), 3, 0, scores.shape[3])
    return Attended(scores, capped, masked, weights, matmul(weights, v))


def sees_a_key(masks: Sequence[Value]) -> Value:
    """Whether the masks leave each query any key. Asking them, and not the weights, keeps a NaN in the data a NaN."""
    allowed = fold(Value.__and__, (mask if mask.dtype is BOOL else not_equal(mask, -math.inf) for mask in masks))
    return reduce("max", allowed, [-1]) if allowed.rank else allowed


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn pairs of the leading features by angles given as [batch, sequence, pairs].

    A pair is two neighbours if `interleaved`, and otherwise one feature from each half of those that turn.
    """
    if x.rank != 4 or cos.rank != 3 or not x.dtype.is_float:
        raise ModelError(f"cannot rotate {x.type} by the angles {list(cos.shape)}")
    pairs = cos.shape[2]
    turning, rest = split(x, 3, [2 * pairs, x.shape[3] - 2 * pairs])
    wide, step = widen(turning), 2 if interleaved else 1
    a, b = (narrow(wide, 3, start, pairs, step) for start in (0, 1 if interleaved else pairs))
    cos, sin = (broadcast_to(unsqueeze(cast(table, wide.dtype), [1]), a.shape) for table in (cos, sin))
    halves = [cast(half, x.dtype) for half in (a * cos - b * sin, a * sin + b * cos)]
    if interleaved:
        halves = [reshape(concat([unsqueeze(half, [4]) for half in halves], 4), turning.shape)]
    return concat([*halves, rest], 3)
