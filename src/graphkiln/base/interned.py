"""One object for each value, so that comparing and hashing go by identity and run no Python."""

from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import _remove_dead_weakref, ref  # type: ignore[attr-defined]

T = TypeVar("T")


class _Entry(ref[T]):
    __slots__ = ("key",)
    key: Hashable


class Interned(Generic[T]):
    """Like a `WeakValueDictionary`, but threads that race all get the first object. A lock would not survive a fork.

    Keys must be made of numbers, strings and tuples, so that each step on the table is atomic.
    """

    def __init__(self) -> None:
        self._entries = entries = dict[Hashable, _Entry[T]]()
        # It also runs at exit, when the module's names may be gone.
        self._forget = lambda entry, remove=_remove_dead_weakref: remove(entries, entry.key)

    def get(self, key: Hashable) -> T | None:
        return None if (entry := self._entries.get(key)) is None else entry()

    def add(self, key: Hashable, new: T) -> T:
        entry = _Entry(new, self._forget)
        entry.key = key
        while (found := self._entries.setdefault(key, entry)()) is None:
            _remove_dead_weakref(self._entries, key)
        return found
