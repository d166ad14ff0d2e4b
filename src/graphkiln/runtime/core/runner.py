"""One run of a model: bind the arrays to a frame, and make one native call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.format import abi
from graphkiln.format.abi import Frame, Gate
from graphkiln.format.weights import WeightStore
from graphkiln.runtime.core.allocators import Allocator, CachingAllocator
from graphkiln.runtime.core.deadlines import timed_out
from graphkiln.runtime.core.feed import Intake
from graphkiln.runtime.core.host import Host
from graphkiln.runtime.core.results import Destinations, Outlet, Results
from graphkiln.runtime.core.session import Store
from graphkiln.runtime.core.shape_plan import Geometry, find_geometry
from graphkiln.runtime.core.streams import StreamPool
from graphkiln.runtime.core.workers import pool
from graphkiln.runtime.core.workspace import Workspace
from graphkiln.runtime.platform.native import address_of

if TYPE_CHECKING:
    from graphkiln.runtime.core.model import Model
    from graphkiln.runtime.core.submission import Submission
    from graphkiln.runtime.subscribers.events import Subscriber
    from graphkiln.runtime.training.ranks import Ranks

# Stands in for `main` while `fit` runs: loop(loaded, frame, what to call before each further step, once=False).
Loop = Callable[..., int]
_GEOMETRIES_KEPT = 256
_DEADLINE, _SIGNALS = int(Frame.DEADLINE), int(Frame.SIGNALS)


class Runner:
    """The memory for runs of one model. Its executor sees to it that they come one at a time."""

    def __init__(
        self,
        model: Model,
        threads: int,
        store: Store,
        variables: Mapping[str, Array],
        stream_pool: StreamPool | None,
        allocator: Allocator | None,
        subscribers: Mapping[int, Subscriber],
        ranks: Ranks | None = None,
    ) -> None:
        self._threads, self._stream_pool, self._subscribers = threads, stream_pool, subscribers
        # The frame has only the addresses of these, and the model may go first.
        self._loaded, self._weights, self._variables = model._loaded, model._package.weights, variables
        self._store = store
        self._description = description = model._package.description
        self._cache = CachingAllocator(2 * len(description.outputs) + 2)
        allocator = self._cache if allocator is None else allocator
        self.intake = Intake(description, self._weights)
        self.outlet = Outlet(description, allocator, self._cache)
        self.workspace = workspace = Workspace(description, self._loaded, threads, allocator)
        needs_host = any(v.phases or v.cells or v.collectives for v in description.variants)
        self._host = Host(workspace, ranks) if needs_host else None
        self._geometries: dict[object, Geometry] = {}
        for slot, state in enumerate(variables.values(), workspace.slots.variables):
            workspace.frame[slot] = address_of(state)
        workspace.frame[Frame.RANK] = ranks.rank if ranks else 0

    def renew(self) -> None:
        """Start from a clean frame, and note which thread sees to signals. A fork may change both."""
        self._main_thread = threading.main_thread().ident
        self.workspace.reset()

    def release(self) -> None:
        self._host, self._variables, self._geometries, self._weights = None, {}, {}, WeightStore()
        self.workspace.release()
        self._cache.clear()

    def run(
        self,
        inputs: list[Array],
        overridden: bool,
        given: Destinations,
        deadline: int,
        future: Submission | None,
        loop: Loop | None = None,
    ) -> Results:
        workspace, host, frame = self.workspace, self._host, self.workspace.frame
        key = overridden, self.intake.key(inputs)
        if (geometry := self._geometries.get(key)) is None:
            if len(self._geometries) >= _GEOMETRIES_KEPT:
                self._geometries.clear()
            geometry = self._geometries[key] = find_geometry(inputs, overridden, self._description, self._loaded)
        if geometry is not workspace.geometry:
            workspace.adopt(geometry)
        slot = workspace.slots.inputs
        for array, origin in zip(inputs, geometry.input_origins):
            frame[slot] = address_of(array) - origin
            slot += 1
        results: list[Any] = [None] * len(geometry.output_shapes)
        for number, shape in enumerate(geometry.output_shapes):
            if shape is not None:
                self._give_output(results, given, number, shape)
        if pool.workers < self._threads - 1:
            pool.grow(self._threads - 1, geometry.loaded.code.image)
        frame[_DEADLINE], frame[_SIGNALS] = deadline, threading.get_ident() == self._main_thread
        if self._subscribers:
            self._call_watched(geometry, inputs, results, given, deadline, future, loop and partial(loop, once=True))
        elif host or future or deadline or self._stream_pool or self._variables:
            self._call_whole(geometry, partial(self._give_output, results, given), deadline, future, loop)
        elif status := geometry.loaded.main(workspace.address):
            raise self._failure(status, geometry)
        return dict(zip(self.outlet.names, results))

    def _call_watched(
        self,
        geometry: Geometry,
        inputs: list[Array],
        results: list[Any],
        given: Destinations,
        deadline: int,
        future: Submission | None,
        loop: Loop | None,
    ) -> None:
        from graphkiln.runtime.subscribers.memory import RunMemory
        from graphkiln.runtime.subscribers.watch import watch

        run = partial(self._call_whole, geometry, partial(self._give_output, results, given), deadline, future, loop)
        named = {port.name: array for port, array in zip(self._description.inputs, inputs)}
        weights = self._weights.fetch(geometry.loaded.variant.weights)
        memory = RunMemory(named, results, self.workspace.arenas, (*self._variables.values(), *weights))
        watch(run, list(self._subscribers.values()), self.workspace, self._host, memory)

    def _call_whole(
        self,
        geometry: Geometry,
        give: Callable[[int, tuple[int, ...]], None],
        deadline: int,
        future: Submission | None,
        loop: Loop | None,
    ) -> None:
        """A call that changes all of its variables or none."""
        frame, writes = self.workspace.frame, geometry.loaded.variant.writes
        frame[Frame.GATE] = Gate.OPEN
        if writes == "freely":
            frame[_SIGNALS] = 0

        def is_writing() -> bool:
            return writes == "freely" or frame[Frame.GATE] == Gate.COMMITTED

        # A subscriber can stop a run even after its commit.
        may_tear = (
            frame[Frame.HOOK]
            if writes == "committed"
            else writes == "freely" and (frame[Frame.HOOK] or deadline or future)
        )
        guard = self._store.running(self._variables, None if writes == "never" else is_writing, bool(may_tear))
        with guard if self._variables else nullcontext():
            if status := self._call_attended(geometry, give, deadline, future, loop):
                raise self._failure(status, geometry)

    def _call_attended(
        self,
        geometry: Geometry,
        give: Callable[[int, tuple[int, ...]], None],
        deadline: int,
        future: Submission | None,
        loop: Loop | None,
    ) -> int:
        """The native call, for a run that Python has a part in."""
        workspace, loaded = self.workspace, geometry.loaded
        if deadline and time.monotonic_ns() >= deadline:
            return abi.TIMED_OUT
        status = abi.STOPPED
        try:
            if begin := self._host and partial(self._host.begin, geometry.sizes, give):
                begin()
            if future and not future.begin_call(partial(workspace.stop, loaded)):
                return status
            if not self._stream_pool or not (guests := min(loaded.variant.streams, self._threads) - 1):
                status = loop(loaded, workspace.address, begin) if loop else loaded.main(workspace.address)
                return status
            workspace.reset(guests, keep_status=True)
            assist = partial(loaded.code.function("assist", 1), workspace.address)
            with self._stream_pool._lend(guests, assist, workspace.abort):
                status = loop(loaded, workspace.address, begin, once=True) if loop else loaded.main(workspace.address)
                return status
        finally:
            if future:
                future.end_call(has_written=not status and loaded.variant.writes != "never")
            if self._host:
                self._host.end()
            workspace.frame[Frame.STATUS] = workspace.frame[Frame.GUESTS] = 0

    def _give_output(self, results: list[Any], given: Destinations, number: int, shape: tuple[int, ...]) -> None:
        results[number] = result = self.outlet.result(given, number, shape)
        self.workspace.frame[self.workspace.slots.outputs + number] = address_of(result)

    def _failure(self, status: int, geometry: Geometry) -> BaseException:
        if self._host:
            self._host.fail()
        self.workspace.raise_signal()
        if status == abi.TIMED_OUT:
            return timed_out()
        if status == abi.STOPPED:
            return RunError("the run was stopped")
        number, code = divmod(status, 1 << abi.FAILURE_BITS)
        return RunError(geometry.loaded.variant.steps[number].failures[code - 1])
