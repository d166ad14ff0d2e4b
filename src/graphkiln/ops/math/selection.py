"""Choosing elements by their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64, Array
from graphkiln.graph import Type, Value
from graphkiln.ops.control.measured_sizes import Scope
from graphkiln.ops.primitives.core import apply_many, require, sizes
from graphkiln.ops.primitives.cumulative import cumulate
from graphkiln.ops.primitives.elementwise import cast, equal, is_nan, not_equal, remainder
from graphkiln.ops.primitives.movement import concat, take
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.scattering import scatter
from graphkiln.ops.primitives.sorting import sort, sort_rows
from graphkiln.ops.primitives.views import (
    along,
    broadcast_shapes,
    broadcast_to,
    iota,
    move_axis,
    narrow,
    reshape,
    unsqueeze,
)
from graphkiln.symbolic import Shape


@dataclass(frozen=True)
class Compact(Routine):
    """A bool vector -> (the positions of its true elements and then zeros, how many are true)."""

    def infer(self, *inputs: Value) -> tuple[Type, Type]:
        return Type(I64, inputs[0].shape), Type(I64, ())

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> tuple[Array, Array]:
        found = np.flatnonzero(arrays[0]).astype(np.int64)
        return np.pad(found, (0, arrays[0].size - found.size)), np.array(found.size, np.int64)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (mask,), (positions, count) = context.k, inputs, outputs
        found = k.variable(0)
        for i in k.range(mask.shape[0]):
            # Every position is written, and kept only by moving on, so that there is no branch to mispredict.
            positions.data[found.value] = i
            found.value += mask.data[i].to(I64)
        count.data[0] = found.value
        for i in k.range(found.value, mask.shape[0]):
            positions.data[i] = 0


def nonzero(x: Value, scope: Scope) -> Value:
    """The row-major positions of the elements that are not zero. How many there are is measured."""
    positions, found = apply_many(Compact(), reshape(cast(x, BOOL), [x.size]))
    (count,) = scope.measure(found)
    return narrow(require(positions, sym.at_most(count, x.size), "too many elements were found"), 0, 0, count)


def masked_select(x: Value, mask: Value, scope: Scope) -> Value:
    """The vector of the elements under a mask. The two broadcast against each other."""
    shape = broadcast_shapes(x.shape, mask.shape)
    return take(reshape(broadcast_to(x, shape), [sym.product(shape)]), nonzero(broadcast_to(mask, shape), scope), 0)


def coordinates(positions: Value, shape: Shape) -> Value:
    """A row for each axis, from row-major positions."""
    rows = []
    positions = unsqueeze(positions, [0])
    for size in reversed(shape[1:]):
        rows.append(remainder(positions, divisor := sym.maximum(size, 1)))
        positions = positions / divisor
    return concat([positions, *reversed(rows)], 0) if shape else narrow(positions, 0, 0, 0)


def runs(differs: Value, scope: Scope) -> tuple[Value, Value, Value]:
    """Given which elements differ from the one before: the start of each run, each element's run, and their lengths."""
    opens = differs | equal(iota(differs.shape), 0)
    starts = nonzero(opens, scope)
    lengths = narrow(concat([starts, sizes(differs.shape)], 0), 0, 1, starts.shape[0]) - starts
    return starts, cumulate("add", cast(opens, I64), 0) - 1, lengths


def unique(x: Value, axis: int | None, ordered: bool, scope: Scope) -> list[Value]:
    """The distinct slices, where each first appears, which of them each slice is, and how often each occurs.

    All NaNs count as one value, as in NumPy.
    """
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, axis)
    slices = move_axis(widen(x), axis, 0)
    size = slices.shape[0]
    rows = reshape(slices, (size, sym.product(slices.shape[1:])))
    order = sort_rows(rows)
    this, previous = (take(rows, at, 0) for at in (order, along(order, 0, size, lambda i: sym.maximum(i - 1, 0))))
    differs = not_equal(this, previous) & ~(is_nan(this) & is_nan(previous))
    starts, groups, counts = runs(reduce("max", differs, [1], keepdims=False), scope)
    firsts = take(order, starts, 0)
    if not ordered:
        firsts, appearance = sort(firsts, 0)
        counts = take(counts, appearance, 0)
        groups = take(_place(iota(firsts.shape), appearance), groups, 0)
    return [take(x, firsts, axis), firsts, _place(groups, order), counts]


def _place(x: Value, permutation: Value) -> Value:
    """The vector y with y[permutation] == x."""
    return scatter(x, x, lambda i: [permutation])
