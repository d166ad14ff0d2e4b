"""Determinants, by Gaussian elimination with partial pivoting in float64."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Type, Value
from graphkiln.kernel import select
from graphkiln.ops.primitives.core import apply, require
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor


@dataclass(frozen=True)
class Determinant(Routine):
    def infer(self, *inputs: Value) -> Type:
        return Type(inputs[0].dtype, inputs[0].shape[:-2])

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        return np.asarray(np.linalg.det(arrays[0].astype(np.float64)), arrays[0].dtype)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x,), (y,) = context.k, inputs, outputs
        n = x.shape[-1]
        matrix = context.tile(F64, n * n)
        for (item,) in context.items([sym.product(y.shape)], n * n * n):
            for i in k.range(n * n):
                matrix[i] = x.data[item * n * n + i].to(F64)
            product = k.variable(1.0, F64)
            for step in k.range(n):
                top, column, best = matrix + step * n, matrix + step, k.variable(step)
                for row in k.range(step + 1, n):
                    entry = column[row * n]
                    best.value = select((abs(entry) > abs(column[best.value * n])) | (entry != entry), row, best.value)
                other = matrix + best.value * n
                for j in k.range(step, n):
                    top[j], other[j] = other[j], top[j]
                pivot = top[step]
                product.value *= select(best.value == step, pivot, -pivot)
                with k.when(pivot != 0):
                    for row in k.range(step + 1, n):
                        factor = column[row * n] / pivot
                        for j in k.range(step + 1, n):
                            matrix[row * n + j] -= factor * top[j]
            y.data[item] = product.value.to(y.data.dtype)


def determinant(x: Value) -> Value:
    """The determinant of each matrix in the last two axes."""
    problem = f"{x.type} does not hold square matrices of floats"
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(problem)
    return cast(apply(Determinant(), widen(require(x, sym.equal(*x.shape[-2:]), problem))), x.dtype)
