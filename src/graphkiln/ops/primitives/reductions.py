"""Reductions along any axes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F32, I64, U64, Array, DType, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.graph import Op, Type, Value
from graphkiln.ops.primitives.core import apply, normalize_axis
from graphkiln.ops.primitives.elementwise import cast, lift, remainder
from graphkiln.ops.primitives.views import full, squeeze

# The elementwise function that a reduction repeats.
Combiner = Literal["add", "mul", "max", "min"]
UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(combiner: str, dtype: DType) -> float:
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combiner]


@dataclass(frozen=True)
class Reduce(Op):
    """The reduced axes stay, with size 1."""

    combiner: Combiner
    axes: tuple[int, ...]

    @property
    def label(self) -> str:
        return {"add": "sum", "mul": "product"}.get(self.combiner, f"reduce_{self.combiner}")

    def infer(self, *inputs: Value) -> Type:
        (x,) = inputs
        if x.dtype is BOOL and self.combiner in ("add", "mul"):
            raise ModelError(f"{self.label} cannot take bool")
        return Type(x.dtype, tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (x,), dtype = arrays, dtype_of(arrays[0].dtype)
        wide = np.float64 if dtype.is_float else x.dtype
        total = UFUNCS[self.combiner].reduce(x, self.axes, wide, keepdims=True, initial=identity(self.combiner, dtype))
        return np.asarray(total).astype(x.dtype)

    def evaluate_sizes(self, array: Array) -> Array | None:
        if self.combiner in ("max", "min"):
            return None
        return np.asarray(UFUNCS[self.combiner].reduce(array, self.axes, keepdims=True))


def _axes(axes: Iterable[int] | None, rank: int) -> tuple[int, ...]:
    return tuple(range(rank) if axes is None else sorted({normalize_axis(axis, rank) for axis in axes}))


def reduce(combiner: Combiner, x: Value, axes: Iterable[int] | None = None, keepdims: bool = True) -> Value:
    """Reduce along `axes`, or along all of them for None."""
    if x.dtype.is_coded:
        return cast(reduce(combiner, cast(x, x.dtype.wide), axes, keepdims), x.dtype)
    axes = _axes(axes, x.rank)
    if 0 in x.shape:
        x = full([1 if a in axes else n for a, n in enumerate(x.shape)], identity(combiner, x.dtype), x.dtype)
    elif real := tuple(axis for axis in axes if x.shape[axis] != 1):
        x = apply(Reduce(combiner, real), x)
    return x if keepdims else squeeze(x, axes)


def widen(x: Value) -> Value:
    """A float narrower than float32 as float32, for sums that would overflow it."""
    return cast(x, F32) if x.dtype.is_float and x.dtype.bits < 32 else x


def mean(x: Value, axes: Iterable[int] | None = None, keepdims: bool = True) -> Value:
    axes, wide = _axes(axes, x.rank), widen(x)
    count = sym.product(x.shape[axis] for axis in axes)
    if x.dtype.is_integer:
        return cast(_integer_mean(x, count, axes, keepdims), x.dtype)
    return cast(reduce("add", wide, axes, keepdims) / lift(count, wide.dtype), x.dtype)


def _integer_mean(x: Value, count: sym.Dim, axes: tuple[int, ...], keepdims: bool) -> Value:
    """Exact, and rounded toward zero. No sum on the way leaves 64 bits."""
    wide = cast(x, U64 if x.dtype.kind == "uint" else I64)
    divisor = lift(count, wide.dtype)
    if x.dtype.bits < 64:
        return reduce("add", wide, axes, keepdims) / divisor
    shares = wide / divisor
    whole, rest = (reduce("add", part, axes, keepdims) for part in (shares, wide - shares * divisor))
    whole, rest = whole + rest / divisor, remainder(rest, divisor)
    # The mean is whole + rest / count, and the two may have opposite signs.
    return whole - cast((whole > 0) & (rest < 0), wide.dtype) + cast((whole < 0) & (rest > 0), wide.dtype)
