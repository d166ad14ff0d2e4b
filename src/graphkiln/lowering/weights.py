"""The weights of a model, which all its variants share."""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.runtime.platform.native import allocate, libc

_SAMPLES = 256


class _Own(np.ndarray[Any, Any]):
    """Marks the memory of `blank`."""


def blank(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros to make a weight in, which `Weights` then takes without a copy."""
    # Through a memoryview, since a view of a view forgets the array between them.
    block = np.frombuffer(allocate(math.prod(shape) * dtype.itemsize).view(_Own).data, np.uint8)
    return block.view(dtype).reshape(shape)


def drop_pages(array: Array) -> None:
    """What has been copied from a mapped file need not stay resident. It comes back if it is read again."""
    if array.size and isinstance(root := _bases(array)[-1], mmap.mmap) and memoryview(root).readonly:
        start, end = np.lib.array_utils.byte_bounds(array)
        libc.madvise(start - start % mmap.PAGESIZE, end - start, mmap.MADV_DONTNEED)


def _bases(array: Array) -> list[Any]:
    """An array, and all that lies between it and the owner of its memory."""
    found: list[Any] = [array]
    while (base := getattr(found[-1], "obj" if isinstance(found[-1], memoryview) else "base", None)) is not None:
        found.append(base)
    return found


class Weights:
    """Numbers distinct weights, after the `earlier` ones that another collection has given."""

    def __init__(self, earlier: Sequence[Array] = ()) -> None:
        self.arrays = list(earlier)
        self._alike: dict[tuple[int, bytes], list[int]] = {}
        for number, block in enumerate(earlier):
            self._like(block).append(number)

    def _like(self, block: Array) -> list[int]:
        return self._alike.setdefault((block.size, block[:: block.size // _SAMPLES | 1].tobytes()), [])

    def add(self, array: Array) -> int:
        """The number of a weight with these bytes. It is a copy, which no change to the source reaches."""
        whole = next((base for base in _bases(array) if isinstance(base, _Own)), None)
        if whole is None or whole.nbytes != array.nbytes or not array.flags.c_contiguous:
            source, array = array, blank(array.shape, array.dtype)
            np.copyto(array, source)
            drop_pages(source)
        block = array.reshape(-1).view(np.uint8)
        alike = self._like(block)
        for number in alike:
            if np.array_equal(self.arrays[number], block):
                return number
        alike.append(len(self.arrays))
        self.arrays.append(block)
        return alike[-1]
