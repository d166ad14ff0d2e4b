"""A finished plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphkiln.runtime.platform.files import write_atomically
from graphkiln.tools.buffers.buffer import Buffer
from graphkiln.tools.buffers.plot import Panel, draw
from graphkiln.tools.buffers.table import Table, write_csv


@dataclass(frozen=True)
class Arena:
    """One pool. Its outcome is "optimal", "fits" (the capacity), "best found", or "valid" for offsets only checked."""

    buffers: int
    arena_bytes: int
    lower_bound_bytes: int
    capacity_bytes: int | None
    outcome: str


@dataclass(frozen=True)
class BufferPlan:
    """Checked offsets by id, in the order of the rows. Buffers that name no pool are in the pool ""."""

    offsets: Mapping[str, int] = field(repr=False)
    pools: Mapping[str, Arena]
    notes: tuple[str, ...]
    _table: Table = field(repr=False, compare=False)
    _buffers: Mapping[str, Sequence[Buffer]] = field(repr=False, compare=False)

    @property
    def arena_bytes(self) -> int:
        """The sum over the pools."""
        return sum(arena.arena_bytes for arena in self.pools.values())

    @property
    def lower_bound_bytes(self) -> int:
        """The most bytes in use at once, summed over the pools."""
        return sum(arena.lower_bound_bytes for arena in self.pools.values())

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows that were given, with their offsets."""
        write_csv(path, self._table, self.offsets.values())

    def write_svg(self, path: str | os.PathLike[str]) -> None:
        """Draw offset against time, with a panel for each pool."""
        panels = [
            Panel(name, self._buffers[name], arena.arena_bytes, arena.lower_bound_bytes, arena.capacity_bytes)
            for name, arena in self.pools.items()
        ]
        with write_atomically(path) as file:
            file.write(draw(panels, self.offsets).encode())
