"""The metadata and the tensors of a GGUF file, or of the parts of a split one, as the `gguf` package reads them."""

import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, ModelError, UnsupportedError
from graphkiln.base.extras import import_extra
from graphkiln.format.kinds import HEAD_BYTES, Kind, identify, impostor
from graphkiln.frontends.language.checkpoint import Settings
from graphkiln.runtime.platform.files import open_to_read

_MOST_ENTRIES = 1 << 16


def read_parts(paths: Sequence[str]) -> tuple[Settings, dict[str, Any]]:
    """The first part's metadata, and each `gguf.ReaderTensor` by its name."""
    parts = [_read(path) for path in paths]
    metadata, tensors = parts[0][0], {tensor.name: tensor for _, own in parts for tensor in own}
    if (count := metadata.size("split.count", 1, least=0) or 1) != len(paths):
        raise FileError(f"it is split into {count} parts, whose names must end as -00001-of-{count:05}.gguf does")
    listed = sum(len(own) for _, own in parts)
    if not len(tensors) == listed == metadata.size("split.tensors.count", listed, least=0):
        raise ModelError("its parts do not belong together, since some tensors are missing or come twice")
    return metadata, tensors


def _read(path: str) -> tuple[Settings, list[Any]]:
    try:
        with open_to_read(path) as file:
            head = file.read(HEAD_BYTES)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    if head.startswith(b"GGUF\0\0"):
        raise UnsupportedError("big-endian GGUF files are not supported")
    if (kind := identify(head)) is not Kind.GGUF:
        if kind in (Kind.SAFETENSORS, Kind.JSON):
            raise FileError("give the model's folder, and not one of its files")
        raise FileError(f"it is {impostor(head, Kind.GGUF) or 'not a GGUF file, nor the folder of a model'}")
    reader_class = _quick_reader(import_extra("gguf", "llm"))
    try:
        if max(struct.unpack_from("<QQ", head, 8)) > _MOST_ENTRIES:
            raise ValueError("it claims too many tensors or settings")
        with np.errstate(over="raise"):
            reader = reader_class(path)
        return Settings({name: field.contents() for name, field in reader.fields.items()}), reader.tensors
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        problem = "is damaged, cut short, or newer than the gguf package"
        raise ModelError(f"{os.path.basename(path)} {problem}: {str(error)[:200]}") from None


def _quick_reader(gguf: Any) -> Any:
    """The package makes views of the file for each entry of an array, which for a vocabulary takes seconds."""
    kinds = gguf.GGUFValueType

    class QuickReader(gguf.GGUFReader):  # type: ignore[misc]
        def _get_field_parts(self, start: int, kind: int) -> Any:
            if kind != kinds.ARRAY:
                return super()._get_field_parts(start, kind)
            entry, count = struct.unpack_from("<IQ", self.data, start)
            if entry == kinds.STRING:
                values, end = _strings(self.data.data, start + 12, count)
            else:
                values = np.frombuffer(self.data, self.gguf_scalar_to_np[kinds(entry)], count, start + 12)
                end = start + 12 + values.nbytes
            # As one part of numbers, which `contents` turns into a list.
            return end - start, [values], [0], [kinds.ARRAY, kinds.UINT8]

    return QuickReader


def _strings(data: memoryview, at: int, count: int) -> tuple[Array, int]:
    if count > min((len(data) - at) // 8, 1 << 22):
        raise ValueError(f"an array claims {count:,} strings")
    strings, length_at = [], struct.Struct("<Q").unpack_from
    for _ in range(count):
        start, at = at + 8, at + 8 + length_at(data, at)[0]
        if at - start > _MOST_ENTRIES:
            raise ValueError(f"a string in an array claims {at - start:,} bytes")
        strings.append(str(data[start:at], "utf-8", "replace"))
    return np.array(strings, object), at
