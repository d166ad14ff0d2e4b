"""Rotary position embedding (RoPE), on tensors of [batch, heads, sequence, features]."""

from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import stack
from graphkiln.ops.primitives.composites import Composite
from graphkiln.ops.primitives.core import apply, require
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.movement import concat
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.views import broadcast_to, narrow, reshape, unsqueeze


@dataclass(frozen=True)
class Rotary(Composite):
    """(x, cos, sin): turn pairs of the leading features by angles of [batch, heads, sequence, pairs].

    A pair is two neighbours if `interleaved`, and otherwise one feature from each half of those that turn.
    """

    interleaved: bool

    def reference(self, x: Array, *rest: Array) -> Array:
        (cos, sin), y = rest, x.copy()
        turning = np.arange(2 * cos.shape[-1])
        real, imaginary = turning.reshape(-1, 2).T if self.interleaved else turning.reshape(2, -1)
        y[..., real] = x[..., real] * cos - x[..., imaginary] * sin
        y[..., imaginary] = x[..., imaginary] * cos + x[..., real] * sin
        return y

    def decompose(self, x: Value, *rest: Value) -> Value:
        cos, sin = rest
        pairs, step = cos.shape[3], 2 if self.interleaved else 1
        wide = widen(narrow(x, 3, 0, 2 * pairs))
        a, b = (narrow(wide, 3, start, pairs, step) for start in (0, 1 if self.interleaved else pairs))
        halves = [cast(half, x.dtype) for half in (a * cos - b * sin, a * sin + b * cos)]
        if self.interleaved:
            halves = [reshape(stack(halves, 4), wide.shape)]
        return concat([*halves, narrow(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3)


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """The angles are [batch, sequence, pairs], and the same for all heads."""
    problem = f"cannot rotate {x.type} by the angles {list(cos.shape)}"
    if x.rank != 4 or cos.rank != 3 or not x.dtype.is_float:
        raise ModelError(problem)
    x, shape = require(x, sym.at_most(2 * cos.shape[2], x.shape[3]), problem), (*x.shape[:3], cos.shape[2])
    tables = (broadcast_to(unsqueeze(cast(table, widen(x).dtype), [1]), shape) for table in (cos, sin))
    return apply(Rotary(interleaved), x, *tables)
