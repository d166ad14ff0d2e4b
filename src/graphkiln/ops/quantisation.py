"""Linear quantisation, and exact products of 8-bit integers. Scales and zero points broadcast against the data."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I32, Array, DType
from graphkiln.graph import Value
from graphkiln.ops.contractions import matmul
from graphkiln.ops.core import array_of, require
from graphkiln.ops.elementwise import bitcast, cast, clip, rint
from graphkiln.ops.reductions import widen
from graphkiln.ops.views import along, broadcast_to, move_axis, narrow
from graphkiln.ops.windows import Window, conv

# float32 holds every integer up to this.
_EXACT = 1 << 24
# Each slice is a kernel launch. Beyond this many, a plain integer loop is used.
_MAX_SLICES = 64
# Added to a small whole float32, this leaves it in the low bits, in two's complement.
_MAGIC = 1.5 * 2**23


def saturating_cast(x: Value, dtype: DType) -> Value:
    """Cast to a coded float, with its largest value for any that is larger."""
    wide = widen(x) if x.dtype.is_float else cast(x, F64)
    return cast(clip(wide, -dtype.largest, dtype.largest), dtype)


def quantise(steps: Value, zero: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """The nearest code to a real number of steps from the zero point. Only a float type can overflow unsaturated."""
    steps = widen(steps)
    if dtype.is_float:
        steps = steps if zero is None else steps + cast(zero, steps.dtype)
        return saturating_cast(steps, dtype) if saturate else cast(steps, dtype)
    steps = clip(rint(steps) if zero is None else rint(steps) + cast(zero, steps.dtype), dtype.lowest, dtype.highest)
    # Cheaper than a cast, which would saturate again.
    return cast(bitcast(steps + _MAGIC, I32) if steps.dtype is F32 and dtype.bits <= 16 else steps, dtype)


def dequantise(x: Value, scale: Value, zero: Value | None) -> Value:
    """(x - zero) * scale, in float32."""
    return _centred(x, zero, F32) * cast(scale, F32)


def _centred(x: Value, zero: Value | None, dtype: DType) -> Value:
    return cast(x, dtype) if zero is None else cast(x, dtype) - broadcast_to(cast(zero, dtype), x.shape)


def integer_matmul(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    """(a - a_zero) @ (b - b_zero) in int32, exactly."""
    axis, right = max(b.rank - 2, 0), _centred(b, b_zero, F32)
    slices = _exact_slices(_reach(a, a_zero), move_axis(right, axis, -1), _reach(b, b_zero), 0) if a.rank else None
    if not slices:
        return matmul(_centred(a, a_zero, I32), _centred(b, b_zero, I32))
    left = _centred(a, a_zero, F32)
    left = require(left, sym.equal(a.shape[-1], b.shape[axis]), f"cannot multiply {a.type} by {b.type}")
    return reduce(add, (cast(matmul(narrow(left, -1, *part), narrow(right, axis, *part)), I32) for part in slices))


def integer_conv(
    x: Value, x_zero: Value | None, weights: Value, weights_zero: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    """`conv` of the differences from the zero points in int32, exactly."""
    filters, depth = _centred(weights, weights_zero, F32), weights.shape[-1]
    slices = _exact_slices(_reach(x, x_zero), filters, _reach(weights, weights_zero), len(windows))
    if not slices or groups < 1:
        return conv(_centred(x, x_zero, I32), _centred(weights, weights_zero, I32), windows, groups)
    problem = f"cannot convolve {x.shape[-1]} channels in {groups} groups with the filters {weights.type}"
    centred = require(_centred(x, x_zero, F32), sym.equal(x.shape[-1], depth * groups), problem)

    def part(start: int, count: int) -> Value:
        channels = along(centred, -1, count * groups, lambda c: c // count * depth + start + c % count)
        return cast(conv(channels, narrow(filters, -1, start, count), windows, groups, exact=True), I32)

    return reduce(add, (part(*one) for one in slices))


def _reach(x: Value, zero: Value | None) -> int:
    """The furthest that an element can be from its zero point."""
    low, high = int(x.dtype.lowest), int(x.dtype.highest)
    zeros = np.zeros(1, int) if zero is None else array_of(zero)
    if zeros is None or not zeros.size:
        return high - low
    return max(high - int(zeros.min()), int(zeros.max()) - low)


def _exact_slices(reach: int, weights: Value, weight_reach: int, window_rank: int) -> list[tuple[int, int]] | None:
    """(start, count) of slices of the depth within which no partial sum, in any order, is too large for float32.

    There is no integer GEMM, so these run on the float32 one. The weights are [..., *window, depth].
    """
    taps, depth = sym.product(weights.shape[-1 - window_rank : -1]), weights.shape[-1]
    if not isinstance(taps, int) or not isinstance(depth, int) or weights.size == 0:
        return None
    known = array_of(weights)
    loads: Array = np.full((1, depth), taps * weight_reach)
    if known is not None:
        loads = np.abs(known).reshape(-1, taps, depth).sum(1, np.float64)
    for count in range(1, _MAX_SLICES + 1):
        starts = range(0, depth, length := -(-depth // count))
        if reach * np.add.reduceat(loads, starts, 1).max() <= _EXACT:
            return [(start, min(length, depth - start)) for start in starts]
    return None
