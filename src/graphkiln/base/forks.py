"""Work that a fork must not cut short: the child would inherit its locks without the thread that holds them."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A lock for each piece of such work that is under way, with its thread.
_UNDER_WAY: dict[threading.Lock, int] = {}
_FORKING = threading.RLock()


@contextmanager
def no_fork() -> Iterator[None]:
    """A fork in another thread waits for the body, such as an import or a call of LLVM. Bodies may overlap."""
    me = threading.get_ident()
    with (done := threading.Lock()):
        try:
            if me in _UNDER_WAY.copy().values():
                _UNDER_WAY[done] = me
            else:
                with _FORKING:
                    _UNDER_WAY[done] = me
            yield
        finally:
            _UNDER_WAY.pop(done, None)


def _before_fork() -> None:
    _FORKING.acquire()
    for done, thread in _UNDER_WAY.copy().items():
        if thread != threading.get_ident():
            with done:
                pass


os.register_at_fork(before=_before_fork, after_in_parent=_FORKING.release, after_in_child=_FORKING.release)
