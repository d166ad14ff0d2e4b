"""Reading a model without its weights, and the stand-ins that take their place.

A protobuf file is mapped, and each large tensor is rewritten as external data that lies in the file itself. So the
usual readers work, and check its length, but its pages are touched only if something looks at its elements.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType
from graphkiln.base.errors import FileError
from graphkiln.format.kinds import HEAD_BYTES, Kind, impostor
from graphkiln.frontends.common.files import Storage, read_message
from graphkiln.graph import Node, Parameter, Type, Value
from graphkiln.runtime.platform.memory import map_file, zero_pages

# Tensors of up to this many bytes are read. Shapes, axes and scales are far smaller.
SMALL = 4096
# The location that stands for the model's own file. No other file can have it, since it is not relative.
ITSELF = "/the model"
_LONG_LIST = 256
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


@dataclass(frozen=True, eq=False)
class Unread(Parameter):
    """A tensor of which only the type is known. It is no constant, so nothing folds it."""


def unread(name: str, dtype: DType, shape: Iterable[object]) -> Value:
    """A stand-in. Each size that is not a number becomes a symbol of its own."""
    sizes = tuple(n if isinstance(n, int) else sym.symbol(f"{name}.{axis}") for axis, n in enumerate(shape))
    return Node(Unread(name, Type(dtype, sizes))).outputs[0]


@dataclass(frozen=True)
class Layout:
    """Where a format keeps tensors. `model` is the descriptor of its outermost message."""

    model: Any
    # The fields of a tensor that hold its elements as plain bytes.
    data: Set[str]
    # A tensor that only says where its bytes are: (location, offset, length).
    external: Callable[[str, int, int], Any]


@dataclass(frozen=True)
class Skimmed(Storage):
    """External data that may be absent. It then reads as zeros, and `missing` has the reason for each file."""

    missing: dict[object, str] = field(default_factory=dict)

    def read(self, location: object, offset: int, length: int) -> memoryview:
        try:
            return super().read(location, offset, length)
        except FileError as error:
            self.missing.setdefault(location, str(error))
            with suppress(OSError, OverflowError):
                return zero_pages(length, writable=False).data
            raise


def skim(path: Path, kind: Kind, layout: Layout) -> tuple[bytes, Skimmed]:
    """The bytes of a model with no large tensor in them, and the storage that has those tensors."""
    # Whatever is wrong with a file, the usual reader and parser have the words for it.
    with suppress(OSError, ValueError, IndexError, RecursionError):
        if path.is_file() and SMALL < os.path.getsize(path) < 1 << 31:
            with path.open("rb") as file:
                data = map_file(file.fileno(), sparse=True).data
            if not impostor(bytes(data[:HEAD_BYTES]), kind):
                return _slim(data, 0, len(data), layout.model, layout), Skimmed(path, mapped={ITSELF: data})
    return bytes(read_message(path, kind)), Skimmed(path)


def read_in_place(data: memoryview, path: Path | None, layout: Layout) -> tuple[bytes, Storage]:
    """Likewise for a file that has been read whole, so that its tensors need no copy besides that one."""
    try:
        return _slim(data, 0, len(data), layout.model, layout), Storage(path, mapped={ITSELF: data})
    except (ValueError, IndexError, RecursionError):
        return data.tobytes(), Storage(path)


def _slim(data: memoryview, start: int, end: int, message: Any, layout: Layout) -> bytes:
    parts: list[bytes | memoryview] = []
    last = b""  # Of two fields that say where a tensor is, the later one counts.
    for number, payload, stop in _large_fields(data, start, end, message):
        head = payload - len(_varint(stop - payload)) - len(tag := _varint(number << 3 | _DELIMITED))
        # A length may be padded out, and a field unknown.
        if data[head : head + len(tag)] != tag or not (known := message.fields_by_number.get(number)):
            continue
        if known.name in layout.data:
            parts.append(data[start:head])
            last = layout.external(ITSELF, payload, stop - payload).SerializeToString()
        elif known.message_type:
            slim = _slim(data, payload, stop, known.message_type, layout)
            parts += data[start:head], tag, _varint(len(slim)), slim
        else:
            continue
        start = stop
    return b"".join([*parts, data[start:end], last])


def _large_fields(data: memoryview, at: int, end: int, message: Any) -> Iterator[tuple[int, int, int]]:
    """The number of each large field of a message, and where its contents start and end.

    It stops in a long list of numbers or strings, which protobuf's own parser goes through far sooner.
    """
    previous = repeats = 0
    while at < end:
        tag, at = _read_varint(data, at)
        previous, repeats = tag, repeats + 1 if tag == previous else 0
        if repeats == _LONG_LIST and (known := message.fields_by_number.get(tag >> 3)) and not known.message_type:
            return
        if tag < 8 or (kind := tag & 7) not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError("no field starts here")
        if kind in _FIXED_BYTES:
            at += _FIXED_BYTES[kind]
            continue
        value, at = _read_varint(data, at)
        if kind == _DELIMITED:
            if SMALL < value <= end - at:
                yield tag >> 3, at, at + value
            at += value
    if at > end:
        raise ValueError("the last field is cut")


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= ((byte := data[at + count]) & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
