"""Operators that choose elements by their values, so that how many there are may depend on data."""

from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.symbolic import Shape


@onnx_op("TopK", until=10)
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top_k(x, (k,), axis=axis)


@onnx_op("TopK", since=10)
def top_k(x: Value, k: Shape, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    if len(k) != 1:
        raise ModelError(f"`k` must have one element, not {len(k)}")
    return ops.sort(x, axis, bool(largest), k[0])


@onnx_op("NonZero")
def non_zero(x: Value, *, scope: ops.Scope) -> Value:
    return _coordinates(ops.nonzero(x, scope), x.shape)


def _coordinates(positions: Value, shape: Shape) -> Value:
    """A row for each axis, from row-major positions."""
    rows = []
    positions = ops.unsqueeze(positions, [0])
    for size in reversed(shape[1:]):
        rows.append(ops.remainder(positions, divisor := sym.maximum(size, 1)))
        positions = positions / divisor
    return ops.concat([positions, *reversed(rows)], 0) if shape else ops.narrow(positions, 0, 0, 0)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None, scope: ops.Scope) -> Value:
    if condition.rank != 1:
        raise ModelError(f"the condition must be a vector, not {list(condition.shape)}")
    return ops.take(ops.reshape(x, [x.size]) if axis is None else x, ops.nonzero(condition, scope), axis or 0)


@onnx_op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1, scope: ops.Scope) -> list[Value]:
    """All NaNs count as one value, as in NumPy."""
    x, axis = (ops.reshape(x, [x.size]), 0) if axis is None else (x, axis)
    slices = ops.move_axis(ops.widen(x), axis, 0)
    size = slices.shape[0]
    rows = ops.reshape(slices, (size, sym.product(slices.shape[1:])))
    order = ops.sort_rows(rows)
    this, previous = (
        ops.take(rows, at, 0) for at in (order, ops.along(order, 0, size, lambda i: sym.maximum(i - 1, 0)))
    )
    differs = ops.not_equal(this, previous) & ~(ops.is_nan(this) & ops.is_nan(previous))
    opens = ops.reduce("max", differs, [1], keepdims=False) | ops.equal(ops.iota([size]), 0)
    starts = ops.nonzero(opens, scope)
    firsts = ops.take(order, starts, 0)
    counts = ops.narrow(ops.concat([starts, ops.sizes([size])], 0), 0, 1, starts.shape[0]) - starts
    groups = ops.cumulate("add", ops.cast(opens, I64), 0) - 1
    if not sorted:
        firsts, appearance = ops.sort(firsts, 0)
        counts = ops.take(counts, appearance, 0)
        groups = ops.take(_place(ops.iota(firsts.shape), appearance), groups, 0)
    return [ops.take(x, firsts, axis), firsts, _place(groups, order), counts]


def _place(x: Value, permutation: Value) -> Value:
    """The vector y with y[permutation] == x."""
    return ops.scatter(x, x, lambda i: [permutation])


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
    if boxes.rank != 3 or scores.rank != 3:
        raise ModelError(problem)
    images, _, size = scores.shape
    for have, want in zip(boxes.shape, (images, size, 4)):
        boxes = ops.require(boxes, sym.equal(have, want), problem)
    a, b = ops.split(ops.reindex(boxes, (images, size, 4), lambda *i: i), 2, [2, 2])
    a, b = (a - b * 0.5, a + b * 0.5) if center_point_box else (a, b)
    corners = ops.concat([ops.minimum(a, b), ops.maximum(a, b)], 2)
    (count,) = (0,) if limit is None else scope.measure(ops.maximum(ops.reshape(limit, ()), 0))
    settings = [ops.lift(0, F32) if overlap is None else overlap, *([] if threshold is None else [threshold])]
    kept = ops.apply(ops.Suppress(sym.minimum(count, size)), corners, scores, *(ops.reshape(x, ()) for x in settings))
    slots = ops.nonzero(kept >= 0, scope)
    numbers = ops.unsqueeze(ops.take(ops.reshape(kept, [kept.size]), slots, 0), [0])
    return ops.transpose(ops.concat([ops.narrow(_coordinates(slots, kept.shape), 0, 0, 2), numbers], 0), (1, 0))
