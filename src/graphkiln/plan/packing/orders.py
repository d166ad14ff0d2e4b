"""The orders in which the placers take blocks: a few good rules, and then local search from the best."""

from collections.abc import Iterator

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.plan.packing.bounds import loads
from graphkiln.plan.packing.table import UNPINNED, Table


def rules(table: Table) -> Iterator[Array]:
    """Largest first, by several measures. Ties go forward in time, and then the same again backward."""
    size, length = table.size, table.upper - table.lower
    area, peak = size * length.astype(np.float64), _peaks(table)
    for time in (table.lower, -table.upper):
        for keys in ((size, length), (area,), (length, size), (peak, size, length), (peak, length, size)):
            yield _pinned_first(table, np.lexsort((time, *(-key for key in reversed(keys)))))
        yield _pinned_first(table, np.lexsort((-size, -length, time)))


def blends(table: Table, random: np.random.Generator) -> Iterator[Array]:
    """Endless orders by size, length and peak load, each raised to a random power, and sometimes with noise."""
    size, length, peak = (_log2(x) for x in (table.size, table.upper - table.lower, _peaks(table) + 1))
    while True:
        a, b, c, d = random.random(4)
        key = a * size + b * length + 20 * c * c * peak + max(4 * d - 2, 0) * random.random(len(table))
        yield _pinned_first(table, np.argsort(-key, kind="stable"))


def bottom_up(table: Table, offsets: Array) -> Array:
    """The order in which first fit lets each block of a placement drop as far as it can."""
    return _pinned_first(table, np.argsort(offsets, kind="stable"))


def top_down(table: Table, offsets: Array) -> Array:
    """The same with the placement upside down, which closes other holes."""
    return bottom_up(table, -offsets - table.size)


def promote(table: Table, order: Array, offsets: Array, goal: int, random: np.random.Generator) -> Array:
    """A nearby order, in which some blocks come earlier: mostly those that stick out above the goal."""
    tops, places = (offsets + table.size)[order], np.arange(len(order), dtype=np.float64)
    over = np.flatnonzero(tops > goal)
    move = random.integers(4)
    if move == 0:
        chosen = over[random.random(len(over)) < random.random()]
    elif move == 1:
        chosen = np.flatnonzero(tops == tops.max())
    else:
        # Blocks that meet one of those in time are what it stands on.
        culprit = order[random.choice(over)]
        near = (table.lower[order] < table.upper[culprit]) & (table.upper[order] > table.lower[culprit])
        chosen = random.choice(np.flatnonzero(near), random.integers(1, 4))
    places[chosen] = places[chosen] * random.random(len(chosen) if move else 1) - 0.5
    return _pinned_first(table, order[np.argsort(places, kind="stable")])


def _pinned_first(table: Table, order: Array) -> Array:
    free = table.pin[order] == UNPINNED
    return np.concatenate([order[~free], order[free]])


def _log2(x: Array) -> Array:
    """Roughly, but with the same bits on every machine, which np.log2 does not promise."""
    mantissa, exponent = np.frexp(x.astype(np.float64))
    return np.asarray(exponent + 2 * mantissa)


def _peaks(table: Table) -> Array:
    """The largest load during each block's life, from the maxima of windows that double in width."""
    windows, length = loads(table.pieces, table.sections), table.upper - table.lower
    peaks, width = np.zeros(len(table), np.int64), 1
    while (long := length >= width).any():
        peaks[long] = np.maximum(windows[table.lower[long]], windows[table.upper[long] - width])
        windows, width = np.maximum(windows[:-width], windows[width:]), 2 * width
    return peaks
