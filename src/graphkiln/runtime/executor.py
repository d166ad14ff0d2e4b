"""Running a model: bind the arrays to a frame, and make one native call."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.format import abi
from graphkiln.format.abi import Frame
from graphkiln.runtime.allocators import Allocator, CachingAllocator
from graphkiln.runtime.feed import Feed, Intake
from graphkiln.runtime.geometry import Geometry, find_geometry
from graphkiln.runtime.host import Host
from graphkiln.runtime.native import address_of
from graphkiln.runtime.results import Destinations, Outlet
from graphkiln.runtime.session import Session
from graphkiln.runtime.streams import Stream, StreamPool
from graphkiln.runtime.submission import Results, Submission, deadline_of, held_by, timed_out
from graphkiln.runtime.workers import MAX_THREADS, default_threads, pool
from graphkiln.runtime.workspace import Workspace

if TYPE_CHECKING:
    from graphkiln.runtime.model import Model, ModelDescription
    from graphkiln.runtime.subscribers.events import Subscriber

Out = Mapping[str, Array] | Sequence[Array | None] | None
_GEOMETRIES_KEPT = 256
_DEADLINE, _SIGNALS = int(Frame.DEADLINE), int(Frame.SIGNALS)


class Executor:
    """Owns the memory for runs of one model. Calls from several threads take turns."""

    def __init__(
        self,
        model: Model,
        threads: int | None = None,
        *,
        session: Session | None = None,
        stream: Stream | None = None,
        stream_pool: StreamPool | None = None,
        allocator: Allocator | None = None,
        subscribers: Iterable[Subscriber] = (),
    ) -> None:
        threads = default_threads() if threads is None else threads
        _check_arguments(model, threads, session, stream, stream_pool, allocator)
        if not isinstance(subscribers, Iterable):
            raise OptionError(f"subscribers= takes a list of gk.Subscriber, not {type(subscribers).__name__}")
        self._subscribers: dict[int, Subscriber] = {}
        for subscriber in subscribers:
            self.subscribe(subscriber)
        self._threads, self._loaded, weights = int(threads), model._loaded, model._package.weights
        self._description = description = model._package.description
        self._public, self._stream_pool = model.description, stream_pool
        self._stream, self._joins_stream = stream or Stream(), stream is not None
        self._cache = CachingAllocator(2 * len(description.outputs) + 2)
        allocator = self._cache if allocator is None else allocator
        self._intake, self._outlet = (
            Intake(description, weights),
            Outlet(description, allocator, allocator is self._cache),
        )
        self._workspace = workspace = Workspace(description, self._loaded, self._threads, allocator)
        self._host = Host(workspace) if any(v.phases or v.cells for v in description.variants) else None
        self._geometries: dict[object, Geometry] = {}
        self._session, self._owns_session = session or Session(), session is None
        self._variables = self._session._init(description.variables, weights)
        for slot, state in enumerate(self._variables, workspace.slots.variables):
            workspace.frame[slot] = address_of(state)
        # The frame has only their addresses, and the model may go first.
        self._weights = weights
        self._runs, self._closing, self._closed = 0, False, False
        self._renew()
        _EXECUTORS.add(self)

    def _renew(self) -> None:
        """Forget other threads and what they had begun, as the child of a fork must."""
        self._lock, self._busy = threading.RLock(), False
        self._in_flight: dict[Submission, Stream] = {}
        self._main_thread = threading.main_thread().ident
        self._workspace.reset()

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def description(self) -> ModelDescription:
        return self._public

    @property
    def runs(self) -> int:
        """How many runs have given a result."""
        return self._runs

    @property
    def stream(self) -> Stream:
        """The stream that `submit` uses unless it is given another."""
        return self._stream

    @property
    def variables(self) -> dict[str, Array]:
        """A copy of the current value of each of the model's variables, by name."""
        with self._lock, self._session._lock:
            self._check_open()
            return {v.port.name: state.copy() for v, state in zip(self._description.variables, self._variables)}

    def run(self, feed: Feed, out: Out = None, timeout: float | None = None) -> Results:
        """Run once. The results belong to the caller: no later run changes them, unless it is given them as `out`."""
        if self._joins_stream and not self._stream._is_current():
            return self._submit(feed, out, timeout, self._stream).await_or_stop(timeout)
        inputs, overridden = self._intake.take(feed)
        given = None if out is None else self._outlet.destinations(out, inputs)
        return self._run(inputs, overridden, given, 0 if timeout is None else deadline_of(timeout), None)

    def submit(
        self, feed: Feed, out: Out = None, timeout: float | None = None, *, stream: Stream | None = None
    ) -> Future[Results]:
        """Queue a run on a stream. It reads the arrays where they lie, so leave them unchanged until it is done."""
        if not isinstance(stream := self._stream if stream is None else stream, Stream):
            raise OptionError(f"stream= takes a gk.Stream, not {type(stream).__name__}")
        return self._submit(feed, out, timeout, stream)

    def _submit(self, feed: Feed, out: Out, timeout: float | None, stream: Stream) -> Submission:
        if self._closing:
            raise RunError(_CLOSED)
        inputs, overridden = self._intake.take(feed)
        given, deadline = None if out is None else self._outlet.destinations(out, inputs), deadline_of(timeout)
        future = Submission()
        self._in_flight[future] = stream
        future.add_done_callback(partial(_forget, self._in_flight))
        stream._enqueue(partial(future.carry_out, partial(self._run, inputs, overridden, given, deadline, future)))
        return future

    def subscribe(self, subscriber: Subscriber) -> None:
        """Tell it about every run that starts from now on. Subscribers are called in the order in which they came."""
        from graphkiln.runtime.subscribers.events import Subscriber

        if not isinstance(subscriber, Subscriber):
            raise OptionError(f"a subscriber must be an instance of gk.Subscriber, not {subscriber!r}")
        self._subscribers[id(subscriber)] = subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        """A run that is under way still tells it the rest."""
        if self._subscribers.pop(id(subscriber), None) is None:
            raise OptionError(f"{subscriber!r} is not subscribed to this executor")

    def close(self) -> None:
        """Wait for the work in flight, then deinit: give back the memory, and variables that no session shares."""
        self._closing = True
        for future, stream in self._in_flight.copy().items():
            if not stream._is_current():
                future.settle()
        with self._lock:
            self._closed = True
            # From inside a run, as in a signal handler, the memory must stay until the executor itself goes.
            if not self._busy:
                self._host, self._variables, self._geometries, self._weights = None, [], {}, ()
                self._workspace.release()
                self._cache.clear()
                if self._owns_session:
                    self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is KeyboardInterrupt:
            for future in reversed(self._in_flight.copy()):
                future.cancel()
        self.close()

    @property
    def _arenas(self) -> list[Array]:
        return self._workspace.arenas

    def _check_open(self) -> None:
        if self._closed:
            raise RunError(_CLOSED)
        self._session._check_open()

    def _run(
        self, inputs: list[Array], overridden: bool, given: Destinations, deadline: int, future: Submission | None
    ) -> Results:
        with held_by(self._lock, deadline) if deadline else self._lock:
            if self._busy:
                raise RunError("an executor cannot be run from inside its own run")
            try:
                self._busy = True
                if self._variables:
                    with held_by(self._session._lock, deadline) if deadline else self._session._lock:
                        return self._call(inputs, overridden, given, deadline, future)
                return self._call(inputs, overridden, given, deadline, future)
            finally:
                self._busy = False

    def _call(
        self, inputs: list[Array], overridden: bool, given: Destinations, deadline: int, future: Submission | None
    ) -> Results:
        self._check_open()
        workspace, host, frame = self._workspace, self._host, self._workspace.frame
        key = overridden, self._intake.key(inputs)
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
            self._call_watched(geometry, inputs, results, given, deadline, future)
            status = 0
        elif host or future or deadline or self._stream_pool:
            status = self._call_attended(geometry, partial(self._give_output, results, given), deadline, future)
        else:
            status = geometry.loaded.main(workspace.address)
        if status:
            raise self._failure(status, geometry)
        self._runs += 1
        return dict(zip(self._outlet.names, results))

    def _call_watched(
        self,
        geometry: Geometry,
        inputs: list[Array],
        results: list[Any],
        given: Destinations,
        deadline: int,
        future: Submission | None,
    ) -> None:
        from graphkiln.runtime.subscribers.memory import RunMemory
        from graphkiln.runtime.subscribers.watch import watch

        def run() -> None:
            if status := self._call_attended(geometry, partial(self._give_output, results, given), deadline, future):
                raise self._failure(status, geometry)

        named = {port.name: array for port, array in zip(self._description.inputs, inputs)}
        memory = RunMemory(named, results, self._arenas, (*self._variables, *self._weights))
        watch(run, list(self._subscribers.values()), self._workspace, self._host, memory)

    def _call_attended(
        self, geometry: Geometry, give: Callable[[int, tuple[int, ...]], None], deadline: int, future: Submission | None
    ) -> int:
        """The native call, for a run that Python has a part in."""
        workspace, loaded = self._workspace, geometry.loaded
        if deadline and time.monotonic_ns() >= deadline:
            return abi.TIMED_OUT
        try:
            if self._host:
                self._host.begin(geometry.sizes, give)
            if future and not future.begin_call(workspace.stop):
                return abi.STOPPED
            if not self._stream_pool or not (guests := min(loaded.variant.streams, self._threads) - 1):
                return loaded.main(workspace.address)
            workspace.reset(guests, keep_status=True)
            assist = partial(loaded.code.function("assist", 1), workspace.address)
            with self._stream_pool._lend(guests, assist, workspace.stop):
                return loaded.main(workspace.address)
        finally:
            if future:
                future.end_call()
            if self._host:
                self._host.end()
            workspace.frame[Frame.STATUS] = workspace.frame[Frame.GUESTS] = 0

    def _give_output(self, results: list[Any], given: Destinations, number: int, shape: tuple[int, ...]) -> None:
        results[number] = result = self._outlet.result(given, number, shape)
        self._workspace.frame[self._workspace.slots.outputs + number] = address_of(result)

    def _failure(self, status: int, geometry: Geometry) -> BaseException:
        self._workspace.raise_signal()
        if self._host and (error := self._host.take_error()):
            return error
        if status == abi.TIMED_OUT:
            return timed_out()
        if status == abi.STOPPED:
            return RunError("the run was stopped")
        number, code = divmod(status, 1 << abi.FAILURE_BITS)
        return RunError(geometry.loaded.variant.steps[number].failures[code - 1])


_CLOSED = "this executor is closed. Make a new one to run the model again."


def _forget(in_flight: dict[Any, Stream], future: Future[Results]) -> None:
    in_flight.pop(future, None)


def _check_arguments(model: Any, threads: Any, session: Any, stream: Any, stream_pool: Any, allocator: Any) -> None:
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise OptionError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    if not hasattr(model, "_loaded"):
        raise OptionError(f"an Executor needs a Model from compile or load, not {type(model).__name__}")
    given = {"session": (session, Session), "stream": (stream, Stream), "stream_pool": (stream_pool, StreamPool)}
    for name, (value, kind) in given.items():
        if value is not None and not isinstance(value, kind):
            raise OptionError(f"{name}= takes a gk.{kind.__name__}, not {type(value).__name__}")
    if allocator is not None and not all(callable(getattr(allocator, name, None)) for name in ("allocate", "free")):
        raise OptionError("allocator= takes an object with the methods allocate(size, alignment) and free(block)")


def _renew_all() -> None:
    for executor in _EXECUTORS:
        executor._renew()


_EXECUTORS: weakref.WeakSet[Executor] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_all)
