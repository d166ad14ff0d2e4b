"""Variances and norms. Results are in at least float32, and keep their axes with size 1."""

import math
from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.graph import Value
from graphkiln.ops.primitives.core import normalize_axis
from graphkiln.ops.primitives.elementwise import cast, lift, maximum, not_equal, sqrt
from graphkiln.ops.primitives.reductions import mean, reduce, widen


def variance(x: Value, axes: Sequence[int], correction: float = 0) -> Value:
    """The sum of squared deviations, over their number less the `correction`."""
    wide = widen(x)
    centred, count = wide - mean(wide, axes), sym.product(x.shape[normalize_axis(axis, x.rank)] for axis in axes)
    return reduce("add", centred * centred, axes) / maximum(lift(count, wide.dtype) - correction, 0)


def vector_norm(x: Value, p: float, axes: Sequence[int]) -> Value:
    """For p = 0, the number of elements that are not zero."""
    size = abs(widen(x))
    if math.isinf(p):
        return reduce("max" if p > 0 else "min", size, axes)
    if p == 0:
        return reduce("add", cast(not_equal(size, 0), size.dtype), axes)
    total = reduce("add", size**p, axes)
    return sqrt(total) if p == 2 else total ** (1 / p)
