"""NumPy's products of vectors and matrices."""

from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F32
from graphkiln.base.errors import ModelError
from graphkiln.frontends.jit.operands import Like, Rules, axes_of, promote, tensor
from graphkiln.graph import Value

implements = Rules()


def matmul(a: Value, b: Value) -> Value:
    if a.dtype is BOOL:
        return ops.matmul(ops.cast(a, F32), ops.cast(b, F32)) > 0
    return ops.matmul(a, b)


def _multiply(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    return a & b if a.dtype is BOOL else a * b


@implements(np.dot)
def dot(a: Value, b: Value) -> Value:
    if not a.rank or not b.rank:
        return _multiply(a, b)
    return matmul(*promote(a, b)) if b.rank <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Value, b: Value) -> Value:
    return tensordot(a, b, (-1, -1)) if a.rank and b.rank else _multiply(a, b)


@implements(np.outer)
def outer(a: Value, b: Value) -> Value:
    return _multiply(ops.reshape(a, [a.size, 1]), ops.reshape(b, [b.size]))


@implements(np.tensordot)
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    summed_a, summed_b = axes_of(left, a.rank), axes_of(right, b.rank)
    problem = f"cannot contract the axes {summed_a} of {list(a.shape)} with {summed_b} of {list(b.shape)}"
    if len(summed_a) != len(summed_b):
        raise ModelError(problem)
    for i, j in zip(summed_a, summed_b):
        a = ops.require(a, sym.equal(a.shape[i], b.shape[j]), problem)
    (a, rows), (b, columns) = _as_matrix(a, summed_a), _as_matrix(b, summed_b)
    return ops.reshape(matmul(*promote(a, ops.transpose(b, [1, 0]))), [*rows, *columns])


@implements(np.einsum)
def einsum(subscripts: Any, operands: Like, *, optimize: Any = False) -> Value:
    """The order of the products is always optimised."""
    if not isinstance(subscripts, str):
        raise ModelError("einsum takes its subscripts as a string, such as 'ij,jk->ik'")
    return ops.einsum(subscripts, promote(*map(tensor, operands)))


def _as_matrix(x: Value, summed: list[int]) -> tuple[Value, list[sym.Dim]]:
    """`x` as [kept, summed], and the sizes of the kept axes."""
    kept = [axis for axis in range(x.rank) if axis not in summed]
    shape = [sym.product(x.shape[axis] for axis in axes) for axes in (kept, summed)]
    return ops.reshape(ops.transpose(x, kept + summed), shape), [x.shape[axis] for axis in kept]
