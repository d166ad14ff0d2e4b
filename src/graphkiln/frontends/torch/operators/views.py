"""Views, joins and pads, and the operators that write a view back or give its gradient."""

from collections.abc import Callable, Sequence
from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, DType, dtype_of
from graphkiln.frontends.torch.operators.operands import Axes, Ints, at_least_vector, aten, axes_in, typed
from graphkiln.frontends.torch.symbols import TRACED_LARGER
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math import arranging
from graphkiln.ops.math.arranging import flat
from graphkiln.ops.nn import transposed_convolution
from graphkiln.symbolic import Condition, Dim, Shape

aten("permute permute_copy prims.transpose")(ops.transpose)
aten("prims.collapse prims.collapse_view")(arranging.merge_axes)
aten("repeat")(arranging.tile)
aten("select select_copy")(arranging.select)


@aten("alias alias_copy clone detach detach_copy lift_fresh lift_fresh_copy _conj prims.view_of prims.clone")
def same(x: Value) -> Value:
    return x


@aten("_to_copy prims.convert_element_type")
def convert(x: Value, dtype: DType | None = None, *, result: DType) -> Value:
    return typed(x, result)


@aten("copy")
def copy(x: Value, source: Operand) -> Value:
    return ops.broadcast_to(typed(source, x.dtype), x.shape)


@aten("view view_copy _unsafe_view _reshape_alias _reshape_copy prims.reshape")
def view(x: Value, shape: Shape, strides: Shape = ()) -> Value:
    return ops.reshape(x, shape)


@aten("view.dtype view_copy.dtype")
def view_as_type(x: Value, dtype: DType) -> Value:
    """Between types of different widths the last axis changes, with the low bits first."""
    if x.dtype.itemsize == dtype.itemsize and BOOL not in (x.dtype, dtype):
        return ops.bitcast(x, dtype)
    source, target = (dtype_of(f"uint{8 * t.itemsize}") for t in (x.dtype, dtype))
    bits, (narrow, wide) = ops.bitcast(x, source), sorted((source, target), key=lambda t: t.bits)
    count = wide.bits // narrow.bits
    shifts = ops.cast(ops.iota([count], lambda i: i * narrow.bits), wide)
    if source.bits > target.bits:
        parts = ops.shift_right(ops.unsqueeze(bits, [-1]), shifts)
        bits = ops.reshape(ops.cast(parts, target), (*x.shape[:-1], x.shape[-1] * count))
    elif count > 1:
        parts = ops.reshape(ops.cast(bits, target), (*x.shape[:-1], x.shape[-1] // count, count))
        bits = ops.reduce("add", ops.shift_left(parts, shifts), [-1], keepdims=False)
    return ops.bitcast(bits, dtype)


@aten("t t_copy transpose transpose_copy")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    return arranging.swap_axes(x, first, second) if x.rank else x


@aten("expand expand_copy")
def expand(x: Value, shape: Shape, *, implicit: bool = False) -> Value:
    return ops.broadcast_to(x, [x.shape[axis - len(shape)] if n == -1 else n for axis, n in enumerate(shape)])


@aten("prims.broadcast_in_dim")
def broadcast_in_dim(x: Value, shape: Shape, kept: Ints) -> Value:
    return ops.broadcast_to(ops.unsqueeze(x, [axis for axis in range(len(shape)) if axis not in kept]), shape)


@aten("prims.split_dim")
def split_dim(x: Value, dim: int, outer: Dim) -> Value:
    return ops.reshape(x, (*x.shape[:dim], outer, x.shape[dim] // outer, *x.shape[dim + 1 :]))


@aten("squeeze squeeze_copy prims.squeeze")
def squeeze(x: Value, dims: Axes = None) -> Value:
    axes = [] if dims == [] else axes_in(x, dims)
    for size in (x.shape[axis] for axis in axes if x.shape[axis] != 1):
        x = ops.require(x, Condition(((size - 2,), (-size,)), f"{size} != 1"), TRACED_LARGER)
    return ops.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@aten("unsqueeze unsqueeze_copy")
def unsqueeze(x: Value, dim: int) -> Value:
    return ops.unsqueeze(x, [dim])


@aten("slice slice_copy")
def slice_(x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1) -> Value:
    return ops.slice(x, dim, start, end, step)


@aten("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(x: Value, sizes: Shape, dim: int = 0) -> list[Value]:
    return ops.split(x, dim, sizes)


@aten("split.Tensor split_copy.Tensor unsafe_split.Tensor")
def split(x: Value, size: Dim, dim: int = 0, *, result: Sequence[DType]) -> list[Value]:
    whole = len(result) - 1
    return ops.split(x, dim, [*[size] * whole, x.shape[dim] - size * whole])


@aten("unbind unbind_copy")
def unbind(x: Value, dim: int = 0, *, result: Sequence[DType]) -> list[Value]:
    return [ops.squeeze(part, [dim]) for part in ops.split(x, dim, [1] * len(result))]


@aten("cat prims.cat")
def cat(parts: Sequence[Value], dim: int = 0, *, result: DType) -> Value:
    # An empty vector may stand among tensors of any shape.
    kept = [ops.cast(x, result) for x in parts if x.shape != (0,)]
    return ops.concat(kept, dim) if kept else ops.cast(parts[0], result)


@aten("stack")
def stack(parts: Sequence[Value], dim: int = 0, *, result: DType) -> Value:
    return arranging.stack([ops.cast(x, result) for x in parts], dim)


@aten("flip prims.rev")
def flip(x: Value, dims: Ints) -> Value:
    return arranging.flip(x, dims if x.rank else ())


@aten("unfold unfold_copy")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    rows = at_least_vector(x)
    axis = ops.normalize_axis(dim, rows.rank)
    rows = ops.require(rows, sym.at_most(size, rows.shape[axis]), f"a window of {size} does not fit {list(x.shape)}")
    windows = arranging.unfold(rows, axis, size, (rows.shape[axis] - size) // step + 1, step)
    return windows if x.rank else flat(windows)


@aten("unfold_backward")
def unfold_backward(dy: Value, shape: Shape, dim: int, size: int, step: int) -> Value:
    axis = ops.normalize_axis(dim, len(shape))
    return ops.move_axis(
        transposed_convolution.overlap_add(ops.move_axis(dy, axis, -1), [ops.Window(size, step)], (shape[axis],)),
        -1,
        axis,
    )


@aten("diagonal diagonal_copy")
def diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    pair = [ops.normalize_axis(axis, x.rank) for axis in (first, second)]
    x = ops.transpose(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    row, column = max(-offset, 0), max(offset, 0)
    length = sym.maximum(sym.minimum(x.shape[-2] - row, x.shape[-1] - column), 0)
    return ops.reindex(x, (*x.shape[:-2], length), lambda *i: (*i[:-1], i[-1] + row, i[-1] + column))


def write_view(x: Value, update: Value, take_view: Callable[[Value], Value]) -> Value:
    """`x` with the elements that a view of it shows replaced."""
    return arranging.put_at(x, arranging.sources_of(x.shape, take_view), ops.cast(update, x.dtype))


@aten("diagonal_scatter")
def diagonal_scatter(x: Value, update: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    return write_view(x, update, lambda whole: diagonal(whole, offset, first, second))


@aten("slice_scatter")
def slice_scatter(
    x: Value, update: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Value:
    axis = ops.normalize_axis(dim, x.rank)
    update, before = copy(ops.slice(x, axis, start, end, step), update), ops.slice(x, axis, 0, start or 0)
    first, count = before.shape[axis], update.shape[axis]
    if step == 1:
        return ops.concat([before, update, ops.narrow(x, axis, first + count, x.shape[axis] - first - count)], axis)
    return ops.scatter(x, update, lambda *i: (*i[:axis], first + i[axis] * step, *i[axis + 1 :]))


@aten("select_scatter")
def select_scatter(x: Value, update: Value, dim: int, index: Dim) -> Value:
    update = ops.unsqueeze(copy(arranging.select(x, dim, index), update), [dim])
    x, at = arranging.check_position(x, dim, index)
    return ops.concat([ops.narrow(x, dim, 0, at), update, ops.narrow(x, dim, at + 1, x.shape[dim] - at - 1)], dim)


@aten("slice_backward")
def slice_backward(dy: Value, shape: Shape, dim: int, start: Dim, end: Dim, step: int) -> Value:
    return slice_scatter(ops.full(shape, 0, dy.dtype), dy, dim, start, end, step)


@aten("select_backward")
def select_backward(dy: Value, shape: Shape, dim: int, index: Dim) -> Value:
    return select_scatter(ops.full(shape, 0, dy.dtype), dy, dim, index)


def _widths(rank: int, pads: Shape) -> list[tuple[Dim, Dim]]:
    """Torch lists the last axis first."""
    pairs = list(zip(pads[::2], pads[1::2]))
    return [*[(0, 0)] * (rank - len(pairs)), *reversed(pairs)]


@aten("constant_pad_nd")
def constant_pad(x: Value, pads: Shape, fill: Operand = 0) -> Value:
    return ops.pad(x, _widths(x.rank, pads), fill=typed(fill, x.dtype))


def _register_pad(name: str, mode: Literal["edge", "reflect"]) -> None:
    @aten(" ".join(f"{name}_pad{rank}d" for rank in (1, 2, 3)))
    def pad(x: Value, pads: Shape) -> Value:
        for size, widths in zip(x.shape, _widths(x.rank, pads)) if mode == "reflect" else ():
            if widths != (0, 0):
                x = ops.require(x, sym.at_most(sym.maximum(*widths) + 1, size), "a reflection is wider than its axis")
        # Cropping comes last, so that what it removes can still be reflected.
        grown = ops.pad(x, _widths(x.rank, tuple(sym.maximum(n, 0) for n in pads)), mode)
        return ops.pad(grown, _widths(x.rank, tuple(sym.minimum(n, 0) for n in pads)))

    @aten(" ".join(f"{name}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def pad_backward(dy: Value, x: Value, pads: Shape) -> Value:
        for axis in range(x.rank - len(pads) // 2, x.rank):
            sources = pad(ops.iota([x.shape[axis]]), _widths(x.rank, pads)[axis])
            rows = ops.move_axis(dy, axis, 0)
            zeros = ops.full((x.shape[axis], *rows.shape[1:]), 0, dy.dtype)
            at = ops.unsqueeze(sources, range(1, x.rank))
            dy = ops.move_axis(ops.scatter(zeros, rows, lambda _, *i, at=at: (at, *i), "add"), 0, axis)
        return dy


_register_pad("reflection", "reflect")
_register_pad("replication", "edge")
