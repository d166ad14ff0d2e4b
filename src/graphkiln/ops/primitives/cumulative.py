"""Running totals along an axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64, Array, DType, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.graph import Type, Value
from graphkiln.kernel import Reg, maximum, minimum, select
from graphkiln.ops.primitives.core import apply, normalize_axis
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.reductions import UFUNCS, identity, widen
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor

Step = Literal["add", "mul", "max", "min", "logaddexp"]
_STEPS: dict[str, np.ufunc] = {**UFUNCS, "logaddexp": np.logaddexp}


@dataclass(frozen=True)
class Cumulate(Routine):
    """Each element combined with those before it, or with `exclusive` those alone. Floats are carried in float64."""

    step: Step
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, *inputs: Value) -> Type:
        (x,) = inputs
        if x.dtype is BOOL or (self.step == "logaddexp" and not x.dtype.is_float):
            raise ModelError(f"a running {self.step} cannot take {x.dtype}")
        return x.type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (x,), ufunc, order = arrays, _STEPS[self.step], -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::order].astype(np.float64 if x.dtype.kind == "f" else x.dtype)
        rows = np.concatenate([np.full((1, *rows.shape[1:]), self._first(dtype_of(x.dtype)), rows.dtype), rows])
        totals = ufunc.accumulate(rows, 0, rows.dtype)
        return np.moveaxis((totals[:-1] if self.exclusive else totals[1:])[::order], 0, self.axis).astype(x.dtype)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x,), (y,) = context.k, inputs, outputs
        outer, size, inner = sym.product(x.shape[: self.axis]), x.shape[self.axis], sym.row_major(x.shape)[self.axis]
        wide, lanes = F64 if x.data.dtype.is_float else x.data.dtype, 1 if inner == 1 else context.lanes
        for row, block in context.items([outer, sym.ceildiv(inner, lanes)], 4 * size * lanes):
            count = lanes if inner % lanes == 0 else k.index(sym.minimum(inner - block * lanes, lanes), 1, lanes)
            total = k.variable(self._first(wide), wide, lanes)
            for i in k.range(size):
                at = (row * size + (size - 1 - i if self.reverse else i)) * inner + block * lanes
                before = total.value
                total.value = after = self._combine(context, before, x.data.load(at, lanes, count).to(wide))
                y.data.store(at, (before if self.exclusive else after).to(y.data.dtype), count)

    def _first(self, dtype: DType) -> float:
        return identity("max" if self.step == "logaddexp" else self.step, dtype)

    def _combine(self, context: KernelContext, a: Reg, b: Reg) -> Reg:
        if self.step != "logaddexp":
            return context.compute(self.step, a, b)
        top = maximum(a, b)
        gap = select(a == b, a.k.value(0, a.dtype), minimum(a, b) - top)  # inf - inf would be NaN
        return top + context.compute("log1p", context.compute("exp", gap))


def cumulate(step: Step, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return cast(apply(Cumulate(step, normalize_axis(axis, x.rank), exclusive, reverse), widen(x)), x.dtype)
