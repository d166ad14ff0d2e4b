"""NumPy's indexing: slices make views, and integer arrays make gathers."""

import operator
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.jit.operands import Like, Rules, Weak, flat_if_none, size_of, tensor
from graphkiln.graph import Value
from graphkiln.ops.math.indexing import by_arrays
from graphkiln.symbolic import Dim

implements = Rules()


def index(x: Value, key: Like) -> Value:
    entries = list(key) if isinstance(key, tuple) else [key]
    entries = [e if e is None or e is ... or isinstance(e, slice) else _indices(e) for e in entries]
    picked = [place for place, entry in enumerate(entries) if isinstance(entry, Value)]
    together = not picked or picked[-1] - picked[0] < len(picked)
    spare = x.rank - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0 or entries.count(...) > 1:
        raise ModelError(f"too many indices for the shape {list(x.shape)}")
    gap = entries.index(...) if ... in entries else len(entries)
    entries[gap : gap + 1] = [slice(None)] * spare
    arrays: dict[int, Value] = {}
    for axis, entry in enumerate(entries):
        if entry is None:
            x = ops.unsqueeze(x, [axis])
        elif isinstance(entry, Value):
            x, arrays[axis] = _check_range(x, axis, entry), entry
        elif entry != slice(None):
            x = _slice(x, axis, entry)
    if len(arrays) > 1 and any(indices.rank for indices in arrays.values()):
        return ops.gather(x, *by_arrays(x, arrays, together))
    for axis in reversed(arrays):
        x = ops.take(x, arrays[axis], axis)
    return x


def _indices(entry: Like) -> Value:
    indices = tensor(entry, I64 if entry in ([], ()) else None)
    if indices.dtype is BOOL:
        raise UnsupportedError(
            "indexing by a boolean mask gives a shape that depends on the data. "
            "Use np.where(mask, x, fill), or index by np.nonzero(mask) if the mask is a NumPy array."
        )
    if not indices.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {indices.dtype}")
    return indices


def _check_range(x: Value, axis: int, indices: Value) -> Value:
    if (known := ops.array_of(indices)) is not None and known.size:
        for n in (int(known.min()), int(known.max())):
            problem = f"index {n} is out of range for axis {axis} of {list(x.shape)}"
            x = ops.require(x, sym.at_most(n + 1 if n >= 0 else -n, x.shape[axis]), problem)
    return x


def _slice(x: Value, axis: int, entry: slice) -> Value:
    def bound(n: Any) -> Dim | None:
        if not isinstance(n, Value | Weak):
            return None if n is None else size_of(n)
        if (known := ops.sizes_of(tensor(n))) is None or len(known) != 1:
            raise UnsupportedError("a slice needs integers known while tracing. Use x[start + np.arange(length)].")
        return known[0]

    step: Any = bound(entry.step)
    return ops.slice(x, axis, bound(entry.start), bound(entry.stop), 1 if step is None else operator.index(step))


@implements(np.take)
def take(a: Value, indices: Like, axis: int | None = None) -> Value:
    a, axis = flat_if_none(a, axis)
    return index(a, (*[slice(None)] * axis, _indices(indices)))


@implements(np.take_along_axis)
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    x, along = flat_if_none(arr, axis)
    if indices.rank != x.rank:
        raise ModelError(f"the indices {list(indices.shape)} must have the rank of {list(x.shape)}")
    shape = ops.broadcast_shapes((*x.shape[:along], 1, *x.shape[along + 1 :]), indices.shape)
    x = ops.broadcast_to(_check_range(x, along, indices), (*shape[:along], x.shape[along], *shape[along + 1 :]))
    return ops.gather(x, shape, lambda *i: (*i[:along], indices, *i[along + 1 :]))
