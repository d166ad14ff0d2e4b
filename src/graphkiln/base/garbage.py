"""Keeping Python's garbage collector from going over the same graphs again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# New objects are still looked at soon, since nodes form cycles and may hold large arrays. Most that survive that look
# last as long as the compilation, so they wait for this many collections before the next.
_NEW_OBJECTS, _COLLECTIONS = 2000, 250


@contextmanager
def collecting_seldom(collections: int = _COLLECTIONS) -> Iterator[None]:
    """Of bodies that overlap, the first raises the thresholds and puts them back."""
    young, older, oldest = gc.get_threshold()
    if not young or older >= _COLLECTIONS:
        yield
        return
    gc.set_threshold(max(young, _NEW_OBJECTS), collections, oldest)
    try:
        yield
    finally:
        gc.set_threshold(young, older, oldest)
