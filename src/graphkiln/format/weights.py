"""A model's weights, as bytes: in memory, in its .kiln file, or in a folder that models share.

A weight's key is the SHA-256 of its bytes. In a folder it is a file of that name, which holds those bytes alone.
"""

import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from graphkiln.base.background import Background
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, OptionError
from graphkiln.base.overwrites import note_read, replaceable
from graphkiln.base.records import record
from graphkiln.format.kinds import HEAD_BYTES, identify
from graphkiln.runtime.platform.files import open_to_read, read_at, write_atomically
from graphkiln.runtime.platform.memory import map_file, zero_pages

# Of weights, and of every other buffer.
ALIGNMENT = 64
# A file is mapped whole, so this need not be the system's page size.
PAGE = 4096
# Read at a time, so that the checksum finds it in the cache.
_PIECE = 256 << 10
_LISTED = 4


@record
class StoredWeight:
    """With no `offset`, it is in the weight folder. The checksum is the CRC-32."""

    key: str
    offset: int | None
    size: int
    checksum: int


class WeightStore:
    """Weights by number, all in memory."""

    def __init__(self, arrays: Iterable[Array] = ()) -> None:
        self._arrays = dict(enumerate(arrays))
        self.sizes = tuple(array.size for array in self._arrays.values())

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> Array:
        return self.fetch([number])[0]

    def __iter__(self) -> Iterator[Array]:
        return iter(self.fetch(range(len(self))))

    def fetch(self, numbers: Sequence[int]) -> list[Array]:
        return [self._arrays[number] for number in numbers]

    def release(self, numbers: Iterable[int]) -> None:
        """These are seldom needed again, so they need not stay in memory."""

    def keys(self) -> list[str]:
        return list(map(key_of, self))


class FileWeights(WeightStore):
    """Those of a .kiln file, each read and checked when it is first needed. A later change to the file misses them."""

    def __init__(
        self,
        name: str,
        places: Sequence[StoredWeight],
        contents: "Contents",
        folder: str | None,
        given: Mapping[str, Any],
        mapped: bool,
    ) -> None:
        self._name, self._places, self._contents, self._folder, self._mapped = name, places, contents, folder, mapped
        self.sizes = tuple(place.size for place in places)
        if unknown := given.keys() - self.keys():
            raise OptionError(f"{name} has no weight with the key {unknown.pop()!r}. Model.weights lists its keys.")
        self._given = {n: _borrow(given[x.key], x) for n, x in enumerate(places) if x.key in given}
        self._arrays = dict(self._given)
        if folder is None and any(x.offset is None and x.key not in given for x in places):
            raise FileError(f"{name} has its large weights in a folder. Name it with weight_folder=.")
        for place in (x for x in places if x.offset is None):  # they are opened on other threads, or never
            note_read(os.path.join(folder or "", place.key))

    def keys(self) -> list[str]:
        return [place.key for place in self._places]

    def release(self, numbers: Iterable[int]) -> None:
        for number in set(numbers) - self._given.keys():
            self._arrays.pop(number, None)

    def close(self) -> None:
        """Read all, and let go of the file. Nothing may be released afterwards."""
        self._given = dict(enumerate(self))
        del self._contents

    def fetch(self, numbers: Sequence[int]) -> list[Array]:
        found = self._arrays.copy()
        if wanted := sorted(set(numbers) - found.keys()):
            places = [self._places[number] for number in wanted]
            arrays = self._map(places) if self._mapped else _allocate([place.size for place in places])
            tasks = [partial(self._fill, place, array) for place, array in zip(places, arrays)]
            checksums = Background(tasks, [place.size for place in places]).results()
            self._refuse([n for n, checksum in zip(wanted, checksums) if checksum != self._places[n].checksum])
            for number, array in zip(wanted, arrays):
                array.flags.writeable = False
                found[number] = self._arrays.setdefault(number, array)
        return [found[number] for number in numbers]

    def _map(self, places: Sequence[StoredWeight]) -> list[Array]:
        whole, arrays = cache(self._contents.map), []
        for place in places:
            with self._open(place) as (contents, start):
                arrays.append(contents.map() if place.offset is None else whole()[start : start + place.size])
        return arrays

    def _fill(self, place: StoredWeight, array: Array) -> int:
        """Read a weight, and give its checksum. One that is mapped is read aside, so that it need not be resident."""
        checksum, aside = 0, np.empty(_PIECE * self._mapped, np.uint8)
        with self._open(place) as (contents, start):
            for at in range(0, place.size, _PIECE):
                piece = (aside[: place.size - at] if self._mapped else array[at : at + _PIECE]).data
                checksum = zlib.crc32(piece[: contents.read(piece, start + at)], checksum)
        return checksum

    @contextmanager
    def _open(self, place: StoredWeight) -> Iterator[tuple["Contents", int]]:
        path = self._name if place.offset is not None else os.path.join(self._folder or "", place.key)
        try:
            yield (self._contents, place.offset) if place.offset is not None else (_open_weight(path, place.size), 0)
        except OSError as error:
            advice = " Keep the weight folder in its place relative to the .kiln file, or name it with weight_folder=."
            subject = f"the weights of {path}" if place.offset is not None else f"the weight {path}"
            raise FileError(
                f"cannot read {subject}: {error.strerror or error}.{advice * (place.offset is None)}"
            ) from error

    def _refuse(self, numbers: Sequence[int]) -> None:
        if damaged := [f"number {n} ({self.sizes[n]:,} bytes, key {self._places[n].key})" for n in numbers]:
            listed = ", ".join(damaged[:_LISTED]) + f" and {len(damaged) - _LISTED} more" * (len(damaged) > _LISTED)
            raise FileError(
                f"{self._name} is damaged, or was written over while in use: the checksum fails for {len(damaged)} of "
                f"its {len(self)} weights: {listed}. Copy or compile it again."
            )


class Contents:
    """The bytes of a file from some point on. It has a descriptor of its own, so the file may be renamed or deleted."""

    def __init__(self, source: int | bytes, base: int = 0) -> None:
        self._source, self._base = os.dup(source) if isinstance(source, int) else memoryview(source), base
        if isinstance(self._source, int):
            weakref.finalize(self, os.close, self._source).atexit = False

    def read(self, into: memoryview, offset: int) -> int:
        if isinstance(self._source, int):
            return read_at(self._source, into, self._base + offset)
        into[:] = self._source[self._base + offset :][: len(into)]
        return len(into)

    def map(self) -> Array:
        assert isinstance(self._source, int)
        return map_file(self._source)[self._base :]


def key_of(weight: Array) -> str:
    import hashlib  # it brings in OpenSSL, which loading and running do not need

    return hashlib.sha256(weight.data).hexdigest()


def next_offset(end: int, size: int) -> int:
    """Where a weight of this size starts, if the one before it ends here."""
    return end + -end % (PAGE if size >= PAGE else ALIGNMENT)


def store_weight(folder: str, key: str, weight: Array) -> None:
    """Write the weight, unless a sound copy is there already."""
    with suppress(OSError, FileError), replaceable():
        if key_of(_open_weight(os.path.join(folder, key), weight.size).map()) == key:
            return
    with write_atomically(os.path.join(folder, key)) as file:
        file.write(weight.data)


def _open_weight(path: str, size: int) -> Contents:
    with open_to_read(path) as file:
        if (actual := os.fstat(file.fileno()).st_size) != size:
            problem = f"has {actual:,} bytes and should have {size:,}. Copy or save it again."
            found = identify(file.read(HEAD_BYTES))
            raise FileError(f"the weight {path} " + (f"is {found.title}. {found.advice}" if found else problem))
        return Contents(file.fileno())


def _allocate(sizes: Sequence[int]) -> list[Array]:
    """One block for all, so that it can have huge pages."""
    starts, end = [], 0
    for size in sizes:
        starts.append(next_offset(end, size))
        end = starts[-1] + size
    try:
        block = zero_pages(end)
    except OSError:
        raise FileError(f"there is not enough memory for {end:,} bytes of weights") from None
    return [block[start : start + size] for start, size in zip(starts, sizes)]


def _borrow(buffer: Any, place: StoredWeight) -> Array:
    """The caller's buffer as a weight, without a copy."""
    key, size = place.key, place.size
    try:
        plain = isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous
        weight: Array = buffer.reshape(-1).view(np.uint8) if plain else np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise OptionError(f"weight {key} must be a C-contiguous buffer: {error}") from error
    if weight.size != size:
        raise OptionError(f"weight {key} has {size:,} bytes, and the buffer given for it has {weight.size:,}")
    if size and weight.ctypes.data % ALIGNMENT:
        raise OptionError(f"the buffer for weight {key} must be aligned to {ALIGNMENT} bytes, as an mmap is")
    return weight
