"""A run that is waiting or under way on a stream."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import contextmanager, suppress
from numbers import Real

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunTimeoutError

Results = dict[str, Array]


class Submission(Future[Results]):
    """Unlike a plain Future it can be cancelled while it runs, which stops the run at its next kernel.

    For that it stays pending, as far as Future knows, until it ends.
    """

    def __init__(self) -> None:
        super().__init__()
        self._guard, self._started = threading.Condition(), False
        self._stop: Callable[[], None] | None = None
        # First, because a later callback may wait for the executor.
        self.add_done_callback(Submission._halt)  # type: ignore[arg-type]

    def running(self) -> bool:
        return self._started and not self.done()

    def _halt(self) -> None:
        with self._guard:
            if self._stop:
                self._stop()

    def begin_call(self, stop: Callable[[], None]) -> bool:
        """Say how to stop the native call that is about to start, and learn whether it is still wanted."""
        with self._guard:
            self._stop = stop
            return not self.cancelled()

    def end_call(self) -> None:
        with self._guard:
            self._stop = None
            self._guard.notify_all()

    def settle(self) -> None:
        """Block until it has a result or an error, or is cancelled."""
        with suppress(CancelledError):
            self.exception()

    def await_or_stop(self, timeout: float | None) -> Results:
        """The result. However the wait ends, the run no longer touches the caller's arrays by then."""
        try:
            return self.result(None if timeout is None else min(float(timeout), threading.TIMEOUT_MAX))
        except TimeoutError:
            if self.done() and not self.cancelled():
                return self.result()
            raise timed_out() from None
        finally:
            self.cancel()
            with self._guard:
                self._guard.wait_for(lambda: self._stop is None)

    def carry_out(self, run: Callable[[], Results]) -> None:
        self._started = True
        with suppress(InvalidStateError):
            try:
                results = {} if self.cancelled() else run()
            except BaseException as error:
                self.set_exception(error)
            else:
                self.set_result(results)
        if self.cancelled():
            self.set_running_or_notify_cancel()


def timed_out() -> RunTimeoutError:
    return RunTimeoutError("the run passed its time-out, and was stopped")


@contextmanager
def held_by(lock: threading.RLock, deadline: int) -> Iterator[None]:
    """Hold a lock, unless the deadline comes first."""
    if not lock.acquire(timeout=max(deadline - time.monotonic_ns(), 0) / 1e9):
        raise timed_out()
    try:
        yield
    finally:
        lock.release()


def deadline_of(timeout: float | None) -> int:
    """A time-out in seconds as a time on the monotonic clock in nanoseconds, or 0 for none."""
    if timeout is None:
        return 0
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise OptionError(f"timeout= is a number of seconds, not {timeout!r}")
    return time.monotonic_ns() + int(min(timeout, 1e9) * 1e9)
