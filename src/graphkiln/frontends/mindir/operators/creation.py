"""Tensors made from sizes and numbers."""

import math
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I64, DType
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import TypeCode, dtype_or, length_of, promote
from graphkiln.frontends.mindir.registry import Shape, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import diagonal_numbers
from graphkiln.symbolic import Dim


def scalar(x: Any, dtype: DType) -> Value:
    return ops.cast(ops.reshape(ops.lift(x, F64 if isinstance(x, float) else None), ()), dtype)


@mindir_op("FillV2", "FillScalar", "FillTensor")
def fill(shape: Shape, value: Any, dtype: TypeCode = None) -> Value:
    return ops.broadcast_to(scalar(value, dtype_or(dtype, promote(value)[0].dtype)), shape)


@mindir_op("FullLike")
def fill_like(x: Value, value: Any, dtype: TypeCode = None) -> Value:
    return fill(x.shape, value, dtype_or(dtype, x.dtype))


def _register(title: str, value: int) -> None:
    @mindir_op(title)
    def of_shape(shape: Shape, dtype: TypeCode = None) -> Value:
        return fill(shape, value, dtype_or(dtype, F32))

    @mindir_op(f"{title}Like", f"{title}LikeExt")
    def like(x: Value, dtype: TypeCode = None) -> Value:
        return fill_like(x, value, dtype)

    @mindir_op(f"New{title}")
    def of_type(x: Value, shape: Shape, dtype: TypeCode = None) -> Value:
        return fill(shape, value, dtype_or(dtype, x.dtype))


_register("Zeros", 0)
_register("Ones", 1)


@mindir_op("Eye")
def eye(rows: Dim, columns: Dim, dtype: TypeCode) -> Value:
    return ops.cast(ops.equal(diagonal_numbers(rows, columns), 0), dtype_or(dtype, F32))


@mindir_op("Arange")
def arange(start: Any, end: Any, step: Any, dtype: TypeCode = None, *, scope: ops.Scope) -> Value:
    own = promote(start, end, step)[0].dtype
    first, last, stride = (scalar(x, F64 if own.is_float else I64) for x in (start, end, step))
    if (known := ops.scalar_of(stride)) == 0 or not math.isfinite(known or 1):
        raise ModelError(f"the step of a range cannot be {known}")
    if own.is_float or known is None:
        steps = ops.ceil(ops.cast(last - first, F64) / ops.cast(stride, F64))
        (count,) = scope.measure(ops.maximum(ops.cast(steps, I64), 0))
    else:
        (distance,) = scope.measure(last - first if known > 0 else first - last, signed=True)
        count = sym.maximum(sym.ceildiv(distance, abs(int(known))), 0)
    return ops.cast(first + ops.cast(ops.iota([count]), first.dtype) * stride, dtype_or(dtype, own))


@mindir_op("Range")
def range_(start: Any, end: Any, step: Any, longest: Any = None, *, scope: ops.Scope) -> Value:
    return arange(start, end, step, scope=scope)


@mindir_op("LinSpace", "LinSpaceExt")
def linspace(start: Any, end: Any, count: Dim, dtype: TypeCode = None) -> Value:
    first, last = scalar(start, F64), scalar(end, F64)
    points = first + (last - first) * ops.cast(ops.iota([count]), F64) / sym.maximum(count - 1, 1)
    return ops.cast(points, dtype_or(dtype, start.dtype if isinstance(start, Value) else F32))


@mindir_op("OneHot", "OneHotExt")
def one_hot(indices: Value, depth: Dim, on: Value, off: Value, axis: int = -1, *, scope: ops.Scope) -> Value:
    axis, chosen = ops.normalize_axis(axis, indices.rank + 1), ops.cast(indices, I64)
    if depth == -1:
        (depth,) = scope.measure(ops.reduce("max", chosen, keepdims=False) + 1)
    classes = ops.iota((depth,) + (1,) * (indices.rank - axis), lambda *i: i[0])
    return ops.where(ops.equal(ops.unsqueeze(chosen, [axis]), classes), on, off)


def _diagonals(x: Value) -> Value:
    return diagonal_numbers(length_of(x, -2), length_of(x, -1))


@mindir_op("Triu")
def upper_triangle(x: Value, edge: Any = 0) -> Value:
    return ops.where(_diagonals(x) >= scalar(edge, I64), x, 0)


@mindir_op("TrilExt")
def lower_triangle(x: Value, edge: Any = 0) -> Value:
    return ops.where(_diagonals(x) <= scalar(edge, I64), x, 0)


@mindir_op("Tril")
def lower_triangle_by_attribute(x: Value, *, diagonal: int = 0) -> Value:
    return lower_triangle(x, diagonal)
