"""Stable sorting. NaN is above every number and equal to itself, and -0.0 equals 0.0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, I64, U64, Array
from graphkiln.graph import Type, Value
from graphkiln.kernel import Index, Pointer, Reg, minimum, select
from graphkiln.ops.primitives.core import apply, concrete, normalize_axis, require
from graphkiln.ops.primitives.movement import gather
from graphkiln.ops.primitives.reductions import widen
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.views import move_axis
from graphkiln.symbolic import Dim

_HIGHEST = (1 << 63) - 1


def sort_key(x: Reg) -> Reg:
    """An int64 that orders as `x` does."""
    if not x.dtype.is_float:
        return x.bitcast(I64) ^ -_HIGHEST - 1 if x.dtype is U64 else x.to(I64)
    magnitude = abs(x.to(F64)).bitcast(I64)
    return select(x != x, _HIGHEST, select(x < 0, -magnitude, magnitude))


@dataclass(frozen=True)
class Entries:
    """Room for `capacity` pairs of a key and a position, and as many again to merge into."""

    keys: Pointer
    positions: Pointer
    capacity: Dim

    @classmethod
    def allocate(cls, context: KernelContext, capacity: Dim) -> "Entries":
        return cls(context.tile(I64, 2 * capacity), context.tile(I64, 2 * capacity), capacity)

    def sort(self, count: Index) -> None:
        """Merge sort the first `count` pairs by key, bottom up, with no branch that depends on the keys."""
        k = self.keys.address.k
        total, run, half = k.value(count), k.variable(1), k.variable(0)
        with k.loop():
            # A last pass with nothing to merge brings the pairs back to the first half.
            k.break_if((run.value >= total) & (half.value == 0))
            source, target, done = half.value, k.value(self.capacity) - half.value, k.variable(0)
            with k.loop():
                k.break_if((start := done.value) >= total)
                middle, end = (minimum(start + run.value * n, total) for n in (1, 2))
                self._merge(source + start, source + middle, source + end, target + start)
                done.value = end
            run.value, half.value = run.value * 2, target

    def _merge(self, start: Reg, middle: Reg, end: Reg, to: Reg) -> None:
        k, keys, positions = start.k, self.keys, self.positions
        left, right = k.variable(start), k.variable(middle)
        for slot in k.range(to, to + end - start):
            i, j = left.value, right.value
            second = (i >= middle) | ((j < end) & (keys[minimum(j, end - 1)] < keys[i]))
            taken = select(second, j, i)
            keys[slot], positions[slot] = keys[taken], positions[taken]
            left.value, right.value = i + (~second).to(I64), j + second.to(I64)


@dataclass(frozen=True)
class Sort(Routine):
    """The positions of the first `count` elements of each row, in sorted order. It takes O(n log count) a row."""

    count: Dim
    descending: bool

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, (*inputs[0].shape[:-1], self.count))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (x,), (count,) = arrays, concrete([self.count], sizes)
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return np.asarray(order[..., :count], np.int64)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x,), (order,), count = context.k, inputs, outputs, self.count
        size = x.shape[-1]
        # Elements that beat the worst one kept gather until there are twice as many as needed, and are then sorted.
        entries = Entries.allocate(context, sym.minimum(2 * count + 8, size))
        for (row,) in context.items([sym.product(x.shape[:-1])], 8 * size + 128 * count):
            with k.when(k.value(count) > 0):
                seen, held, worst, full = k.variable(0), k.variable(0), k.variable(0), k.variable(False)
                with k.loop():
                    with k.loop():
                        k.break_if((i := seen.value) >= size)
                        key = sort_key((x.data + row * size)[i])
                        key, seen.value = ~key if self.descending else key, i + 1
                        with k.when((key < worst.value) | ~full.value):
                            entries.keys[held.value], entries.positions[held.value] = key, i
                            held.value += 1
                            k.break_if(held.value >= entries.capacity)
                    entries.sort(held.value)
                    k.break_if(seen.value >= size)
                    held.value, worst.value, full.value = count, entries.keys[count - 1], True
                for rank in k.range(count):
                    order.data[row * count + rank] = entries.positions[rank]


@dataclass(frozen=True)
class SortRows(Routine):
    """The positions of a matrix's rows in lexicographic order."""

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, inputs[0].shape[:1])

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (x,) = arrays
        return np.asarray(np.lexsort(x.T[::-1]) if x.size else np.arange(len(x)), np.int64)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x,), (order,) = context.k, inputs, outputs
        rows, width = x.shape
        entries = Entries.allocate(context, rows)
        for i in k.range(rows):
            entries.positions[i] = i
        for column in k.range(width):
            for i in k.range(rows):
                entries.keys[i] = sort_key(x.data[entries.positions[i] * width + (width - 1 - column)])
            entries.sort(rows)
        for i in k.range(rows):
            order.data[i] = entries.positions[i]


def sort(x: Value, axis: int, descending: bool = False, count: Dim | None = None) -> tuple[Value, Value]:
    """The first `count` elements along an axis in sorted order, or all of them, and the positions they came from."""
    axis = normalize_axis(axis, x.rank)
    count = x.shape[axis] if count is None else count
    for condition in (sym.at_most(0, count), sym.at_most(count, x.shape[axis])):
        x = require(x, condition, f"cannot take {count} elements from axis {axis} of {list(x.shape)}")
    order = move_axis(apply(Sort(count, descending), move_axis(widen(x), axis, -1)), -1, axis)
    return gather(x, order.shape, lambda *i: (*i[:axis], order, *i[axis + 1 :])), order


def sort_rows(x: Value) -> Value:
    return apply(SortRows(), widen(x))
