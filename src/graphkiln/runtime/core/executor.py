"""The life cycle of a model in use, and the order in which its runs take their turns."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Never, Self

import numpy as np

from graphkiln.base import limits
from graphkiln.base.calls import check_keywords, explain_calls
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.base.files import local_path
from graphkiln.format.description import Package
from graphkiln.format.file import FilePath
from graphkiln.format.weights import WeightStore
from graphkiln.runtime.core.allocators import Allocator
from graphkiln.runtime.core.deadlines import deadline_of, held_by
from graphkiln.runtime.core.feed import Feed
from graphkiln.runtime.core.results import Destinations, Results
from graphkiln.runtime.core.runner import Loop, Runner
from graphkiln.runtime.core.session import Session
from graphkiln.runtime.core.streams import Stream, StreamPool
from graphkiln.runtime.core.turn import Turn
from graphkiln.runtime.core.variables import accept_values, first_values, with_first_values
from graphkiln.runtime.core.workers import default_threads

if TYPE_CHECKING:
    from concurrent.futures import Future

    from graphkiln.runtime.core.model import Model, ModelDescription
    from graphkiln.runtime.core.submission import Submission
    from graphkiln.runtime.subscribers.events import Subscriber
    from graphkiln.runtime.training.progress import Progress

Out = Mapping[str, Array] | Sequence[Array | None] | None


@explain_calls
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
        communicator: Any = None,
    ) -> None:
        _check_arguments(model, 1 if threads is None else threads, session, stream, stream_pool, allocator)
        if not isinstance(subscribers, Iterable):
            raise OptionError(f"subscribers= takes a list of gk.Subscriber, not {type(subscribers).__name__}")
        self._subscribers: dict[int, Subscriber] = {}
        for subscriber in subscribers:
            self.subscribe(subscriber)
        self._package, self._ranks = model._package, None
        is_parallel = any(variant.collectives for variant in self._package.description.variants)
        if is_parallel or communicator is not None:
            from graphkiln.runtime.training.ranks import join

            self._ranks = join(self, communicator, model._package.description, model._variants[0])
        if threads is None:
            threads = self._ranks.cores if self._ranks else default_threads()
        self._threads, self._description = int(threads), model.description
        self._stream, self._joins_stream = stream or Stream(), stream is not None
        self._session, self._owns_session = session or Session(), session is None
        self._store = store = self._session._store
        with store.turn:
            self._state = state = store.join(model._package)
        self._runner = Runner(
            model, self._threads, store, state, stream_pool, allocator, self._subscribers, self._ranks
        )
        self._runs, self._closing, self._closed = 0, False, False
        self._renew()
        _EXECUTORS.add(self)
        if is_parallel:
            self.broadcast()

    def _renew(self) -> None:
        """Forget other threads and what they had begun, as the child of a fork must."""
        self._lock: threading.RLock | Turn = self._store.turn if self._state else threading.RLock()
        self._busy = False
        self._in_flight: dict[Submission, Stream] = {}
        self._runner.renew()

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def description(self) -> ModelDescription:
        return self._description

    @property
    def runs(self) -> int:
        """How many runs have given a result."""
        return self._runs

    @property
    def stream(self) -> Stream:
        """The stream that `submit` uses unless it is given another."""
        return self._stream

    @property
    def rank(self) -> int:
        """This process's number among those of a data-parallel job."""
        return self._ranks.rank if self._ranks else 0

    @property
    def ranks(self) -> int:
        return self._ranks.size if self._ranks else 1

    @property
    def variables(self) -> Mapping[str, Array]:
        """A copy of the current value of each of the model's variables, by name. Reading one copies just that one."""
        with self._holding():
            return self._store.snapshot(self._state)

    def reset(self) -> None:
        """Run init again: give every variable its first value."""
        with self._holding():
            self._store.write(first_values(self._package.description.variables, self._package))

    @explain_calls
    def assign(self, values: Mapping[str, Any]) -> None:
        """Set some variables, or none if any value does not fit. Values are converted as a feed's are."""
        with self._holding():
            self._store.write(accept_values(values, self._state))

    @explain_calls
    def save_checkpoint(self, path: FilePath, *, weights_only: bool = False) -> None:
        """Write the variables as safetensors, atomically. Of several ranks only the first writes, and none waits."""
        from graphkiln.runtime.training.checkpoint import write_checkpoint

        path = local_path(path, "the path of a checkpoint")
        with self._holding(), self._store.reading(self._state) as state:
            if self.rank == 0:
                write_checkpoint(path, state, self._package.description.variables, weights_only)

    @explain_calls
    def load_checkpoint(self, path: FilePath, *, partial: bool = False) -> None:
        """Set all variables from a safetensors file, or none. With `partial`, those that it lacks keep their values."""
        from graphkiln.runtime.training.checkpoint import read_checkpoint

        path = local_path(path, "the path of a checkpoint")
        with self._holding():
            self._store.write(read_checkpoint(path, self._package.description.variables, partial))

    def broadcast(self) -> None:
        """Copy rank 0's variables to the other ranks. Every rank must call it."""
        with self._holding():
            if self._ranks:
                self._store.before_change()
                owners = (v.port.name for v in self._package.description.variables if not v.same_as)
                self._ranks.broadcast([self._state[name] for name in owners])

    @contextmanager
    def _holding(self) -> Iterator[None]:
        with self._turn(), limits.needing_memory("read or change the variables"):
            self._check_open()
            yield

    @contextmanager
    def _as_trained(self) -> Iterator[Package]:
        """The model with the variables' current values as its first ones."""
        with self._holding(), self._store.reading(self._state) as state:
            yield with_first_values(self._package, state)

    def run(self, feed: Feed, out: Out = None, timeout: float | None = None, **unknown: Never) -> Results:
        """Run once. The results belong to the caller: no later run changes them, unless it is given them as `out`."""
        if unknown:  # `explain_calls` would add a call to every run
            check_keywords(Executor.run, unknown)
        if self._joins_stream and not self._stream._is_current():
            return self._submit(feed, out, timeout, self._stream).await_or_stop(timeout)
        inputs, overridden = self._runner.intake.take(feed)
        given = None if out is None else self._runner.outlet.destinations(out, inputs)
        return self._run(inputs, overridden, given, 0 if timeout is None else deadline_of(timeout), None)

    @explain_calls
    def submit(
        self, feed: Feed, out: Out = None, timeout: float | None = None, *, stream: Stream | None = None
    ) -> Future[Results]:
        """Queue a run on a stream. It reads the arrays where they lie, so leave them unchanged until it is done."""
        if not isinstance(stream := self._stream if stream is None else stream, Stream):
            raise OptionError(f"stream= takes a gk.Stream, not {type(stream).__name__}")
        return self._submit(feed, out, timeout, stream)

    def _submit(self, feed: Feed, out: Out, timeout: float | None, stream: Stream) -> Submission:
        from graphkiln.runtime.core.submission import Submission  # it brings in logging, which would slow every start

        if self._closing:
            raise RunError(_CLOSED)
        inputs, overridden = self._runner.intake.take(feed)
        given, deadline = None if out is None else self._runner.outlet.destinations(out, inputs), deadline_of(timeout)
        future = Submission()
        self._in_flight[future] = stream
        future.add_done_callback(partial(_forget, self._in_flight))
        try:
            stream._enqueue(partial(future.carry_out, partial(self._run, inputs, overridden, given, deadline, future)))
        except RunError:
            del self._in_flight[future]  # or `close` would wait for it
            raise
        return future

    @explain_calls
    def fit(
        self,
        data: Iterable[Feed],
        *,
        iterations_per_loop: int = 100,
        steps: int | None = None,
        capacity: int = 4,
        progress: Callable[[Progress], object] | bool | None = None,
    ) -> Array:
        """Run a step on each feed, many for one native call, and give their first outputs. See docs/training.md."""
        from graphkiln.runtime.training.fit import fit

        return fit(self, data, iterations_per_loop, steps, capacity, progress)

    @explain_calls
    def subscribe(self, subscriber: Subscriber) -> None:
        """Tell it about every run that starts from now on. Subscribers are called in the order in which they came."""
        from graphkiln.runtime.subscribers.events import Subscriber

        if not isinstance(subscriber, Subscriber):
            raise OptionError(f"a subscriber must be an instance of gk.Subscriber, not {subscriber!r}")
        self._subscribers[id(subscriber)] = subscriber

    @explain_calls
    def unsubscribe(self, subscriber: Subscriber) -> None:
        """A run that is under way still tells it the rest."""
        if self._subscribers.pop(id(subscriber), None) is None:
            raise OptionError(f"{subscriber!r} is not subscribed to this executor")

    def close(self) -> None:
        """Wait for the work in flight, then deinit: give back the memory, and variables that no session shares."""
        if self._is_guest():
            self._closing = self._closed = True
            return
        self._closing = True
        for future, stream in self._in_flight.copy().items():
            if not stream._is_current():
                future.settle()
        with self._lock:
            self._closed = True
            # From inside a run, as in a signal handler, the memory must stay until the executor itself goes.
            if not self._busy:
                self._runner.release()
                self._state, self._package = {}, replace(self._package, weights=WeightStore())
                if self._ranks:
                    self._ranks.leave()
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
        return self._runner.workspace.arenas

    def _is_guest(self) -> bool:
        """Whether this thread works for another's run, and so would wait for its own end if it took the lock."""
        if threading.get_ident() not in self._runner.workspace.calling_back:
            return False
        if is_caller := self._lock.acquire(blocking=False):
            self._lock.release()
        return not is_caller

    def _turn(self) -> threading.RLock | Turn:
        if self._is_guest():
            raise RunError("a subscriber that a worker calls cannot use the executor from inside its own run")
        return self._lock

    def _check_open(self) -> None:
        if self._closed:
            raise RunError(_CLOSED)
        self._store.check_open()

    def _run(
        self,
        inputs: list[Array],
        overridden: bool,
        given: Destinations,
        deadline: int,
        future: Submission | None,
        loop: Loop | None = None,
    ) -> Results:
        lock = self._turn() if self._busy else self._lock
        with held_by(lock, deadline) if deadline else lock:
            if self._busy:
                raise RunError("an executor cannot be run from inside its own run")
            try:
                self._busy = True
                self._check_open()
                results = self._runner.run(inputs, overridden, given, deadline, future, loop)
                self._runs += 1
                return results
            except MemoryError as error:
                raise limits.no_memory("run the model", error) from None
            finally:
                self._busy = False


_CLOSED = "this executor is closed. Make a new one to run the model again."


def _forget(in_flight: dict[Any, Stream], future: Future[Results]) -> None:
    in_flight.pop(future, None)


def _check_arguments(model: Any, threads: Any, session: Any, stream: Any, stream_pool: Any, allocator: Any) -> None:
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= limits.THREADS:
        raise OptionError(f"threads must be a whole number from 1 to {limits.THREADS}, not {threads!r}")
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
