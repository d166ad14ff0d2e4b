"""Operators that write into a copy of a tensor."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64, I64, U64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.indexing import Index, by_coordinates, by_elements
from graphkiln.symbolic import Shape

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    x, index = by_elements(x, axis, indices)
    return _scatter(x, _shaped(updates, indices.shape), index, reduction)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    shape, index = by_coordinates(x, indices)
    return _scatter(x, _shaped(updates, shape), index, reduction)


def _scatter(x: Value, updates: Value, index: Index, reduction: Reduction) -> Value:
    if reduction != "mean":
        return ops.scatter(x, updates, index, None if reduction == "none" else reduction)
    if x.dtype is BOOL or updates.dtype is not x.dtype:
        raise ModelError(f"cannot take the mean of {x.dtype} and {updates.dtype}")
    wide = F64 if x.dtype.is_float else U64 if x.dtype is U64 else I64

    def total(part: Callable[[Value], Value]) -> Value:
        return ops.scatter(part(ops.cast(x, wide)), part(ops.cast(updates, wide)), index, "add")

    count = total(lambda v: ops.full(v.shape, 1, wide))
    if wide is F64:
        return ops.cast(total(lambda v: v) / count, x.dtype)
    # Long division of sums of 32-bit halves, which cannot overflow, rounding down.
    upper, lower = total(lambda v: ops.shift_right(v, 32)), total(lambda v: v & 0xFFFFFFFF)
    carry = ops.remainder(ops.remainder(upper, count) + count, count)
    return ops.cast((upper - carry) / count * (1 << 32) + (carry * (1 << 32) + lower) / count, x.dtype)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis, problem = ops.normalize_axis(axis, cache.rank), f"{list(update.shape)} does not fit {list(cache.shape)}"
    if axis == 0:
        raise ModelError("`axis` cannot be 0, which is the batch")
    if update.rank != cache.rank:
        raise ModelError(problem)
    size, count, batch = cache.shape[axis], update.shape[axis], cache.shape[:1]
    update = _shaped(update, (*cache.shape[:axis], count, *cache.shape[axis + 1 :]))
    cache = ops.require(cache, sym.at_most(count, size), problem)
    if write_indices is None:
        return ops.scatter(cache, update, lambda *i: i)
    first = ops.unsqueeze(_shaped(write_indices, batch, "write indices"), range(1, cache.rank))
    steps, period = ops.iota((count,) + (1,) * (cache.rank - axis - 1), lambda *i: i[0]), sym.maximum(size, 1)
    if mode == "circular":
        positions = ops.remainder(ops.remainder(first, period) + period + steps, period)
    else:
        positions = ops.where(first < 0, size, first + steps)  # A negative index is out of range here.
    return ops.scatter(cache, update, lambda *i: (*i[:axis], positions, *i[axis + 1 :]))


def _shaped(x: Value, shape: Shape, what: str = "updates") -> Value:
    return ops.with_shape(x, shape, f"the {what} must have the shape {list(shape)}, not {list(x.shape)}")
