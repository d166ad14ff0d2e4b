"""Answering generated code when it needs memory whose size came from data, or a sum over the ranks."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.format import abi
from graphkiln.format.abi import Cell, Frame, Request, Sum
from graphkiln.format.description import Phase
from graphkiln.runtime.core.allocators import lease
from graphkiln.runtime.core.shape_plan import broken, shape_of, stack
from graphkiln.runtime.core.workspace import Workspace
from graphkiln.runtime.platform.native import address_of, allocate, allocate_words

if TYPE_CHECKING:
    from graphkiln.runtime.training.ranks import Ranks


class Host:
    """Holds the measured sizes and the cells. An error that it meets stops the run, and reaches its caller."""

    def __init__(self, workspace: Workspace, ranks: "Ranks | None" = None) -> None:
        variants, frame = workspace.description.variants, workspace.frame
        self._workspace, self._ranks = workspace, ranks
        self._measured = allocate_words(max(len(variant.measured) for variant in variants))
        self._blocks = [allocate(0)] * max(variant.cells for variant in variants)
        self._cells = allocate_words(len(self._blocks) * len(Cell)).reshape(-1, len(Cell))
        self._sizes: dict[str, int] = {}
        self._give_output: Callable[[int, tuple[int, ...]], None] | None = None
        # Weakly, so that the memory goes as soon as its executor does.
        answer = weakref.WeakMethod(self._answer)
        self._callback = lambda *arguments: answer()(*arguments)  # type: ignore[misc]
        frame[Frame.HOST] = id(self._callback)
        frame[Frame.MEASURED], frame[Frame.CELLS] = address_of(self._measured), address_of(self._cells)

    def begin(self, sizes: dict[str, int], give_output: Callable[[int, tuple[int, ...]], None]) -> None:
        self._sizes, self._give_output = dict(sizes), give_output
        self._cells[:, Cell.USED] = 0
        self._workspace.frame[Frame.SEED] = int.from_bytes(os.urandom(8)) >> 2

    @property
    def sizes(self) -> dict[str, int]:
        """Those known so far in this run."""
        return self._sizes

    def end(self) -> None:
        self._give_output = None

    def fail(self) -> None:
        """The other ranks must not wait for the rest of this run's sums."""
        if self._ranks and any(variant.collectives for variant in self._workspace.description.variants):
            self._ranks.leave(failed=True)

    def _answer(self, request: int, number: int, size: int) -> None:
        if request == Request.GROW:
            self._grow(number, size)
        elif request == Request.ALL_REDUCE:
            self._sum(number)
        else:
            assert self._workspace.geometry
            self._lay_out(self._workspace.geometry.loaded.variant.phases[number])

    def _sum(self, address: int) -> None:
        wish = (ctypes.c_int64 * len(Sum)).from_address(address)
        dtype = np.dtype(chr(wish[Sum.DTYPE]))
        span = ctypes.c_char * (wish[Sum.ELEMENTS] * dtype.itemsize)
        source = destination = np.frombuffer(memoryview(span.from_address(wish[Sum.DESTINATION])), dtype)
        if wish[Sum.SOURCE] != wish[Sum.DESTINATION]:
            source = np.frombuffer(memoryview(span.from_address(wish[Sum.SOURCE])), dtype)
        if self._ranks:
            self._ranks.sum(source, destination)
        elif source is not destination:
            destination[:] = source
        wish[Sum.RANKS] = self._ranks.size if self._ranks else 1

    def _grow(self, number: int, size: int) -> None:
        old: Array = self._blocks[number]
        self._blocks[number] = new = lease(self._workspace.allocator, max(size, 2 * old.size), abi.ALIGNMENT)
        new[: old.size] = old
        self._cells[number, Cell.ADDRESS], self._cells[number, Cell.CAPACITY] = address_of(new), new.size

    def _lay_out(self, phase: Phase) -> None:
        workspace, sizes = self._workspace, self._sizes
        assert workspace.geometry and self._give_output
        variant = workspace.geometry.loaded.variant
        for number in phase.symbols:
            symbol = variant.measured[number]
            sizes[symbol.name] = size = int(self._measured[number])
            if symbol.low is not None and size < symbol.low:
                raise RunError(f"node {phase.node!r}: a size cannot be {size}")
        if problem := broken(phase.checks, sizes, {}):
            raise RunError(problem)
        try:
            for number, pool in enumerate(variant.memory.pools):
                if pool.name == phase.pool and pool.arena_bytes is None:
                    offsets: dict[int, int] = {}
                    workspace.fit_arena(number, pool, stack(variant, number, sizes, offsets))
                    workspace.set_offsets(offsets)
            workspace.fit_scratch(sym.evaluate(phase.scratch_bytes, sizes))
            for number in phase.outputs:
                self._give_output(number, shape_of(variant.output_shapes[number], sizes))
        except RunError as error:
            raise RunError(f"node {phase.node!r}: {error}") from None
