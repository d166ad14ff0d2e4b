"""The weights of a model, which all its variants share."""

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.runtime.native import allocate

_SAMPLES = 256


class Weights:
    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._alike: dict[tuple[int, bytes], list[int]] = {}
        self._read_whole: set[int] = set()

    @property
    def tables(self) -> tuple[int, ...]:
        """The numbers of those that only gathers read."""
        return tuple(number for number in range(len(self.arrays)) if number not in self._read_whole)

    def add(self, array: Array, table: bool = False) -> int:
        """The number of a weight with these bytes. It is a copy, which no change to the source reaches."""
        number = self._store(array)
        if not table:
            self._read_whole.add(number)
        return number

    def _store(self, array: Array) -> int:
        block = allocate(array.nbytes)
        np.copyto(block.view(array.dtype).reshape(array.shape), array)
        alike = self._alike.setdefault((block.size, block[:: block.size // _SAMPLES | 1].tobytes()), [])
        for number in alike:
            if np.array_equal(self.arrays[number], block):
                return number
        alike.append(len(self.arrays))
        self.arrays.append(block)
        return alike[-1]
