"""Operators that choose elements by their values, so that how many there are may depend on data."""

from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, STRING
from graphkiln.base.errors import ModelError
from graphkiln.frontends.common.adapters import single
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops import text
from graphkiln.ops.math import selection
from graphkiln.symbolic import Shape


@onnx_op("TopK", until=10)
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top_k(x, (k,), axis=axis)


@onnx_op("TopK", since=10)
def top_k(x: Value, k: Shape, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    return ops.sort(x, axis, bool(largest), single(k, "`k`"))


@onnx_op("NonZero")
def non_zero(x: Value, *, scope: ops.Scope) -> Value:
    return selection.coordinates(ops.nonzero(x, scope), x.shape)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None, scope: ops.Scope) -> Value:
    if condition.rank != 1:
        raise ModelError(f"the condition must be a vector, not {list(condition.shape)}")
    return ops.take(ops.reshape(x, [x.size]) if axis is None else x, ops.nonzero(condition, scope), axis or 0)


@onnx_op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1, scope: ops.Scope) -> list[Value]:
    if x.dtype is not STRING:
        return selection.unique(x, axis, bool(sorted), scope)
    _, firsts, *rest = selection.unique(text.ranks(x, scope), axis, bool(sorted), scope)
    return [ops.take(ops.reshape(x, [x.size]) if axis is None else x, firsts, axis or 0), firsts, *rest]


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
    scope: ops.Scope,
) -> Value:
    problem = f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}"
    if scores.rank != 3:
        raise ModelError(problem)
    images, _, size = scores.shape
    a, b = ops.split(ops.with_shape(boxes, (images, size, 4), problem), 2, [2, 2])
    a, b = (a - b * 0.5, a + b * 0.5) if center_point_box else (a, b)
    corners = ops.concat([ops.minimum(a, b), ops.maximum(a, b)], 2)
    (count,) = (0,) if limit is None else scope.measure(ops.maximum(ops.reshape(limit, ()), 0))
    settings = [ops.lift(0, F32) if overlap is None else overlap, *([] if threshold is None else [threshold])]
    kept = ops.apply(ops.Suppress(sym.minimum(count, size)), corners, scores, *(ops.reshape(x, ()) for x in settings))
    slots = ops.nonzero(kept >= 0, scope)
    numbers = ops.unsqueeze(ops.take(ops.reshape(kept, [kept.size]), slots, 0), [0])
    image_and_class = ops.narrow(selection.coordinates(slots, kept.shape), 0, 0, 2)
    return ops.transpose(ops.concat([image_and_class, numbers], 0), (1, 0))
