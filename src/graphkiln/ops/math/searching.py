"""Finding values in sorted rows, and among constant keys."""

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, I64, Array
from graphkiln.graph import Value
from graphkiln.ops.primitives.core import constant
from graphkiln.ops.primitives.elementwise import bitcast, cast, equal, is_nan, minimum, where
from graphkiln.ops.primitives.movement import gather, take
from graphkiln.ops.primitives.views import full

# Keys have a table with an entry for every integer in their range, if it is at most this many times their number.
_SPARSEST = 16


def search_sorted(rows: Value, sought: Value, right: bool = False) -> Value:
    """How many elements of its row are below each value, or with `right` not above it. One row serves all values."""

    def element(at: Value) -> Value:
        return take(rows, at, 0) if rows.rank == 1 else gather(rows, at.shape, lambda *i: (*i[:-1], at))

    # A binary search, with as many steps as the longest row could need.
    count, size = full(sought.shape, 0, I64), rows.shape[-1]
    for power in reversed(range(int(min(sym.bounds(size)[1], 1 << 32)).bit_length())):
        trial = count + (1 << power)
        seen = element(minimum(trial, size) - 1)
        count = where(~(seen > sought if right else seen >= sought) & (trial <= size), trial, count)
    return count


def look_up(x: Value, keys: Array, values: Array) -> Value:
    """The value of the last key that each element equals, or else the extra one that ends `values`. NaN equals NaN."""
    if x.dtype.is_float:
        x, keys = cast(x, F64), keys.astype(np.float64)
        x = where(is_nan(x), -1, where(equal(x, 0), 0, bitcast(x, I64)))
        keys = np.where(np.isnan(keys), -1, (keys + 0).view(np.int64))
    x, (keys, from_end) = cast(x, I64), np.unique(keys[::-1].astype(np.int64), return_index=True)
    values = np.concatenate([values[:-1][::-1][from_end], values[-1:]])
    low, high = int(keys[0]), int(keys[-1])
    if high - low <= _SPARSEST * len(keys) + 256:
        table = values[-1:].repeat(high - low + 2)
        table[keys - low] = values[:-1]
        return take(constant(table), where((x >= low) & (x <= high), x - low, len(table) - 1), 0)
    at = search_sorted(constant(keys[:-1]), x)
    return take(constant(values), where(equal(take(constant(keys), at, 0), x), at, len(keys)), 0)
