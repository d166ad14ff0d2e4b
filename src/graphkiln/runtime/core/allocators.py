"""Where arenas and results get their memory."""

import weakref
from typing import Any, Protocol

import numpy as np

from graphkiln.base.calls import explain_calls
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.runtime.platform.memory import address_of, allocate

# A cached block may be this much larger than a request. A result that the caller keeps holds all of its block.
_SLACK = 1.5
# A block that this many requests have had no use for goes back to the system.
_PATIENCE = 64


class Allocator(Protocol):
    def allocate(self, size: int, alignment: int) -> Any:
        """A writable, contiguous buffer of at least `size` bytes, whose address is a multiple of `alignment`."""

    def free(self, block: Any) -> None:
        """Take back what `allocate` gave. No run uses it and no array refers to it. Any thread may make the call."""


@explain_calls
class CachingAllocator:
    """Keeps the last few blocks that it was given back, since fresh pages cost more than most kernels do.

    It has no lock, which a fork could copy while held, or a collection of garbage meet in the middle of `allocate`.
    Instead a block belongs to whoever pops it from the dict.
    """

    def __init__(self, blocks: int = 16) -> None:
        if not isinstance(blocks, int) or blocks < 0:
            raise OptionError(f"a CachingAllocator keeps a whole number of blocks, not {blocks!r}")
        self._most, self._cached, self._requests = blocks, dict[int, tuple[Array, int]](), 0

    def allocate(self, size: int, alignment: int) -> Array:
        self._age()
        blocks = sorted((block for block, _ in self._cached.copy().values()), key=len)
        for block in blocks:
            fits = size <= block.size <= _SLACK * size and address_of(block) % alignment == 0
            if fits and self._cached.pop(id(block), None) is not None:
                return block
        # Sizes have grown past these, so they would only wait. They go before the new one comes.
        while blocks and blocks[0].size <= size:
            self._cached.pop(id(blocks.pop(0)), None)
        return allocate(size, alignment)

    def _age(self) -> None:
        """Count a request."""
        self._requests += 1
        for key, (_, freed) in self._cached.copy().items():
            if self._requests - freed > _PATIENCE + 2 * self._most:
                self._cached.pop(key, None)

    def free(self, block: Array) -> None:
        self._cached[id(block)] = block, self._requests
        if len(self._cached) > self._most:
            self._cached.pop(next(iter(self._cached.copy()), 0), None)

    @property
    def cached_bytes(self) -> int:
        return sum(block.size for block, _ in self._cached.copy().values())

    def clear(self) -> None:
        """Give every cached block back to the system."""
        self._cached.clear()


def lease(allocator: Allocator, size: int, alignment: int) -> Array:
    """Bytes that go back to the allocator when the last array that refers to them is gone."""
    try:
        block = allocator.allocate(max(size, 1), alignment)
    except MemoryError as error:
        raise RunError(f"cannot allocate {size:,} bytes") from error
    try:
        # Through a memoryview, so that every view of the result has it, and not the block, as its base.
        array = np.frombuffer(memoryview(block), np.uint8, size)
        if array.flags.writeable and not (size and address_of(array) % alignment):
            # The memoryview lets go of the block before this is called, so `free` may close it.
            # Not at exit, when a daemon thread may still be running in it.
            weakref.finalize(array.base, allocator.free, block).atexit = False
            return array
        del array
        problem = "it is read-only or misaligned"
    except (TypeError, ValueError, BufferError) as error:
        problem = str(error)
    allocator.free(block)
    raise RunError(f"the allocator's block does not hold {size:,} bytes aligned to {alignment}: {problem}")
