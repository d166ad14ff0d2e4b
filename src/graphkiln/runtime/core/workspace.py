"""An executor's frame, and the memory that it points to. Memory only grows, so steady runs allocate nothing."""

import ctypes
from collections.abc import Sequence

from graphkiln.base.dtypes import Array
from graphkiln.format import abi
from graphkiln.format.abi import Frame
from graphkiln.format.description import Description, Pool
from graphkiln.runtime.core.allocators import Allocator, lease
from graphkiln.runtime.core.loaded import Loaded
from graphkiln.runtime.core.shape_plan import Geometry
from graphkiln.runtime.core.workers import pool as workers
from graphkiln.runtime.platform.native import address_of, allocate, allocate_words


class Workspace:
    """The variants of a model take turns in it, so they share one arena for each pool."""

    def __init__(
        self, description: Description, variants: Sequence[Loaded], threads: int, allocator: Allocator
    ) -> None:
        self.allocator = allocator
        self.description, self.threads, self.slots = description, threads, abi.slots(description)
        every = [loaded.variant for loaded in variants]
        self._names = list(dict.fromkeys(pool.name for variant in every for pool in variant.memory.pools))
        self.arenas: list[Array] = [allocate(0)] * len(self._names)
        self._scratch, self._scratch_bytes = allocate(0), 0
        self._arena_table = allocate_words(len(self._names))
        self._teams = allocate_words(max(variant.streams for variant in every) * abi.team_words(threads))
        self._words = allocate_words(self.slots.offsets + max(len(variant.placements) for variant in every))
        self.frame, self.address = self._words.data, address_of(self._words)
        self.frame[Frame.WEIGHTS] = address_of(variants[0].weight_table)
        self.frame[Frame.ARENAS] = address_of(self._arena_table)
        self.frame[Frame.TEAMS] = address_of(self._teams)
        self.frame[Frame.POOL] = workers.address
        self.frame[Frame.THREADS] = threads
        self.geometry: Geometry | None = None
        # The threads that are in a subscriber's call from generated code.
        self.calling_back: set[int] = set()

    def adopt(self, geometry: Geometry) -> None:
        """Make the frame and the memory fit the sizes of a run."""
        self.geometry = None
        for number, (size, pool) in enumerate(zip(geometry.arena_bytes, geometry.loaded.variant.memory.pools)):
            if size is not None:
                self.fit_arena(number, pool, size)
        self.fit_scratch(geometry.scratch_bytes)
        self.set_offsets(geometry.offsets)
        for slot, symbol in enumerate(self.description.symbols, self.slots.symbols):
            self.frame[slot] = geometry.sizes[symbol.name]
        self.geometry = geometry

    def set_offsets(self, offsets: dict[int, int]) -> None:
        frame, first = self.frame, self.slots.offsets
        for number, offset in offsets.items():
            frame[first + number] = offset

    def fit_arena(self, number: int, pool: Pool, size: int) -> None:
        own = self._names.index(pool.name)
        if self.arenas[own].size < size:
            self.arenas[own] = allocate(0)  # so that the old and the new are never held together
            self.arenas[own] = lease(self.allocator, size, pool.alignment)
            if pool.name == abi.KEPT_POOL:
                self.arenas[own].fill(0)
        self._arena_table[number] = address_of(self.arenas[own])

    def fit_scratch(self, size: int) -> None:
        if size > self._scratch_bytes:
            size += -size % (8 * abi.LINE)
            self._scratch, self._scratch_bytes = allocate(self.threads * size), size
            self.frame[Frame.SCRATCH], self.frame[Frame.SCRATCH_BYTES] = address_of(self._scratch), size

    def abort(self) -> None:
        """Make the run in progress end at its next step, whatever it has written. Any thread may."""
        self.frame[Frame.STATUS] = abi.STOPPED

    def stop(self, loaded: Loaded) -> bool:
        """Likewise, unless it has committed. Say whether it will stop."""
        if loaded.variant.writes == "committed":
            return bool(loaded.code.function("stop", 1)(self.address))
        self.abort()
        return True

    def reset(self, guests: int = 0, keep_status: bool = False) -> None:
        """Make ready for a run that threads of the caller's may join before it starts, or clear up after a fork."""
        self._teams.fill(0)
        self.frame[Frame.SEATED], self.frame[Frame.GUESTS] = 0, guests
        # An early guest must not invite workers: `main` has yet to say what they call, and will invite them itself.
        self.frame[Frame.RECRUITED], self.frame[Frame.FLOAT_MODE] = 1, -1
        if not keep_status:
            self.frame[Frame.STATUS], self.frame[Frame.GATE], self.geometry = 0, abi.Gate.OPEN, None

    def raise_signal(self) -> None:
        """Raise the exception, if any, that a signal's handler or a subscriber raised during the last run."""
        if self.frame[Frame.RAISED]:
            parts = [ctypes.c_void_p(word) for word in self.frame[Frame.RAISED : Frame.RAISED + 3]]
            self._words[Frame.RAISED : Frame.RAISED + 3] = 0
            ctypes.pythonapi.PyErr_Restore(*parts)

    def release(self) -> None:
        self.arenas, self._scratch, self.geometry = [], allocate(0), None
