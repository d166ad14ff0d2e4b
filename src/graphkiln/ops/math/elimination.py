"""Determinants and inverses, by Gaussian elimination with partial pivoting in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Pointer, Reg, select
from graphkiln.ops.primitives.core import apply, require
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.symbolic import Dim


def _raise_pivot(k: Builder, matrix: Pointer, step: Dim, rows: Dim, width: Dim) -> Reg:
    """Exchange row `step` with the one at or below it whose entry in that column is largest. Give that row's number."""
    column, best = matrix + step, k.variable(step)
    for row in k.range(step + 1, rows):
        entry = column[row * width]
        best.value = select((abs(entry) > abs(column[best.value * width])) | (entry != entry), row, best.value)
    top, other = matrix + step * width, matrix + best.value * width
    for j in k.range(step, width):
        top[j], other[j] = other[j], top[j]
    return best.value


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
                top, column, best = matrix + step * n, matrix + step, _raise_pivot(k, matrix, step, n, n)
                pivot = top[step]
                product.value *= select(best == step, pivot, -pivot)
                with k.when(pivot != 0):
                    for row in k.range(step + 1, n):
                        factor = column[row * n] / pivot
                        for j in k.range(step + 1, n):
                            matrix[row * n + j] -= factor * top[j]
            y.data[item] = product.value.to(y.data.dtype)


@dataclass(frozen=True)
class Inverse(Routine):
    """That of a singular matrix is all NaN."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        x = arrays[0].astype(np.float64)
        singular = (np.linalg.slogdet(x)[0] == 0)[..., None, None]
        return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(x.shape[-1]), x))).astype(
            arrays[0].dtype
        )

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x,), (y,) = context.k, inputs, outputs
        n = x.shape[-1]
        # The steps that turn the left half into the identity turn the right half from that into the inverse.
        matrix = context.tile(F64, 2 * n * n)
        for (item,) in context.items([sym.product(y.shape[:-2])], 2 * n * n * n):
            for row in k.range(n):
                for j in k.range(n):
                    matrix[2 * row * n + j] = x.data[(item * n + row) * n + j].to(F64)
                    matrix[2 * row * n + n + j] = 0.0
                matrix[2 * row * n + n + row] = 1.0
            for step in k.range(n):
                _raise_pivot(k, matrix, step, n, 2 * n)
                top = matrix + 2 * step * n
                pivot = select(top[step] == 0, math.nan, top[step])
                for j in k.range(step, 2 * n):
                    top[j] /= pivot
                for first, end in ((0, step), (step + 1, n)):
                    for row in k.range(first, end):
                        factor = matrix[2 * row * n + step]
                        for j in k.range(step, 2 * n):
                            matrix[2 * row * n + j] -= factor * top[j]
            for row in k.range(n):
                for j in k.range(n):
                    y.data[(item * n + row) * n + j] = matrix[2 * row * n + n + j].to(y.data.dtype)


def _of_square_matrices(op: Routine, x: Value) -> Value:
    problem = f"{x.type} does not hold square matrices of floats"
    if x.rank < 2 or not x.dtype.is_float:
        raise ModelError(problem)
    return cast(apply(op, widen(require(x, sym.equal(*x.shape[-2:]), problem))), x.dtype)


def determinant(x: Value) -> Value:
    """The determinant of each matrix in the last two axes."""
    return _of_square_matrices(Determinant(), x)


def inverse(x: Value) -> Value:
    """The inverse of each matrix in the last two axes."""
    return _of_square_matrices(Inverse(), x)
