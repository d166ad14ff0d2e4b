"""Reductions that start from the maximum or the minimum."""

import math
from collections.abc import Sequence
from typing import Literal

from graphkiln import symbolic as sym
from graphkiln.graph import Value
from graphkiln.ops.primitives.core import normalize_axis, require
from graphkiln.ops.primitives.elementwise import equal, exp, is_nan, log, where
from graphkiln.ops.primitives.reductions import reduce
from graphkiln.ops.primitives.views import iota, reshape


def nonempty(x: Value, axes: Sequence[int]) -> Value:
    """`x`, provided that it has an extreme along these axes."""
    for axis in axes:
        x = require(
            x, sym.at_most(1, x.shape[normalize_axis(axis, x.rank)]), f"axis {axis} of {list(x.shape)} is empty"
        )
    return x


def attains(x: Value, extreme: Value) -> Value:
    """Where `x` is its own maximum or minimum. A NaN is both, as in NumPy."""
    return equal(x, extreme) | is_nan(x) if x.dtype.is_float else equal(x, extreme)


def position_of(extreme: Literal["max", "min"], x: Value, axis: int, keepdims: bool, last: bool = False) -> Value:
    """Of the first maximum or minimum along an axis, or of the last."""
    axis = normalize_axis(axis, x.rank)
    positions = iota(x.shape, lambda *i: i[axis])
    candidates = where(attains(x, reduce(extreme, x, [axis])), positions, -1 if last else x.shape[axis])
    return reduce("max" if last else "min", candidates, [axis], keepdims)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    top = reduce("max", x, axes)
    top = where(abs(top) < math.inf, top, 0)  # inf - inf would be NaN
    return log(reduce("add", exp(x - top), axes)) + top


def arg_extreme(extreme: Literal["max", "min"], x: Value, axis: int | None, keepdims: bool) -> Value:
    """NumPy's argmax and argmin. With no axis, the position is in row-major order."""
    if axis is None or not x.rank:
        return reshape(arg_extreme(extreme, reshape(x, [x.size]), 0, False), [1] * (x.rank * keepdims))
    return position_of(extreme, nonempty(x, [axis]), axis, keepdims)
