"""Reading a protobuf model's file and its external data, with a diagnosis of what the file is when it is no model."""

import math
import mmap
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from graphkiln.base.errors import FileError, ModelError
from graphkiln.format.file import MAGIC

_PROTOBUF_LIMIT = 1 << 31
_IMPOSTORS: dict[tuple[bytes, ...], str] = {
    (MAGIC,): "it is a compiled .kiln file. Open it with graphkiln.load.",
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<?xml"): "it is an HTML page, not a model. Download the raw file.",
    (b"PK\x03\x04",): "it is a zip archive, such as a PyTorch checkpoint. Export the model to ONNX.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "it is a pickle checkpoint. Export the model to ONNX.",
}


def read_message(path: Path, kind: str) -> bytes:
    """The bytes of a file that should hold a `kind`, such as "an ONNX model"."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size >= _PROTOBUF_LIMIT:
                raise ModelError(f"not {kind}, which is always under 2 GiB and keeps more in external data")
            data = file.read()
    except OSError as error:
        raise FileError(f"cannot be read: {error.strerror or error}") from None
    except ValueError as error:
        raise FileError(f"cannot be read: {error}") from None
    if not data:
        raise ModelError("the file is empty")
    # A model starts with the tag of one of its fields, so none of these can be the start of one.
    head = data[:256].lstrip().lower()
    for starts, verdict in _IMPOSTORS.items():
        if any(head.startswith(start.lower()) for start in starts):
            raise ModelError(f"not {kind}: {verdict}")
    return data


def stored_shape(dims: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(dims)
    # NumPy refuses larger shapes even when they are empty.
    if len(shape) > 64 or any(n < 0 for n in shape) or math.prod(n for n in shape if n) >= 1 << 60:
        raise ModelError(f"{list(shape)} is not a possible shape")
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
            raise FileError(
                f"the external data file {location!r} is cut short: it has {len(data)} bytes, "
                f"and the tensor ends at {offset + length}"
            )
        return data[offset : offset + length]

    def whole(self, location: object) -> memoryview:
        if not location or not isinstance(location, str) or "\0" in location:
            raise ModelError(f"the location {location!r} does not describe external data")
        if location not in self.mapped:
            self.mapped[location] = _map(_locate(location, self.path), location)
        return self.mapped[location]


def _locate(location: str, model: Path | None) -> Path:
    """The file that a model names. A model is untrusted, so it may name only what lies in its own folder."""
    if model is None:
        raise ModelError(
            f"its data is in the external file {location!r}, which a ModelProto cannot locate. Pass the model's path."
        )
    # Windows' rules know both separators, and so catch the paths of both systems.
    written = PureWindowsPath(location)
    if not written.anchor and ".." not in written.parts:
        real, real_model, folder = (Path(os.path.realpath(p)) for p in (model.parent / location, model, model.parent))
        # In a Hugging Face snapshot, the model and its data are both links into one folder of blobs.
        in_snapshot = real_model.parent.name == "blobs" and real.parent == real_model.parent
        if in_snapshot or real.is_relative_to(folder):
            return real
    raise ModelError(f"the external data {location!r} must be a relative path that stays inside the model's folder")


def _map(path: Path, location: str) -> memoryview:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise FileError(f"the external data {location!r} is not a regular file")
        with path.open("rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FileError(
            f"cannot read the external data file {location!r}: {error.strerror or error}. It belongs beside the model."
        ) from None
