"""Counter-based random numbers: each is a hash of a key and its own position, so threads need not share any state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I64, U64, Array, DType
from graphkiln.graph import Type, Value
from graphkiln.ops.control.measured_sizes import Entropy, Scope
from graphkiln.ops.primitives.core import apply, concrete
from graphkiln.ops.primitives.elementwise import cos, log, sqrt
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.views import narrow, squeeze
from graphkiln.symbolic import Dim, Shape

# The constants of SplitMix64 (Steele, Lea and Flood, 2014): its increment, and the shifts and factors of its hash.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_BLOCK = 1024


def _mix(x: Any) -> Any:
    """A bijection of uint64, in NumPy or in the kernel language."""
    for shift, factor in _ROUNDS:
        x = (x ^ (x >> shift)) * factor
    return x


@dataclass(frozen=True)
class Uniform(Routine):
    """An int64 key -> float32 or float64 numbers in [0, 1)."""

    type: Type
    seed: int

    def infer(self, *inputs: Value) -> Type:
        return self.type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        shape = concrete(self.type.shape, sizes)
        bits = self._bits(arrays[0].astype(np.uint64), np.arange(math.prod(shape), dtype=np.uint64))
        return np.asarray(bits * 0.5**self._precision, self.type.dtype.numpy).reshape(shape)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, size = context.k, sym.product(self.type.shape)
        key = inputs[0].data[0].bitcast(U64)
        for (block,) in context.items([sym.ceildiv(size, _BLOCK)], 8 * _BLOCK):
            for i in k.range(block * _BLOCK, sym.minimum((block + 1) * _BLOCK, size)):
                bits = self._bits(key, k.value(i).bitcast(U64)).bitcast(I64)
                outputs[0].data[i] = bits.to(self.type.dtype) * 0.5**self._precision

    @property
    def _precision(self) -> int:
        return 53 if self.type.dtype is F64 else 24

    def _bits(self, key: Any, position: Any) -> Any:
        start = _mix(_mix(key + _INCREMENT) ^ self.seed % (1 << 64))
        return _mix(start + position * _INCREMENT) >> 64 - self._precision


def uniform(shape: Sequence[Dim], dtype: DType, seed: int | None, scope: Scope) -> Value:
    """Numbers in [0, 1), new each time: float64 for that `dtype`, else float32. A seed fixes an executor's sequence."""
    key = apply(Entropy(site=scope.cell(), seeded=seed is not None))
    return apply(Uniform(Type(F64 if dtype is F64 else F32, tuple(shape)), seed or 0), key)


def normal(shape: Shape, dtype: DType, seed: int | None, scope: Scope) -> Value:
    """Like `uniform`, for the standard normal distribution."""
    return box_muller(uniform((2, *shape), dtype, seed, scope))


def box_muller(pairs: Value) -> Value:
    """Normal numbers from uniform ones, which are paired along the first axis."""
    radius, turn = (squeeze(narrow(pairs, 0, half, 1), [0]) for half in (0, 1))
    return sqrt(-2 * log(1 - radius)) * cos(math.tau * turn)
