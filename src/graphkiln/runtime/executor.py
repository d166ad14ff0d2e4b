"""Running a model: bind the arrays to a frame, and make one native call."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.format import abi
from graphkiln.format.abi import Frame
from graphkiln.format.description import Variant
from graphkiln.runtime.feed import Feed, accept, arrange, own_alone
from graphkiln.runtime.geometry import Geometry, find_geometry, shape_of
from graphkiln.runtime.host import Host
from graphkiln.runtime.native import address_of
from graphkiln.runtime.results import Recycler, cut, destinations
from graphkiln.runtime.workers import MAX_THREADS, default_threads, pool
from graphkiln.runtime.workspace import Workspace

if TYPE_CHECKING:
    from graphkiln.runtime.model import Model

_Hook = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_GEOMETRIES_KEPT = 256


class Executor:
    """Owns the arena and the variables for runs of one model. Calls from several threads take turns."""

    def __init__(self, model: Model, threads: int | None = None) -> None:
        threads = default_threads() if threads is None else threads
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
            raise OptionError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
        if not hasattr(model, "_loaded"):
            raise OptionError(f"an Executor needs a Model from compile or load, not {type(model).__name__}")
        self._threads, self._loaded, weights = int(threads), model._loaded, model._package.weights
        self._description = description = model._package.description
        self._workspace = workspace = Workspace(description, self._loaded, self._threads)
        self._host = Host(workspace) if any(v.phases or v.cells for v in description.variants) else None
        self._lock = threading.Lock()
        self._closed = False
        self._donated = [number for number, port in enumerate(description.inputs) if port.donated]
        self._defaults = {
            port.name: weights[port.default.weight].view(port.dtype.numpy).reshape(port.default.shape)
            for port in description.inputs
            if port.default
        }
        self._geometries: dict[object, Geometry] = {}
        self._recyclers = [Recycler() for _ in description.outputs]
        self._variables: dict[str, Array] = {}
        for slot, variable in enumerate(description.variables, workspace.slots.variables):
            port, initial = variable.port, weights[variable.initial]
            state = initial.copy().view(port.dtype.numpy).reshape(shape_of(port.shape, {}))
            self._variables[port.name], workspace.frame[slot] = state, address_of(state)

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
        description, workspace, host = self._description, self._workspace, self._host
        items, overridden = arrange(feed, description.inputs, self._defaults)
        inputs = [accept(item, port) for item, port in zip(items, description.inputs)]
        for number in self._donated:
            inputs[number] = own_alone(inputs, number)
        given = None if out is None else destinations(out, description.outputs, inputs)
        with self._lock:
            if self._closed:
                raise RunError("this executor is closed. Make a new one to run the model again.")
            geometry = self._prepare(inputs, overridden)
            for slot, (array, origin) in enumerate(zip(inputs, geometry.input_origins), workspace.slots.inputs):
                workspace.frame[slot] = address_of(array) - origin
            results: dict[int, Array] = {}
            for number, shape in enumerate(geometry.output_shapes):
                if shape is not None:
                    self._give_output(results, given, number, shape)
            if pool.workers < self._threads - 1:
                pool.grow(self._threads - 1, geometry.loaded.code.image)
            if host:
                host.begin(geometry.sizes, partial(self._give_output, results, given))
            status = geometry.loaded.main(workspace.address)
            if host:
                host.end()
            if status:
                raise (host and host.error) or _failure(status, geometry.loaded.variant)
            return {port.name: results[number] for number, port in enumerate(description.outputs)}

    def close(self) -> None:
        """Wait for a run in progress, and give the memory back."""
        with self._lock:
            self._closed, self._host = True, None
            self._workspace.release()
            self._recyclers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _arenas(self) -> list[Array]:
        return self._workspace.arenas

    def _observe(self, hook: Callable[[int, int], object] | None) -> None:
        """Call hook(step, 0) before each step and hook(step, 1) after it, or stop doing so."""
        with self._lock:
            self._hook = hook and _Hook(lambda step, after: (hook(step, after), 0)[1])
            self._workspace.frame[Frame.HOOK] = (self._hook and ctypes.cast(self._hook, ctypes.c_void_p).value) or 0

    def _prepare(self, inputs: list[Array], overridden: bool) -> Geometry:
        key = overridden, *[(array.shape, array.strides) for array in inputs]
        if (geometry := self._geometries.get(key)) is None:
            if len(self._geometries) >= _GEOMETRIES_KEPT:
                self._geometries.clear()
            geometry = self._geometries[key] = find_geometry(inputs, overridden, self._description, self._loaded)
        if geometry is not self._workspace.geometry:
            self._workspace.adopt(geometry)
        return geometry

    def _give_output(
        self, results: dict[int, Array], given: list[Array | None] | None, number: int, shape: tuple[int, ...]
    ) -> None:
        port = self._description.outputs[number]
        if given and (buffer := given[number]) is not None:
            results[number], address = cut(buffer, port, shape), address_of(buffer)
        else:
            size = math.prod(shape) * port.dtype.itemsize
            results[number], address = self._recyclers[number].take(shape, port.dtype.numpy, size)
        self._workspace.frame[self._workspace.slots.outputs + number] = address


def _failure(status: int, variant: Variant) -> RunError:
    if status == abi.STOPPED:
        return RunError("the run was stopped")
    number, code = divmod(status, 1 << abi.FAILURE_BITS)
    return RunError(variant.steps[number].failures[code - 1])
