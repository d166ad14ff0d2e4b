"""The native worker threads of the process, which all executors share.

They last as long as the process, so the memory and the code that they use are
never given back.
"""

import ctypes
import os
import threading

from graphkiln.base import limits
from graphkiln.format import abi
from graphkiln.format.description import Image
from graphkiln.runtime.platform.native import libc, map_code, map_pages
from graphkiln.runtime.platform.quota import cpu_quota

# After a run each worker spins this long for the next, and all of them together no longer than the budget.
_SPIN_NANOSECONDS, _SPIN_BUDGET = 300_000, 1_000_000


def default_threads(root: str = "/") -> int:
    """The cores that the process may use. Part of a core gets no thread, which would have all of them throttled."""
    return max(int(min(len(os.sched_getaffinity(0)), cpu_quota(root), limits.THREADS)), 1)


class _Pool:
    def __init__(self) -> None:
        words = abi.Pool.MAILBOXES + limits.THREADS * abi.LINE
        self.address = map_pages(8 * words)
        self._words = (ctypes.c_int64 * words).from_address(self.address)
        self._entry = 0
        for number, name in enumerate(abi.IMPORTS):
            library = ctypes.pythonapi if name.startswith("Py") else libc
            self._words[abi.Pool.IMPORTS + number] = ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._lock = threading.Lock()
        self._words[abi.Pool.WORKERS] = self.workers = 0

    def grow(self, workers: int, image: Image) -> None:
        """Start workers up to this number. If the system refuses a thread, runs finish with those that there are."""
        with self._lock:
            # Every image holds the same worker loop.
            self._entry = self._entry or map_code(image) + image.entries["worker"]
            while self.workers < workers and self._start(abi.Pool.MAILBOXES + self.workers * abi.LINE):
                self.workers += 1
                self._words[abi.Pool.SPIN_NANOSECONDS] = min(_SPIN_NANOSECONDS, _SPIN_BUDGET // self.workers)
                self._words[abi.Pool.WORKERS] = self.workers

    def _start(self, mailbox: int) -> bool:
        self._words[mailbox + abi.Mailbox.STATE] = abi.IDLE
        self._words[mailbox + abi.Mailbox.POOL] = self.address
        libc.sem_init(ctypes.c_void_p(self.address + 8 * (mailbox + abi.Mailbox.SEMAPHORE)), 0, 0)
        thread, argument = ctypes.c_void_p(), ctypes.c_void_p(self.address + 8 * mailbox)
        return not libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(self._entry), argument)


pool = _Pool()
