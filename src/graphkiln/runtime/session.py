"""Variables, which outlive runs and executors."""

import math
import os
import threading
import weakref
from collections.abc import Mapping

from graphkiln.base.calls import explain_calls
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.format.description import Package
from graphkiln.runtime.geometry import shape_of
from graphkiln.runtime.native import allocate
from graphkiln.runtime.variables import Snapshot, initialise


@explain_calls
class Session:
    """Owns variables by name. The executors that share it see the same ones, and take turns to run."""

    def __init__(self) -> None:
        self._lock, self._closed = threading.RLock(), False
        self._state: dict[str, Array] = {}
        self._snapshots = weakref.WeakValueDictionary[int, Snapshot]()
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

    def _snapshot(self, state: Mapping[str, Array]) -> Snapshot:
        snapshot = Snapshot(state, self._lock)
        self._snapshots[id(snapshot)] = snapshot
        return snapshot

    def _before_change(self) -> None:
        """Whoever is about to change variables holds the lock and calls this."""
        if self._snapshots:
            # One that runs out of memory stays listed, so that no change reaches it.
            for key, snapshot in list(self._snapshots.items()):
                snapshot.detach()
                del self._snapshots[key]

    def _init(self, package: Package) -> dict[str, Array]:
        """A model's init: give each variable that is new to this session its first value."""
        with self._lock:
            self._check_open()
            types = {
                v.port.name: (v.port.dtype.numpy, shape_of(v.port.shape, {})) for v in package.description.variables
            }
            new: dict[str, Array] = {}
            aliases = {v.port.name: v.same_as for v in package.description.variables if v.same_as}
            for name, (dtype, shape) in types.items():
                if (have := self._state.get(name)) is None and name in aliases and aliases[name] in new:
                    new[name] = new[aliases[name]]
                elif have is None and name in aliases:
                    self._state[name] = self._state[aliases[name]]
                elif have is None:
                    new[name] = allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
                elif have.dtype != dtype or have.shape != shape:
                    raise OptionError(
                        f"variable {name!r} is {have.dtype}{list(have.shape)} in this session, and the model needs "
                        f"{dtype}{list(shape)}. Give the model a session of its own."
                    )
            initialise(new, package, zeroed=True)
            self._state |= new
            return {name: self._state[name] for name in types}


def _renew_locks() -> None:
    for session in _SESSIONS:
        session._lock = threading.RLock()
        for snapshot in session._snapshots.values():
            snapshot._lock = session._lock


# Another thread may have held a lock at the moment of a fork.
_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
