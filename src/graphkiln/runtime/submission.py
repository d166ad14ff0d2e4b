"""A run that is waiting or under way on a stream."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from numbers import Real

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError

Results = dict[str, Array]


class Submission(Future[Results]):
    """Unlike a plain Future it can be cancelled while it runs, which stops the run at its next kernel.

    For that it stays pending, as far as Future knows, until it ends.
    """

    def __init__(self) -> None:
        super().__init__()
        self._guard, self._started = threading.Lock(), False
        self._stop: Callable[[], None] | None = None

    def running(self) -> bool:
        return self._started and not self.done()

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            with self._guard:
                if self._stop:
                    self._stop()
        return cancelled

    def stop_with(self, stop: Callable[[], None] | None) -> None:
        """Say how to stop the native call that is about to start, or, with None, that it has ended."""
        with self._guard:
            self._stop = stop
            if stop and self.cancelled():
                stop()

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


def deadline_of(timeout: float | None) -> int:
    """A time-out in seconds as a time on the monotonic clock in nanoseconds, or 0 for none."""
    if timeout is None:
        return 0
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise OptionError(f"timeout= is a number of seconds, not {timeout!r}")
    return time.monotonic_ns() + int(min(timeout, 1e9) * 1e9)
