"""Slices and padding, and their gradients."""

from typing import Any, Literal, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import decode, length_of, paired
from graphkiln.frontends.mindir.operators.creation import scalar
from graphkiln.frontends.mindir.registry import Ints, Items, Shape, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math import arranging
from graphkiln.symbolic import Dim

Widths: TypeAlias = list[tuple[Dim, Dim]]
PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]

_PAD_MODES: dict[str, PadMode] = {"reflect": "reflect", "edge": "edge", "circular": "wrap"}


def _entries(rank: int, begin: Shape, end: Shape, strides: Ints, masks: Ints) -> list[Any]:
    """Python's index, with the ellipsis spelt out: a size, a slice or None for each entry."""
    entries: list[Any] = []
    for bit, (start, stop, step) in enumerate(paired(begin=begin, end=end, strides=strides)):
        from_start, to_end, ellipsis, new, shrink = (mask >> bit & 1 for mask in masks)
        cut = slice(None if from_start else start, None if to_end else stop, step)
        entries.append(... if ellipsis else None if new else start if shrink else cut)
    if entries.count(...) > 1:
        raise ModelError("an index can have only one ellipsis")
    gap = next((place for place, entry in enumerate(entries) if entry is ...), len(entries))
    if (spare := rank - sum(entry is not None and entry is not ... for entry in entries)) < 0:
        raise ModelError(f"{len(entries)} indices are too many for {rank} axes")
    return [*entries[:gap], *[slice(None, None, 1)] * spare, *entries[gap + 1 :]]


mindir_op("SelectExtView")(arranging.select)


@mindir_op("StridedSlice")
def strided_slice(x: Value, begin: Shape, end: Shape, strides: Ints, *masks: int) -> Value:
    if len(masks) not in (0, 5):
        raise ModelError(f"it needs five masks, not {len(masks)}")
    axis = 0
    for entry in _entries(x.rank, begin, end, strides, masks or (0,) * 5):
        if entry is None:
            x, axis = ops.unsqueeze(x, [axis]), axis + 1
        elif isinstance(entry, slice):
            x, axis = ops.slice(x, axis, entry.start, entry.stop, entry.step), axis + 1
        else:
            x = arranging.select(x, axis, entry)
    return x


@mindir_op("StridedSliceGrad")
def strided_slice_gradient(
    dy: Value,
    shape: Shape,
    begin: Shape,
    end: Shape,
    strides: Ints,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    if set(strides) != {1}:
        return arranging.sent_back(dy, shape, lambda x: strided_slice(x, begin, end, strides, *masks))
    # A block, whose gradient is padding, which fuses.
    entries = [entry for entry in _entries(len(shape), begin, end, strides, masks) if entry is not None]
    starts, sizes = [], []
    for entry, size in zip(entries, shape):
        line, cut = ops.full([size], 0, dy.dtype), isinstance(entry, slice)
        starts.append(size - ops.slice(line, 0, entry.start if cut else entry).shape[0])
        sizes.append(ops.slice(line, 0, entry.start, entry.stop).shape[0] if cut else 1)
    return _placed(ops.reshape(dy, sizes), shape, tuple(starts))


def _placed(block: Value, shape: Shape, starts: Shape) -> Value:
    return ops.pad(block, [(at, size - at - n) for at, n, size in paired(begin=starts, block=block.shape, shape=shape)])


@mindir_op("TensorCopySlices")
def copy_slices(x: Value, value: Value, begin: Shape, end: Shape, strides: Ints) -> Value:
    offsets = arranging.sources_of(x.shape, lambda x: strided_slice(x, begin, end, strides))
    return arranging.put_at(x, offsets, ops.reshape(value, offsets.shape) if value.size == offsets.size else value)


@mindir_op("SliceExt", "SliceExtView")
def slice_axis(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    return ops.slice(x, axis, start, end, step)


@mindir_op("Narrow", "NarrowView")
def narrow(x: Value, axis: int, start: Dim, size: Dim) -> Value:
    rest = ops.slice(x, axis, start)
    problem = f"{size} elements from {start} do not fit axis {axis} of {list(x.shape)}"
    rest = ops.require(ops.require(rest, sym.at_most(0, size), problem), sym.at_most(size, rest.shape[axis]), problem)
    return ops.narrow(rest, axis, 0, size)


@mindir_op("Slice")
def slice_block(x: Value, begin: Shape, sizes: Shape) -> Value:
    for axis, (start, size) in enumerate(paired(begin=begin, sizes=sizes)):
        x = narrow(x, axis, start, length_of(x, axis) - start if size == -1 else size)
    return x


@mindir_op("SliceGrad")
def slice_block_gradient(dy: Value, x: Value, begin: Shape, sizes: Any) -> Value:
    return _placed(dy, x.shape, begin)


def _pairs(paddings: Shape) -> Widths:
    return paired(before=paddings[::2], after=paddings[1::2])


def _from_last(x: Value, paddings: Shape) -> Widths:
    """The pairs start at the last axis."""
    pairs = _pairs(paddings)
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]


@mindir_op("Pad")
def pad(x: Value, *, paddings: Items) -> Value:
    if not all(isinstance(pair, tuple) and [type(n) for n in pair] == [int, int] for pair in paddings):
        raise ModelError(f"the paddings must be pairs of integers, not {paddings}")
    return ops.pad(x, paddings)


@mindir_op("ConstantPadND")
def constant_pad(x: Value, paddings: Shape, fill: Any) -> Value:
    return ops.pad(x, _from_last(x, paddings), fill=scalar(0 if fill is None else fill, x.dtype))


@mindir_op("PadV3")
def pad_v3(x: Value, paddings: Shape, fill: Any = None, *, mode: str, paddings_contiguous: bool = True) -> Value:
    if not paddings_contiguous:
        paddings = tuple(n for pair in zip(paddings, paddings[len(paddings) // 2 :]) for n in pair)
    if mode == "constant":
        return constant_pad(x, paddings, fill)
    return ops.pad(x, _from_last(x, paddings), decode(_PAD_MODES, mode, "pad mode"))


@mindir_op("PadV3Grad")
def pad_v3_gradient(dy: Value, paddings: Shape, *, mode: str, paddings_contiguous: bool = True) -> Value:
    def forward(x: Value) -> Value:
        return pad_v3(x, paddings, mode=mode, paddings_contiguous=paddings_contiguous)

    grown = forward(dy).shape
    return arranging.sent_back(dy, tuple(2 * n - more for n, more in zip(dy.shape, grown)), forward)


def _register_pad(title: str, mode: PadMode) -> None:
    names = [f"{title}Pad{rank}D" for rank in (1, 2, 3)]

    @mindir_op(*names)
    def forward(x: Value, paddings: Shape) -> Value:
        return ops.pad(x, _from_last(x, paddings), mode)

    @mindir_op(*(f"{name}Grad" for name in names))
    def gradient(dy: Value, x: Value, paddings: Shape) -> Value:
        return arranging.sent_back(dy, x.shape, lambda x: forward(x, paddings))


_register_pad("Reflection", "reflect")
_register_pad("Replication", "edge")


@mindir_op("MirrorPad")
def mirror_pad(x: Value, paddings: Shape, *, mode: str) -> Value:
    widths = _pairs(paddings)
    if decode({"REFLECT": True, "SYMMETRIC": False}, mode, "pad mode"):
        return ops.pad(x, widths, "reflect")
    for axis, (before, after) in enumerate(widths):
        back = ops.slice(x, axis, step=-1)
        x = ops.concat([narrow(back, axis, x.shape[axis] - before, before), x, narrow(back, axis, 0, after)], axis)
    return x


@mindir_op("MirrorPadGrad")
def mirror_pad_gradient(dy: Value, paddings: Shape, *, mode: str) -> Value:
    shape = tuple(n - before - after for n, (before, after) in paired(shape=dy.shape, paddings=_pairs(paddings)))
    return arranging.sent_back(dy, shape, lambda x: mirror_pad(x, paddings, mode=mode))
