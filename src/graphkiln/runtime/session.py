"""Variables, which outlive runs and executors."""

import os
import threading
import weakref
from collections.abc import Sequence

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.format.description import Variable
from graphkiln.runtime.geometry import shape_of
from graphkiln.runtime.native import allocate


class Session:
    """Owns variables by name. The executors that share it see the same ones, and take turns to run."""

    def __init__(self) -> None:
        self._lock, self._closed = threading.RLock(), False
        self._state: dict[str, Array] = {}
        _SESSIONS.add(self)

    @property
    def variables(self) -> dict[str, Array]:
        """A copy of each variable's current value, by name."""
        with self._lock:
            self._check_open()
            return {name: state.copy() for name, state in self._state.items()}

    def close(self) -> None:
        """Wait for a run in progress, and drop the variables."""
        with self._lock:
            self._closed, self._state = True, {}

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("this session is closed, and its variables are gone")

    def _init(self, variables: Sequence[Variable], weights: Sequence[Array]) -> list[Array]:
        """A model's init: give each variable that is new to this session its first value."""
        with self._lock:
            self._check_open()
            firsts = {
                v.port.name: weights[v.initial].view(v.port.dtype.numpy).reshape(shape_of(v.port.shape, {}))
                for v in variables
            }
            for name, first in firsts.items():
                if (have := self._state.get(name, first)).dtype != first.dtype or have.shape != first.shape:
                    raise OptionError(
                        f"variable {name!r} is {have.dtype}{list(have.shape)} in this session, and the model needs "
                        f"{first.dtype}{list(first.shape)}. Give the model a session of its own."
                    )
            for name, first in firsts.items():
                if name not in self._state:
                    state = allocate(first.nbytes).view(first.dtype).reshape(first.shape)
                    state[...] = first
                    self._state[name] = state
            return [self._state[name] for name in firsts]


def _renew_locks() -> None:
    for session in _SESSIONS:
        session._lock = threading.RLock()


# Another thread may have held a lock at the moment of a fork.
_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
