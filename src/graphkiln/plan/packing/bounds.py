"""Heights that no placement can beat."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.plan.packing.table import Pieces, Table, distinct, expand


def loads(pieces: Pieces, sections: int) -> Array:
    """The bytes in use in each section. Those that several pieces of one block share count once."""
    alone = np.bincount(pieces.block)[pieces.block] == 1
    totals = _totals(pieces.lower[alone], pieces.upper[alone], (pieces.stop - pieces.start)[alone], sections)
    if alone.all():
        return totals
    # Lay the other blocks end to end, and cut them into strips that each piece covers wholly or not at all.
    extent = np.zeros(pieces.block[-1] + 1, np.int64)
    np.maximum.at(extent, pieces.block, pieces.stop)
    base = (np.cumsum(extent) - extent)[pieces.block]
    start, stop = (base + pieces.start)[~alone], (base + pieces.stop)[~alone]
    edges = distinct(np.concatenate([start, stop]))
    piece, strip = expand(np.searchsorted(edges, start), np.searchsorted(edges, stop))
    # With the strips' times also end to end, one running maximum trims each use to what is new in it.
    lower, upper = (strip * (sections + 1) + times[~alone][piece] for times in (pieces.lower, pieces.upper))
    order = np.argsort(lower)
    upper = np.maximum.accumulate(upper[order])
    lower = np.maximum(lower[order], np.concatenate([[0], upper[:-1]]))
    trimmed = _totals(lower % (sections + 1), upper % (sections + 1), np.diff(edges)[strip[order]], sections)
    return np.asarray(totals + trimmed)


def _totals(lower: Array, upper: Array, amounts: Array, sections: int) -> Array:
    changes = np.zeros(sections + 1, np.int64)
    np.add.at(changes, lower, amounts)
    np.subtract.at(changes, upper, amounts)
    return np.cumsum(changes)[:-1]


def aligned_bound(table: Table) -> int:
    """The largest load when every piece but the topmost is padded to the grain."""
    pieces = table.pieces
    stop = table.padded(pieces.stop)
    padded = loads(replace(pieces, stop=stop), table.sections)
    peaks, padding = padded == padded.max(), stop - pieces.stop

    def some_peak_saves_no_more_than(saving: int) -> bool:
        more = _totals(pieces.lower, pieces.upper, (padding > saving).astype(np.int64), table.sections)
        return not more[peaks].all()

    return int(padded.max()) - bisect_left(range(table.grain), True, key=some_peak_saves_no_more_than)


def conflict_bound(table: Table) -> int:
    """The height of the largest two blocks in conflict, one on the other."""
    below, above = table.size[table.conflicts]
    return int(np.minimum(table.padded(below) + above, table.padded(above) + below).max(initial=0))
