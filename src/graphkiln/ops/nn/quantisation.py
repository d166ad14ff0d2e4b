"""Linear quantisation, and exact products of 8-bit integers. Scales and zero points broadcast against the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.base.dtypes import F32, F64, I8, I32, U8, Array, DType
from graphkiln.graph import Type, Value
from graphkiln.ops.nn.convolution import Window, conv
from graphkiln.ops.primitives.composites import Composite
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import apply, constant, scalar_of
from graphkiln.ops.primitives.elementwise import bitcast, cast, clip, rint
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.views import before_view, broadcast_shapes, broadcast_to

# Added to a small float32, this rounds it to even and leaves it in the low bits, in two's complement.
MAGIC = 1.5 * 2**23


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
    shift = None if zero is None or scalar_of(zero) == 0 else cast(zero, steps.dtype)
    if steps.dtype is not F32 or dtype.bits > 16:
        return cast(clip(rint(steps) if shift is None else rint(steps) + shift, dtype.lowest, dtype.highest), dtype)
    # Cheaper than rounding and then a cast, which would saturate again.
    rounded = steps + MAGIC if shift is None else steps + MAGIC + shift
    return cast(bitcast(clip(rounded, MAGIC + dtype.lowest, MAGIC + dtype.highest), I32), dtype)


@dataclass(frozen=True)
class Dequantise(Composite):
    """(codes, scale, zero) of one shape. Even over constants it stands, until a pass has found the integer products."""

    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(F32, inputs[0].shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        codes, scale, zero = (x.astype(np.float64) for x in arrays)
        return np.asarray((codes - zero) * scale, np.float32)

    def decompose(self, x: Value, *rest: Value) -> Value:
        return centred(x, rest[1], F32) * rest[0]


def dequantise(x: Value, scale: Value, zero: Value | None) -> Value:
    """(x - zero) * scale, in float32."""
    scale, zero = cast(scale, F32), constant(0, x.dtype) if zero is None else zero
    if (
        x.dtype not in (I8, U8)
        or zero.dtype is not x.dtype
        or x.rank < 2
        or broadcast_shapes(x.shape, scale.shape) != x.shape
    ):
        return centred(x, zero, F32) * scale
    return apply(Dequantise(), x, broadcast_to(scale, x.shape), broadcast_to(zero, x.shape))


def centred(x: Value, zero: Value | None, dtype: DType) -> Value:
    if zero is None or scalar_of(zero) == 0:
        return cast(x, dtype)
    return cast(x, dtype) - broadcast_to(before_view(zero, lambda source: cast(source, dtype)), x.shape)


def integer_matmul(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    """(a - a_zero) @ (b - b_zero) in int32. A target knows such differences, and multiplies their bytes."""
    return matmul(centred(a, a_zero, I32), centred(b, b_zero, I32))


def integer_conv(
    x: Value, x_zero: Value | None, weights: Value, weights_zero: Value | None, windows: Sequence[Window], groups: int
) -> Value:
    return conv(centred(x, x_zero, I32), centred(weights, weights_zero, I32), windows, groups)
