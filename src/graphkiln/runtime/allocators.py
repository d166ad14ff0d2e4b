"""Where arenas and results get their memory."""

import threading
import weakref
from typing import Any, Protocol

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.runtime import native

# A cached block serves a request down to this fraction of its size.
_SLACK = 8


class Allocator(Protocol):
    def allocate(self, size: int, alignment: int) -> Any:
        """A writable, contiguous buffer of at least `size` bytes, whose address is a multiple of `alignment`."""

    def free(self, block: Any) -> None:
        """Take back what `allocate` gave. No run uses it and no array refers to it. Any thread may make the call."""


class CachingAllocator:
    """Keeps the last few blocks that it was given back, since fresh pages cost more than most kernels do."""

    def __init__(self, blocks: int = 16) -> None:
        self._most, self._cached = blocks, list[Array]()
        # Reentrant, because a collection of garbage can free a block in the middle of `allocate`.
        self._lock = threading.RLock()

    def allocate(self, size: int, alignment: int) -> Array:
        with self._lock:
            best = None
            for number, block in enumerate(self._cached):
                if size <= block.size <= _SLACK * size and native.address_of(block) % alignment == 0:
                    best = number if best is None or block.size < self._cached[best].size else best
            if best is not None:
                return self._cached.pop(best)
            # Sizes have grown past these, so they would only wait.
            self._cached = [block for block in self._cached if block.size > size]
        return native.allocate(size, alignment)

    def free(self, block: Array) -> None:
        with self._lock:
            self._cached.append(block)
            if len(self._cached) > self._most:
                del self._cached[0]

    @property
    def cached_bytes(self) -> int:
        return sum(block.size for block in self._cached)

    def clear(self) -> None:
        """Give every cached block back to the system."""
        self._cached = []


def lease(allocator: Allocator, size: int, alignment: int) -> Array:
    """Bytes that go back to the allocator when the last array that refers to them is gone."""
    try:
        block = allocator.allocate(max(size, 1), alignment)
    except MemoryError as error:
        raise RunError(f"cannot allocate {size:,} bytes") from error
    try:
        # Through a memoryview, so that every view of the result has it, and not the block, as its base.
        array = np.frombuffer(memoryview(block), np.uint8, size)
        if not array.flags.writeable or (size and native.address_of(array) % alignment):
            raise ValueError("it is read-only or misaligned")
    except (TypeError, ValueError, BufferError) as error:
        allocator.free(block)
        raise RunError(f"the allocator's block does not hold {size:,} bytes aligned to {alignment}: {error}") from None
    # Not at exit, when a daemon thread may still be running in it.
    weakref.finalize(array, allocator.free, block).atexit = False
    return array
