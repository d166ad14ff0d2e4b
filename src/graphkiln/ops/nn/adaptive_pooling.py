"""Adaptive pools, which divide each of the last axes into a given count of bins, and their gradients."""

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.math.extremes import attains
from graphkiln.ops.nn.convolution import Window, pool
from graphkiln.ops.primitives.core import require
from graphkiln.ops.primitives.elementwise import cast, lift, where
from graphkiln.ops.primitives.reductions import mean, reduce, widen
from graphkiln.ops.primitives.scattering import scatter
from graphkiln.ops.primitives.views import broadcast_to, full, iota, move_axis, reindex, reshape, squeeze, unsqueeze
from graphkiln.symbolic import Dim, Shape


def average_pool(x: Value, counts: Shape) -> Value:
    rank, space = len(counts), x.shape[-len(counts) :]
    _check_bins(space, counts)
    if all(count == 1 for count in counts):
        return mean(x, range(-rank, 0))
    widths = [n // count for n, count in zip(space, counts) if isinstance(n, int) and count != 0 and n % count == 0]
    if len(widths) < rank or x.rank > rank + 2 or not all(isinstance(n, int) for n in widths):
        return cast(_per_cell(_bin_sums(widen(x), counts), space, counts), x.dtype)
    # Equal bins make an ordinary pool, which has a tuned kernel.
    added = range(rank + 2 - x.rank)
    sums = pool("add", move_axis(unsqueeze(widen(x), added), 1, -1), [Window(n, sym.nominal(n)) for n in widths])
    return squeeze(move_axis(cast(sums / sym.product(widths), x.dtype), -1, 1), added)


def average_pool_gradient(dy: Value, space: Shape) -> Value:
    """For an input whose last axes are `space`."""
    batch, counts = dy.shape[: -len(space)], dy.shape[-len(space) :]
    _check_bins(space, counts)
    if all(count == 1 for count in counts):
        return broadcast_to(cast(widen(dy) / sym.product(space), dy.dtype), (*batch, *space))
    # The bins that hold a cell are that cell's bin in the pool that goes the other way.
    return cast(_bin_sums(_per_cell(widen(dy), space, counts), space), dy.dtype)


def max_pool(x: Value, counts: Shape) -> tuple[Value, Value]:
    """The maxima, and the row-major offset of each within the pooled axes."""
    _check_bins(x.shape[-(rank := len(counts)) :], counts)
    values, offsets = x, iota(x.shape, lambda *i: sym.flatten(i[-rank:], x.shape[-rank:]))
    for axis, count in enumerate(counts, x.rank - rank):
        values, offsets = _bins(values, axis, count, None), _bins(offsets, axis, count, None)
    cells = range(x.rank, x.rank + rank)
    y = reduce("max", values, cells)
    return squeeze(y, cells), reduce("min", where(attains(values, y), offsets, I64.highest), cells, keepdims=False)


def max_pool_gradient(dy: Value, offsets: Value, space: Shape) -> Value:
    batch = dy.shape[: -len(space)]
    _check_bins(space, dy.shape[len(batch) :])
    zeros = full((*batch, sym.product(space)), 0, dy.dtype)
    return reshape(scatter(zeros, dy, lambda *i: (*i[: len(batch)], offsets), "add"), (*batch, *space))


def _check_bins(space: Shape, counts: Shape) -> None:
    if not space or len(space) != len(counts) or any(sym.nonnegative(-n) for n in (*space, *counts)):
        raise ModelError(f"cannot pool {list(space)} to {list(counts)}")


def _bin(number: Dim, length: Dim, count: Dim) -> tuple[Dim, Dim]:
    """The ends of one bin."""
    return number * length // count, sym.ceildiv((number + 1) * length, count)


def _bins(x: Value, axis: int, count: Dim, fill: float | None) -> Value:
    """`x` with `count` bins along an axis and their cells along a new last one.

    A short bin is made up with `fill`, or else with its last cell.
    """
    length = x.shape[axis]
    even = length % count == 0 or count % length == 0
    if not even:
        x = require(x, sym.one_of(sym.at_most(1, length), sym.equal(count, 0)), "cannot divide an empty axis into bins")
    widest = sym.ceildiv(length, count) + (0 if even else 1)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :], widest)

    def cell(*i: Dim) -> Shape:
        start, end = _bin(i[axis], length, count)
        return (*i[:axis], start + i[-1] if even else sym.minimum(start + i[-1], end - 1), *i[axis + 1 : -1])

    cells = reindex(x, shape, cell)
    if even or fill is None:
        return cells
    return where(iota([widest]) < _widths(length, count, cells.rank - axis - 1), cells, fill)


def _widths(length: Dim, count: Dim, after: int) -> Value:
    """Of the bins, with `after` more axes of size 1."""

    def width(number: Dim, *_: Dim) -> Dim:
        start, end = _bin(number, length, count)
        return end - start

    return iota((count, *[1] * after), width)


def _bin_sums(x: Value, counts: Shape) -> Value:
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = reduce("add", _bins(x, axis, count, 0), [-1], keepdims=False)
    return x


def _per_cell(x: Value, space: Shape, counts: Shape) -> Value:
    cells = lift(1)
    for axis, (length, count) in enumerate(zip(space, counts)):
        cells *= _widths(length, count, len(space) - axis - 1)
    return x / cast(cells, x.dtype)
