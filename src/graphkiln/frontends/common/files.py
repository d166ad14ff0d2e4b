"""Reading a protobuf model's file and its external data."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from graphkiln.base import limits
from graphkiln.base.errors import FileError, ModelError
from graphkiln.base.external_data import locate_external_data
from graphkiln.format.kinds import HEAD_BYTES, Kind, identify, impostor
from graphkiln.graph.ir import check_shape
from graphkiln.runtime.platform.files import open_to_read
from graphkiln.runtime.platform.memory import map_file


def read_message(path: Path, kind: Kind) -> memoryview:
    """The bytes of a file that should hold this `kind` of model."""
    try:
        with open_to_read(path) as file:
            if problem := impostor(file.read(HEAD_BYTES), kind):
                raise ModelError(problem)
            if (size := os.fstat(file.fileno()).st_size) >= limits.MESSAGE_BYTES:
                raise ModelError(f"not {kind.title}, which is always under 2 GiB and keeps more in external data")
            file.seek(0)
            data = np.empty(size, np.uint8).data  # which gets huge pages, unlike `bytes`
            data = data[: file.readinto(data)].toreadonly()
    except OSError as error:
        raise FileError(f"cannot be read: {error.strerror or error}") from None
    if not data:
        raise ModelError("the file is empty")
    return data


def refuse_repeats(what: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(f"{count} {what} have the name {name!r}")


def stored_shape(dims: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(dims)
    if any(n < 0 for n in shape):
        raise ModelError(f"{list(shape)} is not a possible shape")
    check_shape(shape)
    return shape


@dataclass(frozen=True)
class Storage:
    """The external data of the model at `path`, which is None for one in memory. Each file is mapped once."""

    path: Path | None
    mapped: dict[str, memoryview] = field(default_factory=dict)

    def read(self, location: object, offset: int, length: int) -> memoryview:
        if offset < 0 or length < 0:
            raise ModelError(f"{length} bytes at {offset} in {location!r} does not describe external data")
        data = self.whole(location)
        if offset + length > len(data):
            if (kind := identify(bytes(data[:HEAD_BYTES]))) in (Kind.HTML, Kind.XML):
                raise FileError(f"the external data file {location!r} is {kind.title}. {kind.advice}")
            raise FileError(
                f"the external data file {location!r} is cut short: it has {len(data)} bytes, "
                f"and the tensor ends at {offset + length}"
            )
        return data[offset : offset + length]

    def whole(self, location: object) -> memoryview:
        if not location or not isinstance(location, str) or "\0" in location:
            raise ModelError(f"the location {location!r} does not describe external data")
        if location not in self.mapped:
            self.mapped[location] = _map(locate_external_data(location, self.path), location)
        return self.mapped[location]


def _map(path: Path, location: str) -> memoryview:
    try:
        with open_to_read(path) as file:
            # Weights may start with any bytes, but not by chance with a whole line of text.
            if (kind := identify(file.read(HEAD_BYTES))) is Kind.LFS:
                raise FileError(f"the external data file {location!r} is {kind.title}. {kind.advice}")
            return map_file(file.fileno()).data
    except OSError as error:
        raise FileError(
            f"cannot read the external data file {location!r}: {error.strerror or error}. It belongs beside the model."
        ) from None
