"""First fit: each block in turn goes to the lowest offset that is free. It honours everything a problem can say.

This is the plain version, for problems so small that compiling the fast one would take longer than solving them.
A pinned block starts to look at its pin, so one that ends up elsewhere has met a clash.
"""

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.plan.packing.budget import Budget
from graphkiln.plan.packing.table import Table, meetings


class FirstFit:
    def __init__(self, table: Table, budget: Budget) -> None:
        pieces, (a, b), (x, y) = table.pieces, meetings(table), table.conflicts
        a, b = np.concatenate([a, b]), np.concatenate([b, a])
        # For each block, (other, low, high): its offset less the other's may not lie strictly between these.
        self._bans: list[list[tuple[int, int, int]]] = [[] for _ in range(len(table))]
        for columns in (
            (pieces.block[a], pieces.block[b], pieces.start[b] - pieces.stop[a], pieces.stop[b] - pieces.start[a]),
            (x, y, -table.size[x], table.size[y]),
        ):
            for block, other, low, high in zip(*(column.tolist() for column in columns)):
                self._bans[block].append((other, low, high))
        self._alignment, self._pin, self._budget = table.alignment.tolist(), table.pin.tolist(), budget
        self._steps = 50_000 + 1000 * len(table) + 150 * (len(a) + len(x))

    def place(self, order: Array, finish: bool = False) -> Array | None:
        """Offsets, always: a pass is too short to be worth giving up."""
        offsets = [-1] * len(order)
        for block in order.tolist():
            at, alignment = max(self._pin[block], 0), self._alignment[block]
            bans = [
                (base + low, base + high) for other, low, high in self._bans[block] if (base := offsets[other]) >= 0
            ]
            for low, high in sorted(bans):
                if low >= at:
                    break
                if high > at:
                    at = high + -high % alignment
            offsets[block] = at
        self._budget.used += self._steps
        return np.array(offsets, np.int64)
