"""Pooling and its gradients, in two and three dimensions, with or without a batch. Torch spells 1-d pools as 2-d."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64, DType
from graphkiln.frontends.adapters import A
from graphkiln.frontends.torch.operators.convolution import windows_of
from graphkiln.frontends.torch.operators.operands import Ints, aten, per_axis, typed
from graphkiln.graph import Value
from graphkiln.ops import Window, gradients, pooling
from graphkiln.ops.extremes import attains
from graphkiln.symbolic import Dim, Shape


def _pool(name: str) -> Callable[[A], A]:
    """Register a rule for both ranks, which stand for the {} in the name. It gets the rank first."""

    def register(rule: A) -> A:
        for rank in (2, 3):
            aten(name.format(f"{rank}d"))(partial(rule, rank))
        return rule

    return register


def _batched(x: Value, rank: int) -> Value:
    return ops.unsqueeze(x, range(rank + 2 - x.rank))


def _to_last(x: Value, rank: int) -> Value:
    return ops.move_axis(_batched(x, rank), 1, -1)


def _from_last(y: Value, like: Value) -> Value:
    return ops.squeeze(ops.move_axis(ops.cast(y, like.dtype), -1, 1), range(y.rank - like.rank))


def _windows(
    space: Shape, kernel: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
) -> list[Window]:
    windows = windows_of(tuple(per_axis(kernel, len(space))), stride or kernel, padding, dilation)
    return list(map(pooling.round_up, windows, space)) if ceil_mode else windows


@_pool("max_pool{}_with_indices")
def max_pool(rank: int, x: Value, *settings: Any) -> tuple[Value, Value]:
    space = x.shape[-rank:]
    windows = _windows(space, *settings)
    y = _from_last(ops.pool("max", _to_last(x, rank), windows), x)
    offsets = pooling.offsets_of_maxima(_batched(x, rank), _batched(y, rank), windows)
    return y, ops.reshape(ops.remainder(offsets, sym.product(space)), y.shape)


@_pool("max_pool{}_with_indices_backward")
def max_pool_backward(rank: int, dy: Value, x: Value, *settings: Any) -> Value:
    # The last setting is the indices. Finding the maxima again is cheaper than keeping those.
    windows = _windows(x.shape[-rank:], *settings[:-1])
    return _from_last(gradients.max_pool_gradient(_to_last(x, rank), _to_last(dy, rank), windows), x)


def _averaging(
    space: Shape,
    dtype: DType,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> tuple[list[Window], Value]:
    """The windows of an average pool, and what their sums are divided by."""
    stated, windows = (_windows(space, kernel, stride, padding, ceil_mode=mode) for mode in (False, ceil_mode))
    if divisor:
        return windows, typed(divisor, dtype)
    return windows, pooling.cell_counts(space, windows, dtype, stated if count_include_pad else ())


@_pool("avg_pool{}")
def average_pool(rank: int, x: Value, *settings: Any) -> Value:
    wide = _to_last(ops.widen(x), rank)
    windows, counts = _averaging(x.shape[-rank:], wide.dtype, *settings)
    return _from_last(ops.pool("add", wide, windows) / counts, x)


@_pool("avg_pool{}_backward")
def average_pool_backward(rank: int, dy: Value, x: Value, *settings: Any) -> Value:
    wide = _to_last(ops.widen(dy), rank)
    windows, counts = _averaging(x.shape[-rank:], wide.dtype, *settings)
    return _from_last(gradients.sum_pool_gradient(wide / counts, windows, x.shape[-rank:]), x)


def _bin(number: Dim, length: Dim, count: Dim) -> tuple[Dim, Dim]:
    """The ends of one of the `count` bins of an adaptive pool."""
    return number * length // count, sym.ceildiv((number + 1) * length, count)


def _bins(x: Value, axis: int, count: Dim, fill: float | None) -> Value:
    """`x` with `count` bins along an axis and their cells along a new last one.

    A short bin is made up with `fill`, or else with its last cell.
    """
    length = x.shape[axis]
    even = length % count == 0 or count % length == 0
    widest = sym.ceildiv(length, count) + (0 if even else 1)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], widest)

    def cell(*i: Dim) -> Shape:
        start, end = _bin(i[axis], length, count)
        return (*i[:axis], start + i[-1] if even else sym.minimum(start + i[-1], end - 1), *i[axis + 1 : -1])

    cells = ops.reindex(x, shape, cell)
    if even or fill is None:
        return cells
    return ops.where(ops.iota([widest]) < _widths(length, count, cells.rank - axis - 1), cells, fill)


def _widths(length: Dim, count: Dim, after: int) -> Value:
    """Of the bins, with `after` more axes of size 1."""

    def width(number: Dim, *_: Dim) -> Dim:
        start, end = _bin(number, length, count)
        return end - start

    return ops.iota((count, *[1] * after), width)


def _bin_sums(x: Value, counts: Shape) -> Value:
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = ops.reduce("add", _bins(x, axis, count, 0), [-1], keepdims=False)
    return x


def _per_cell(x: Value, space: Shape, counts: Shape) -> Value:
    cells = ops.lift(1)
    for axis, (length, count) in enumerate(zip(space, counts)):
        cells *= _widths(length, count, len(space) - axis - 1)
    return x / ops.cast(cells, x.dtype)


@_pool("_adaptive_avg_pool{}")
def adaptive_average_pool(rank: int, x: Value, counts: Shape) -> Value:
    space = x.shape[-rank:]
    if all(count == 1 for count in counts):
        return ops.mean(x, range(-rank, 0))
    kernel = [n // count for n, count in zip(space, counts) if isinstance(n, int) and count != 0 and n % count == 0]
    if len(kernel) == rank:
        return average_pool(rank, x, kernel)
    return ops.cast(_per_cell(_bin_sums(ops.widen(x), counts), space, counts), x.dtype)


@_pool("_adaptive_avg_pool{}_backward")
def adaptive_average_pool_backward(rank: int, dy: Value, x: Value) -> Value:
    # The bins that hold a cell are that cell's bin in the pool that goes the other way.
    space = x.shape[-rank:]
    return ops.cast(_bin_sums(_per_cell(ops.widen(dy), space, dy.shape[-rank:]), space), x.dtype)


@_pool("adaptive_max_pool{}")
def adaptive_max_pool(rank: int, x: Value, counts: Shape) -> Sequence[Value]:
    space, cells = x.shape[-rank:], range(x.rank, x.rank + rank)
    values, offsets = x, ops.iota(x.shape, lambda *i: sym.flatten(i[-rank:], space))
    for axis, count in enumerate(counts, x.rank - rank):
        values, offsets = _bins(values, axis, count, None), _bins(offsets, axis, count, None)
    y = ops.reduce("max", values, cells)
    return ops.squeeze(y, cells), ops.reduce("min", ops.where(attains(values, y), offsets, I64.highest), cells, False)


@_pool("adaptive_max_pool{}_backward")
def adaptive_max_pool_backward(rank: int, dy: Value, x: Value, offsets: Value) -> Value:
    zeros = ops.full((*x.shape[:-rank], sym.product(x.shape[-rank:])), 0, dy.dtype)
    return ops.reshape(ops.scatter(zeros, dy, lambda *i: (*i[:-rank], offsets), "add"), x.shape)
