"""Keeping Python's garbage collector from going over the same graphs again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# New objects between collections. It is not switched off, since nodes form cycles and may hold large arrays.
_NEW_OBJECTS = 50_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Of bodies that overlap, the first raises the threshold and puts it back."""
    first, *others = gc.get_threshold()
    if not 0 < first < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(_NEW_OBJECTS, *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)
