"""Tensors made from nothing. An uninitialised tensor is zeros."""

from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, I64, DType
from graphkiln.frontends.torch.operators.operands import aten, typed
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.symbolic import Dim, Shape


def shape_of(like: Value | Shape) -> Shape:
    return like.shape if isinstance(like, Value) else tuple(like)


@aten("full full_like fill")
def full(like: Value | Shape, fill: Operand, *, result: DType, **_: Any) -> Value:
    return ops.broadcast_to(typed(fill, result), shape_of(like))


@aten("zeros zeros_like zero _efficientzerotensor")
@aten("empty empty_like empty_strided empty_permuted prims.empty_strided prims.empty_permuted")
def zeros(like: Value | Shape, strides: Shape = (), *, result: DType, **_: Any) -> Value:
    return full(like, 0, result=result)


@aten("ones ones_like")
def ones(like: Value | Shape, *, result: DType, **_: Any) -> Value:
    return full(like, 1, result=result)


@aten("scalar_tensor")
def scalar_tensor(x: Operand, *, result: DType, **_: Any) -> Value:
    return typed(x, result)


@aten("arange")
def arange(*limits: Any, result: DType, scope: ops.Scope, **_: Any) -> Value:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if all(isinstance(n, int | sym.Expr) for n in (start, end, step)):
        count = sym.ceildiv(start - end, -step) if sym.nonnegative(-step) else sym.ceildiv(end - start, step)
        return iota(sym.maximum(count, 0), start=start, step=step, result=result)
    start, end, step = (typed(n, F64) for n in (start, end, step))
    (count,) = scope.measure(ops.maximum(ops.cast(ops.ceil((end - start) / step), I64), 0))
    return ops.cast(start + ops.cast(ops.iota([count]), F64) * step, result)


@aten("prims.iota")
def iota(count: Dim, *, start: Dim, step: Dim, result: DType, **_: Any) -> Value:
    return ops.cast(ops.iota([count], lambda i: start + i * step), result)
