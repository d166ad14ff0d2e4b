"""Running a model: bind the arrays to a frame, and make one native call."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.format import abi
from graphkiln.format.abi import Frame
from graphkiln.runtime.feed import Feed, accept, arrange, measure, own_alone
from graphkiln.runtime.native import address_of, allocate, allocate_words
from graphkiln.runtime.results import RECYCLE_FROM, Recycler, destinations
from graphkiln.runtime.workers import MAX_THREADS, default_threads, pool

if TYPE_CHECKING:
    from graphkiln.runtime.model import Model

_Hook = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_GEOMETRIES_KEPT = 256


@dataclass(frozen=True)
class _Geometry:
    """All that follows from the shapes of a feed."""

    symbols: list[int]
    offsets: list[int]
    arena_bytes: list[int]
    scratch_bytes: int
    output_shapes: list[tuple[int, ...]]
    # How far below its first element each input's lowest address lies.
    input_origins: list[int]


class Executor:
    """Owns the arena and the variables for runs of one model. Calls from several threads take turns."""

    def __init__(self, model: Model, threads: int | None = None) -> None:
        threads = default_threads() if threads is None else threads
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
            raise OptionError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
        if not hasattr(model, "_loaded"):
            raise OptionError(f"an Executor needs a Model from compile or load, not {type(model).__name__}")
        self._threads, self._loaded = int(threads), model._loaded
        self._description = description = self._loaded.package.description
        self._main = self._loaded.code.function("main", 1)
        self._slots = abi.slots(description)
        self._lock = threading.Lock()
        self._closed = False
        self._donated = [number for number, port in enumerate(description.inputs) if port.donated]
        self._geometries: dict[object, _Geometry] = {}
        self._geometry: _Geometry | None = None
        self._recyclers = [Recycler() for _ in description.outputs]
        self._scratch, pools = allocate(0), self._loaded.variant.memory.pools
        self._arenas, self._arena_table = [self._scratch] * len(pools), allocate_words(len(pools))
        self._teams = allocate_words(self._loaded.variant.streams * abi.team_words(self._threads))
        self._words = allocate_words(self._slots.offsets + len(self._loaded.variant.placements))
        self._frame, self._frame_address = self._words.data, address_of(self._words)
        self._frame[Frame.WEIGHTS] = address_of(self._loaded.weight_table)
        self._frame[Frame.ARENAS] = address_of(self._arena_table)
        self._frame[Frame.POOL] = pool.address
        self._frame[Frame.THREADS] = self._threads
        self._frame[Frame.TEAMS] = address_of(self._teams)
        self._variables: dict[str, Array] = {}
        for slot, variable in enumerate(description.variables, self._slots.variables):
            port, initial = variable.port, self._loaded.package.weights[variable.initial]
            state = initial.copy().view(port.dtype.numpy).reshape([sym.evaluate(n, {}) for n in port.shape])
            self._variables[port.name], self._frame[slot] = state, address_of(state)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def variables(self) -> dict[str, Array]:
        """A copy of each variable's current value, by name."""
        with self._lock:
            return {name: state.copy() for name, state in self._variables.items()}

    def run(self, feed: Feed, out: Mapping[str, Array] | Sequence[Array | None] | None = None) -> dict[str, Array]:
        """Run once. The results belong to the caller: no later run changes them, unless it is given them as `out`."""
        description, frame = self._description, self._frame
        inputs = [accept(item, port) for item, port in zip(arrange(feed, description.inputs), description.inputs)]
        for number in self._donated:
            inputs[number] = own_alone(inputs, number)
        with self._lock:
            if self._closed:
                raise RunError("this executor is closed. Make a new one to run the model again.")
            geometry = self._prepare(inputs)
            for slot, (array, origin) in enumerate(zip(inputs, geometry.input_origins), self._slots.inputs):
                frame[slot] = address_of(array) - origin
            given = None if out is None else destinations(out, description.outputs, geometry.output_shapes, inputs)
            results = {}
            for number, (port, shape) in enumerate(zip(description.outputs, geometry.output_shapes)):
                result, size = given[number] if given else None, math.prod(shape) * port.dtype.itemsize
                if result is None and size >= RECYCLE_FROM:
                    result, address = self._recyclers[number].take(shape, port.dtype.numpy, size)
                else:
                    result = np.empty(shape, port.dtype.numpy) if result is None else result
                    address = address_of(result)
                results[port.name], frame[self._slots.outputs + number] = result, address
            if pool.workers < self._threads - 1:
                pool.grow(self._threads - 1, self._loaded.code.image)
            if status := self._main(self._frame_address):
                raise self._failure(status)
            return results

    def close(self) -> None:
        """Wait for a run in progress, and give the memory back."""
        with self._lock:
            self._closed = True
            self._arenas, self._scratch = [], allocate(0)
            self._recyclers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _observe(self, hook: Callable[[int, int], object] | None) -> None:
        """Call hook(step, 0) before each step and hook(step, 1) after it, or stop doing so."""
        with self._lock:
            self._hook = hook and _Hook(lambda step, after: (hook(step, after), 0)[1])
            self._frame[Frame.HOOK] = (self._hook and ctypes.cast(self._hook, ctypes.c_void_p).value) or 0

    def _prepare(self, inputs: list[Array]) -> _Geometry:
        """Make the frame and the arena fit the shapes of these inputs."""
        key = tuple([(array.shape, array.strides) for array in inputs])
        if (geometry := self._geometries.get(key)) is None:
            if len(self._geometries) >= _GEOMETRIES_KEPT:
                self._geometries.clear()
            geometry = self._geometries[key] = self._lay_out(measure(inputs, self._description))
        if geometry is not self._geometry:
            self._geometry = None
            for number, (size, kind) in enumerate(zip(geometry.arena_bytes, self._loaded.variant.memory.pools)):
                if self._arenas[number].size < size:
                    self._arenas[number] = allocate(size, kind.alignment)
                self._arena_table[number] = address_of(self._arenas[number])
            if self._scratch.size < self._threads * geometry.scratch_bytes:
                self._scratch = allocate(self._threads * geometry.scratch_bytes)
            self._frame[Frame.SCRATCH] = address_of(self._scratch)
            self._frame[Frame.SCRATCH_BYTES] = geometry.scratch_bytes
            self._words[self._slots.symbols : self._slots.inputs] = geometry.symbols
            self._words[self._slots.offsets :] = geometry.offsets
            self._geometry = geometry
        return geometry

    def _lay_out(self, sizes: dict[str, int]) -> _Geometry:
        description, variant = self._description, self._loaded.variant
        starts: list[int] = []
        ends: list[int] = []
        arenas = [kind.arena_bytes or 0 for kind in variant.memory.pools]
        for placement in variant.placements:
            start = max((ends[below] for below in placement.rests_on), default=0)
            starts.append(start + -start % placement.alignment)
            ends.append(starts[-1] + max(sym.evaluate(placement.size, sizes), 0))
            arenas[placement.pool] = max(arenas[placement.pool], ends[-1])
        scratch = sym.evaluate(variant.scratch_bytes, sizes)
        origins = [
            sizes[abi.stride_symbols(port.name, 0)[1].name] * port.dtype.itemsize if port.layout == "strided" else 0
            for port in description.inputs
        ]
        return _Geometry(
            symbols=[sizes[symbol.name] for symbol in description.symbols],
            offsets=starts,
            arena_bytes=arenas,
            scratch_bytes=scratch + -scratch % (8 * abi.LINE),
            output_shapes=[tuple(sym.evaluate(n, sizes) for n in port.shape) for port in description.outputs],
            input_origins=origins,
        )

    def _failure(self, status: int) -> RunError:
        if status == abi.STOPPED:
            return RunError("the run was stopped")
        number, code = divmod(status, 1 << abi.FAILURE_BITS)
        return RunError(self._loaded.variant.steps[number].failures[code - 1])
