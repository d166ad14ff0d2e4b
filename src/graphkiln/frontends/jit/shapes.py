"""NumPy's functions that rearrange, join, split and fill arrays."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.jit.operands import (
    Like,
    Rules,
    axes_of,
    element_type,
    flat_if_none,
    promote,
    shape_of,
    size_of,
    tensor,
)
from graphkiln.graph import Value
from graphkiln.ops.math import arranging

implements = Rules()


@implements(np.asarray, np.array, np.copy)
def as_array(a: Like, dtype: Any = None) -> Value:
    """NumPy hands over np.asarray(a, like=x), which is how a captured array becomes a traced one."""
    return tensor(a, None if dtype is None else element_type(dtype))


@implements(np.reshape)
def reshape(a: Value, shape: Any) -> Value:
    return ops.reshape(a, shape_of(shape))


@implements(np.ravel)
def ravel(a: Value) -> Value:
    return arranging.flat(a)


@implements(np.transpose)
def transpose(a: Value, axes: Any = None) -> Value:
    return ops.transpose(a, range(a.rank)[::-1] if axes is None else axes_of(axes, a.rank))


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    return arranging.swap_axes(a, axis1, axis2)


@implements(np.moveaxis)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    sources, destinations = axes_of(source, a.rank), axes_of(destination, a.rank)
    if len(sources) != len(destinations):
        raise ModelError(f"cannot move the axes {sources} to {destinations}")
    moved, others = dict(zip(destinations, sources)), (axis for axis in range(a.rank) if axis not in sources)
    return ops.transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(a.rank)])


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    return ops.unsqueeze(a, axis if isinstance(axis, tuple | list) else [axis])


@implements(np.squeeze)
def squeeze(a: Value, axis: Any = None) -> Value:
    if axis is None and sym.symbols(*a.shape):
        raise ModelError(f"which axes of {list(a.shape)} have size 1 is not known yet. Give axis=.")
    return ops.squeeze(a, [i for i, n in enumerate(a.shape) if n == 1] if axis is None else axes_of(axis, a.rank))


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    return ops.broadcast_to(array, shape_of(shape))


@implements(np.flip)
def flip(m: Value, axis: Any = None) -> Value:
    return arranging.flip(m, axes_of(axis, m.rank))


def _at_least(x: Value, rank: int) -> Value:
    return ops.unsqueeze(x, range(rank - x.rank))


@implements(np.tile)
def tile(A: Value, reps: Any) -> Value:
    return arranging.tile(A, shape_of(reps))


@implements(np.repeat)
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    a, axis = flat_if_none(a, axis)
    before, size, after, counts = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :], shape_of(repeats)
    if len(counts) != 1:
        a = ops.require(a, sym.equal(size, len(counts)), f"{len(counts)} repeats do not fit {size} elements")
        return ops.take(a, ops.constant(np.repeat(np.arange(len(counts)), repeats)), axis)
    copies = ops.broadcast_to(ops.unsqueeze(a, [axis + 1]), (*before, size, *counts, *after))
    return ops.reshape(copies, (*before, size * counts[0], *after))


@implements(np.roll)
def roll(a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return ops.reshape(roll(ravel(a), shift, 0), a.shape)
    for places, along in np.broadcast(np.array(shape_of(shift), object), axis):
        a = arranging.roll(a, places, along)
    return a


def _parts(arrays: Like) -> list[Value]:
    if not isinstance(arrays, list | tuple):
        raise ModelError("the arrays to join must be in a list or tuple")
    return promote(*map(tensor, arrays))


@implements(np.concatenate)
def concatenate(arrays: Like, axis: int | None = 0) -> Value:
    return ops.concat([flat_if_none(x, axis)[0] for x in _parts(arrays)], axis or 0)


@implements(np.stack)
def stack(arrays: Like, axis: int = 0) -> Value:
    return ops.concat([ops.unsqueeze(x, [axis]) for x in _parts(arrays)], axis)


@implements(np.hstack)
def hstack(tup: Like) -> Value:
    parts = [_at_least(x, 1) for x in _parts(tup)]
    return ops.concat(parts, min(parts[0].rank - 1, 1))


@implements(np.vstack)
def vstack(tup: Like) -> Value:
    return ops.concat([_at_least(x, 2) for x in _parts(tup)], 0)


@implements(np.split)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if isinstance(count := indices_or_sections, int) and count > 0:
        return ops.split(ary, axis, [ary.shape[ops.normalize_axis(axis, ary.rank)] // count] * limits.parts(count))
    return array_split(ary, indices_or_sections, axis)


@implements(np.array_split)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    size, cuts = ary.shape[ops.normalize_axis(axis, ary.rank)], indices_or_sections
    if isinstance(cuts, int):
        if cuts < 1:
            raise ModelError(f"cannot split into {cuts} parts")
        cuts = list(accumulate((size + cuts - 1 - number) // cuts for number in range(limits.parts(cuts) - 1)))
    return [ops.slice(ary, axis, start, stop) for start, stop in pairwise([0, *shape_of(cuts), None])]


def _pairs(given: Any, rank: int) -> Any:
    """(before, after) for each axis."""
    return np.broadcast_to(np.array(given, object), (rank, 2)).tolist()


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: Any = "constant", *, constant_values: Like = 0) -> Value:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise UnsupportedError(f"pad does not support mode={mode!r}. Use 'constant', 'edge', 'reflect' or 'wrap'.")
    widths = [(size_of(before), size_of(after)) for before, after in _pairs(pad_width, array.rank)]
    if any(isinstance(n, int) and n < 0 for pair in widths for n in pair):
        raise ModelError(f"the widths {widths} cannot be negative")
    if not isinstance(constant_values, list | tuple):
        return ops.pad(array, widths, mode, tensor(constant_values, array.dtype))
    for axis, ((before, after), fills) in enumerate(zip(widths, _pairs(constant_values, array.rank))):
        for pair, fill in zip([(before, 0), (0, after)], fills):
            array = ops.pad(array, [*[(0, 0)] * axis, pair], mode, tensor(fill, array.dtype))
    return array


@implements(np.diff)
def diff(a: Value, n: int = 1, axis: int = -1) -> Value:
    if n < 0:
        raise ModelError(f"the order of a difference cannot be {n}")
    for _ in range(n):
        later, earlier = ops.slice(a, axis, 1), ops.slice(a, axis, None, -1)
        a = later ^ earlier if a.dtype is BOOL else later - earlier
    return a


def _diagonals(m: Value) -> Value:
    """A vector stands for the square matrix that has it in every row."""
    return arranging.diagonal_numbers(*(m.shape[-2:] if m.rank > 1 else m.shape * 2))


@implements(np.tril)
def tril(m: Value, k: Any = 0) -> Value:
    return ops.where(_diagonals(m) <= size_of(k), m, 0)


@implements(np.triu)
def triu(m: Value, k: Any = 0) -> Value:
    return ops.where(_diagonals(m) >= size_of(k), m, 0)


@implements(np.full_like)
def full_like(a: Value, fill_value: Like, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = tensor(fill_value, a.dtype if dtype is None else element_type(dtype))
    return ops.broadcast_to(fill, a.shape if shape is None else shape_of(shape))


@implements(np.zeros_like)
def zeros_like(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
    return full_like(a, 1, dtype, shape=shape)
