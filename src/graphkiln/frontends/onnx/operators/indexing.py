"""Slicing, joining, padding and gathering."""

from typing import Literal, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.symbolic import Dim, Shape

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


def _distinct_axes(axes: Ints | None, count: int, rank: int) -> list[int]:
    """The axes, which are the first `count` if none are given."""
    normal = [ops.normalize_axis(axis, rank) for axis in (range(count) if axes is None else axes)]
    if len(set(normal)) < len(normal):
        raise ModelError(f"the axes {normal} repeat")
    return normal


@onnx_op("Slice")
def slice_(x: Value, starts: Shape, ends: Shape, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    along, steps = _distinct_axes(axes, len(starts), x.rank), (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(along) == len(steps):
        raise ModelError("starts, ends, axes and steps must have the same length")
    for axis, start, end, step in zip(along, starts, ends, steps):
        if step < 0:  # Unlike in Python, a start before the first element still takes that one.
            start = sym.maximum(start, -sym.maximum(x.shape[axis], 1))
        x = ops.slice(x, axis, start, end, step)
    return x


@onnx_op("Split")
def split(
    x: Value, split: Shape | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Value]:
    size = x.shape[ops.normalize_axis(axis, x.rank)]
    if split is not None and num_outputs is not None:
        raise ModelError("it cannot have both `split` and `num_outputs`")
    count = len(split) if split is not None else output_count if num_outputs is None else num_outputs
    if count != output_count or not count:
        raise ModelError(f"it has {output_count} outputs for {count} parts")
    if split is None:
        part = sym.ceildiv(size, count)
        # Only with `num_outputs` may the last part be smaller.
        split = (part,) * (count - 1) + (part if num_outputs is None else size - part * (count - 1),)
    return ops.split(x, axis, split)


@onnx_op("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return ops.concat(parts, axis)


@onnx_op("Pad", since=2, until=11)
def pad_by_attributes(x: Value, *, pads: Ints, mode: PadMode = "constant", value: float = 0.0) -> Value:
    return pad(x, pads, ops.lift(value, x.dtype), mode=mode)


@onnx_op("Pad", since=11)
def pad(
    x: Value, pads: Shape, fill: Value | None = None, axes: Ints | None = None, *, mode: PadMode = "constant"
) -> Value:
    along = _distinct_axes(axes, x.rank, x.rank)
    if len(pads) != 2 * len(along):
        raise ModelError(f"{len(along)} axes need {2 * len(along)} pads, not {len(pads)}")
    widths = dict(zip(along, zip(pads, pads[len(along) :])))
    value = 0 if fill is None or mode != "constant" else ops.reshape(fill, ())
    return ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], mode, value)


@onnx_op("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


@onnx_op("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis, problem = ops.normalize_axis(axis, x.rank), f"indices {list(indices.shape)} do not fit {list(x.shape)}"
    if indices.rank != x.rank:
        raise ModelError(problem)
    for other, (count, size) in enumerate(zip(indices.shape, x.shape)):
        x = x if other == axis else ops.require(x, sym.at_most(count, size), problem)
    return ops.gather(x, indices.shape, lambda *i: (*i[:axis], indices, *i[axis + 1 :]))


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    problem = f"indices {list(indices.shape)} with {batch_dims} batch axes do not fit {list(x.shape)}"
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ModelError(problem)
    if not isinstance(depth := indices.shape[-1], int):
        raise ModelError(f"the rank depends on {depth}, the last size of the indices. Fix it with shapes= or dims=.")
    if not 1 <= depth <= x.rank - batch_dims:
        raise ModelError(problem)
    for count, size in zip(indices.shape[:batch_dims], x.shape):
        x = ops.require(x, sym.equal(count, size), problem)
    outer, shape = indices.rank - 1, (*indices.shape[:-1], *x.shape[batch_dims + depth :])

    def coordinate(number: Dim) -> Value:
        return ops.reindex(indices, shape, lambda *i: (*i[:outer], number))

    return ops.gather(x, shape, lambda *i: (*i[:batch_dims], *map(coordinate, range(depth)), *i[outer:]))


@onnx_op("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise ModelError(f"{list(x.shape)} is not a matrix")
    diagonal, edge = ops.iota(x.shape[-2:], lambda row, column: column - row), 0 if k is None else ops.reshape(k, ())
    return ops.where(diagonal >= edge if upper else diagonal <= edge, x, 0)
