"""Threads, semaphores and signals of the system's own."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln.runtime.platform.memory import libc


class Semaphore:
    """The system's own, in memory that generated code sees too."""

    def __init__(self, address: int, count: int = 0) -> None:
        self._address = ctypes.c_void_p(address)
        libc.sem_init(self._address, 0, count)

    def post(self) -> None:
        libc.sem_post(self._address)

    def wait(self) -> bool:
        """False if a signal came first."""
        return not libc.sem_wait(self._address)


def start_thread(function: int, argument: int) -> bool:
    thread = ctypes.c_void_p()
    return not libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(function), ctypes.c_void_p(argument))


def give_way() -> None:
    os.sched_yield()


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """End the process if the body takes longer, unless the program has its own use for the alarm."""
    is_free = signal.getsignal(signal.SIGALRM) == signal.SIG_DFL and not signal.getitimer(signal.ITIMER_REAL)[0]
    if is_free:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))
    try:
        yield
    finally:
        if is_free:
            signal.setitimer(signal.ITIMER_REAL, 0)


def die_by_signal() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
