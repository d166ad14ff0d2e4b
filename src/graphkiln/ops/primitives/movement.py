"""Moving elements in ways that a view cannot: joining, padding and gathering."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import I64, Array
from graphkiln.base.errors import ModelError, RunError
from graphkiln.graph import Type, Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.primitives.core import Rearrangement, apply, array_of, concrete, normalize_axis, require, sizes_of
from graphkiln.ops.primitives.elementwise import cast, lift, where
from graphkiln.ops.primitives.views import (
    View,
    along,
    axes_of,
    broadcast_to,
    index_of,
    iota,
    narrow,
    offsets_of,
    reindex,
    squeeze,
    with_shape,
)
from graphkiln.symbolic import Dim, Shape, Symbol

OUT_OF_RANGE = "an index is out of range"
# The time to compile a concatenation grows with the square of its pieces, so a great many are joined in batches.
_MOST_PIECES, _BATCH = 256, 64


@dataclass(frozen=True)
class Concat(Rearrangement):
    axis: int

    def infer(self, *inputs: Value) -> Type:
        shape = list(inputs[0].shape)
        shape[self.axis] = sum(x.shape[self.axis] for x in inputs)
        return Type(inputs[0].dtype, tuple(shape))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Gather(Rearrangement):
    """A view whose `offset` also depends on data: each of `picks` takes its value from one further operand.

    Those operands are int64 and have the result's shape. A negative index counts from the end of its pick's
    extent, and one outside it is an error.
    """

    shape: Shape
    offset: Dim
    picks: tuple[Symbol, ...]

    @property
    def foldable(self) -> bool:  # type: ignore[override]
        return sym.symbols(self.offset, *map(sym.extent, self.picks)) <= {*axes_of(self.shape), *self.picks}

    def infer(self, *inputs: Value) -> Type:
        return Type(inputs[0].dtype, self.shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        offsets = picked_offsets(self.offset, self.shape, self.picks, arrays[1:], sizes)
        return np.asarray(arrays[0].reshape(-1)[offsets], arrays[0].dtype)


def picked_offsets(
    offset: Dim, shape: Shape, picks: Sequence[Symbol], operands: Sequence[Array], sizes: Mapping[str, int]
) -> Array:
    """An index map's value at every element, given the indices for each of its picks."""
    picked = {}
    for pick, indices in zip(picks, operands):
        (limit,) = concrete([sym.extent(pick)], sizes)
        if indices.dtype == object or np.any((indices < -limit) | (indices >= limit)):
            raise RunError(OUT_OF_RANGE)
        picked[pick.name] = np.where(indices < 0, indices + limit, indices)
    return offsets_of(offset, shape, {**sizes, **picked})


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, agreed = parts[0], []
    axis = normalize_axis(axis, first.rank)
    for x in parts:
        problem = f"cannot join {first.type} and {x.type} along axis {axis}"
        if x.rank != first.rank or x.dtype is not first.dtype:
            raise ModelError(problem)
        agreed.append(with_shape(x, (*first.shape[:axis], x.shape[axis], *first.shape[axis + 1 :]), problem))
    agreed = [x for x in agreed if x.shape[axis] != 0] or agreed[:1]
    while len(agreed) > _MOST_PIECES:
        agreed = [concat(agreed[start : start + _BATCH], axis) for start in range(0, len(agreed), _BATCH)]
    return agreed[0] if len(agreed) == 1 else apply(Concat(axis), *agreed)


def partial_sizes_of(x: Value) -> tuple[Dim | None, ...]:
    """The elements of an integer tensor of fixed size, with None for those that only a run can tell."""
    assert isinstance(x.size, int)
    limits.parts(x.size)
    found, pending = list[Dim | None](), [x]
    while pending:
        if isinstance((x := pending.pop()).op, Concat) and x.rank == 1:
            pending += reversed(x.node.inputs)
        else:
            found += sizes_of(x) or (None,) * sym.nominal(x.size)
    return tuple(found)


def pad(
    x: Value,
    widths: Sequence[tuple[Dim, Dim]],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    fill: Operand = 0,
) -> Value:
    """Add (before, after) elements along each axis. A negative width crops."""
    if len(widths) > x.rank:
        raise ModelError(f"cannot pad {len(widths)} axes of {list(x.shape)}")
    for axis, (before, after) in enumerate(widths):
        total, front, back = x.shape[axis] + before + after, sym.maximum(-before, 0), sym.maximum(-after, 0)
        before, after = sym.maximum(before, 0), sym.maximum(after, 0)
        grows = before != 0 or after != 0
        size = total if mode == "constant" else x.shape[axis] - front - back
        x = require(x, sym.at_most(0, size), f"cannot crop {front + back} elements from axis {axis} of {list(x.shape)}")
        # Constants go on first, so that a crop from the other end may reach into them.
        if grows and mode == "constant":
            left, right = (
                broadcast_to(lift(fill, x.dtype), (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after)
            )
            x = concat([left, x, right], axis)
        x = narrow(x, axis, front, sym.maximum(size, 0)) if front != 0 or back != 0 else x
        if grows and mode != "constant":
            x = require(x, sym.one_of(sym.at_most(1, size), sym.equal(total, 0)), f"cannot {mode}-pad an empty axis")
            x = along(x, axis, sym.maximum(total, 0), _extension(mode, before, x.shape[axis]))
    return x


def _extension(mode: str, before: Dim, size: Dim) -> Callable[[Dim], Dim]:
    def position(i: Dim) -> Dim:
        if mode == "edge":
            return sym.minimum(sym.maximum(i - before, 0), size - 1)
        if mode == "wrap":
            return (i - before) % size
        phase = (i - before) % (period := 2 * (size - 1))
        return sym.minimum(phase, period - phase)

    return position


def gather(x: Value, shape: Sequence[Dim], index: Callable[..., Sequence[Dim | Value]]) -> Value:
    """Like `reindex`, but an entry of the index may be an integer tensor that broadcasts to `shape`."""
    shape = tuple(shape)
    offset, picks, indices = pick_map(x, index(*index_of(shape)))
    return gather_at(x, Gather(shape, offset, picks), [broadcast_to(entry, shape) for entry in indices])


def pick_map(x: Value, index: Sequence[Dim | Value]) -> tuple[Dim, tuple[Symbol, ...], list[Value]]:
    """The offset in `x` of an index, with a pick standing for each tensor in it; those picks; the tensors as int64."""
    picks: list[Symbol] = []
    tensors, at = [], []
    for size, entry in zip(x.shape, index, strict=True):
        if isinstance(entry, Value):
            if not entry.dtype.is_integer:
                raise ModelError(f"indices must be integers, not {entry.dtype}")
            picks.append(sym.axis(f"#pick{len(picks)}", size))
            tensors.append(cast(entry, I64))
            entry = picks[-1].expr
        at.append(entry)
    return sym.flatten(at, x.shape), tuple(picks), tensors


def gather_at(x: Value, op: Gather, indices: Sequence[Value]) -> Value:
    if isinstance(x.op, View) and x.op.strides:
        op = Gather(op.shape, x.op.at(sym.unflatten(op.offset, x.shape)), op.picks)
        x = x.node.inputs[0]
    return apply(op, x, *indices)


def take(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take`. Known indices that are evenly spaced make a view."""
    axis = normalize_axis(axis, x.rank)
    size, after = x.shape[axis], x.rank - axis - 1
    known = sizes_of(indices) if indices.rank == 0 or (indices.rank == 1 and array_of(indices) is not None) else None
    if known and all(sym.nonnegative(i) or sym.nonnegative(-1 - i) for i in known):
        known = tuple(i if sym.nonnegative(i) else i + size for i in known)
        step = known[1] - known[0] if len(known) > 1 else 1
        if isinstance(step, int) and all(b - a == step for a, b in pairwise(known)):
            for end in (known[0], known[-1]):
                for condition in (sym.at_most(0, end), sym.at_most(end, size - 1)):
                    x = require(x, condition, f"{OUT_OF_RANGE} for axis {axis} of {list(x.shape)}")
            x = narrow(x, axis, known[0], len(known), step)
            return x if indices.rank else squeeze(x, [axis])
    spread = reindex(indices, indices.shape + (1,) * after, lambda *i: i[: indices.rank])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return gather(x, shape, lambda *i: (*i[:axis], spread, *i[len(shape) - after :]))


def within(x: Value, limit: Dim) -> Value:
    """The integers `x` as int64. One that is negative, or not below `limit`, is an error at run time."""
    x = cast(x, I64)
    return take(iota([limit]), where(x < 0, limit, x), 0)
