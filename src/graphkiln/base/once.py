"""A cached property that is safe under threads and forks."""

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class once(cached_property[T]):
    """Threads that race may each compute a value, but all get the first.

    Python 3.11's own takes a lock, which a fork may copy while it is held. Later ones let each thread keep its value.
    """

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            return self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))
