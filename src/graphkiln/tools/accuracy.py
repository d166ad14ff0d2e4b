"""How far results lie from a reference."""

import math

import numpy as np

from graphkiln.base.dtypes import Array


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference over the reference's largest magnitude. NaN and infinities must match exactly."""
    if actual.shape != expected.shape:
        return math.inf
    ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    gap, scale = np.abs(ours[finite] - theirs[finite]).max(initial=0), np.abs(theirs[finite]).max(initial=0)
    return float(gap / (scale or 1))
