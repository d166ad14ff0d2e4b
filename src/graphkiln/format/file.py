"""Reading and writing .kiln files.

    header | index (JSON) | the code of each image | padding to a page | weights

The header's CRC-32 covers the header's own fields, the index and the code. Each weight has a CRC-32 in the
index, which loading skips: it maps the weights without reading them. A weight with no offset is in the weight folder,
whose path the index gives relative to the file.
"""

import io
import json
import mmap
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, OptionError
from graphkiln.base.files import write_atomically
from graphkiln.format import abi
from graphkiln.format.description import Description, Image, Package
from graphkiln.format.encoding import decode, encode
from graphkiln.format.weights import borrow_weight, key_of, map_weight, store_weight

FilePath = str | os.PathLike[str]

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1
# The file is mapped whole, so this need not be the system's page size.
PAGE = 4096
# Smaller weights are not worth a file and a mapping of their own.
_LARGE = 64 << 10
# Linux caches a file in pieces as large as the writes that made it, and maps a whole piece at the first touch. With
# small ones, looking up a few rows of a table does not make all of it resident.
_TABLE_PIECE = 32 << 10
# Magic, version, then the bytes of the index, the code and the whole file. The checksum follows.
_HEADER = struct.Struct("<8sIQQQ")
_PREAMBLE = _HEADER.size + 4
_LISTED = 4


def _align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def write_package(package: Package, path: FilePath, weight_folder: FilePath | None = None) -> None:
    """The weights of the folder go first, so that a file never names one that is not there yet."""
    keys, relative = [key_of(weight) for weight in package.weights], None
    with write_atomically(path) as file:
        if weight_folder is not None:
            folder = os.path.realpath(weight_folder)
            relative = os.path.relpath(folder, _folder_of(path))
            try:
                os.makedirs(folder, exist_ok=True)
            except OSError as error:
                raise FileError(f"cannot make the weight folder {weight_folder}: {error.strerror}") from error
            for key, weight in zip(keys, package.weights):
                if weight.size >= _LARGE:
                    store_weight(folder, key, weight)
        _write(package, keys, relative, file)


def package_to_bytes(package: Package) -> bytes:
    file = io.BytesIO()
    _write(package, package.keys or [key_of(weight) for weight in package.weights], None, file)
    return file.getvalue()


def _write(package: Package, keys: Sequence[str], folder: str | None, file: BinaryIO) -> None:
    places, end = list[tuple[int | None, int, int]](), 0
    for weight in package.weights:
        start = None
        if folder is None or weight.size < _LARGE:
            start = _align(end, PAGE if weight.size >= PAGE else abi.ALIGNMENT)
            end = start + weight.size
        places.append((start, weight.size, zlib.crc32(weight.data)))
    images = [
        {"bytes": len(image.code), "entries": image.entries, "functions": image.functions} for image in package.images
    ]
    contents = {"description": encode(package.description), "images": images, "weights": places}
    index = json.dumps(contents | {"keys": keys, "weight_folder": folder}, separators=(",", ":")).encode()
    code = b"".join(image.code for image in package.images)
    base = _align(_PREAMBLE + len(index) + len(code), PAGE)
    header = _HEADER.pack(MAGIC, VERSION, len(index), len(code), base + end)
    file.write(header + struct.pack("<I", zlib.crc32(header + index + code)) + index + code)
    for number, ((start, _, _), weight) in enumerate(zip(places, package.weights)):
        if start is not None:
            file.write(bytes(base + start - file.tell()))
            piece = _TABLE_PIECE if number in package.description.tables else max(weight.size, 1)
            for at in range(0, weight.size, piece):
                file.write(weight[at : at + piece].data)
    file.write(bytes(base + end - file.tell()))


def read_package(
    source: FilePath | bytes, weight_folder: FilePath | None = None, given: Mapping[str, Any] | None = None
) -> Package:
    """Map a file, or copy the contents of one. The weights in `given`, by key, take the place of its own."""
    name, given = name_of(source), given or {}
    try:
        if isinstance(source, bytes):
            index, images, base = _read_head(io.BytesIO(source), len(source), name)
            mapping = mmap.mmap(-1, len(source), mmap.MAP_PRIVATE)  # bytes are not aligned
            mapping.write(source)
        else:
            with open(source, "rb") as file:
                index, images, base = _read_head(file, os.fstat(file.fileno()).st_size, name)
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if weight_folder is None and index["weight_folder"] is not None:
                weight_folder = os.path.normpath(os.path.join(_folder_of(source), index["weight_folder"]))
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror or error}") from error
    data, keys, weights = np.frombuffer(mapping, np.uint8)[base:], tuple(index["keys"]), list[Array]()
    if unknown := given.keys() - keys:
        raise OptionError(f"{name} has no weight with the key {unknown.pop()!r}. Model.weights lists its keys.")
    for key, (start, size, _) in zip(keys, index["weights"]):
        if key in given:
            weights.append(borrow_weight(given[key], key, size))
        elif start is not None:
            weights.append(data[start : start + size])
        elif weight_folder is not None:
            weights.append(map_weight(os.fspath(weight_folder), key, size))
        else:
            raise FileError(f"{name} has its large weights in a folder. Name it with weight_folder=.")
    description = decode(Description, index["description"])
    # Pages that are not yet cached are then read in as huge ones, which processes share like any others.
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    for start, size, _ in (index["weights"][number] for number in description.tables):
        if start is not None and size >= _LARGE:
            # Reading ahead would cache the table in large pieces.
            with suppress(OSError):
                for advice in (mmap.MADV_RANDOM, mmap.MADV_NOHUGEPAGE):
                    mapping.madvise(advice, base + start - (base + start) % mmap.PAGESIZE, size)
    mapped = frozenset(() if isinstance(source, bytes) else (n for n, key in enumerate(keys) if key not in given))
    return Package(description, images, tuple(weights), keys, mapped, tuple(c for *_, c in index["weights"]))


def check_weights(path: FilePath, weight_folder: FilePath | None = None) -> int:
    """Test what loading skips, the checksum of each weight, and give their number."""
    package = read_package(path, weight_folder)
    damaged = [
        f"number {number} ({weight.size:,} bytes, key {key})"
        for number, (weight, key, checksum) in enumerate(zip(package.weights, package.keys, package.checksums))
        if zlib.crc32(weight.data) != checksum
    ]
    if damaged:
        listed = ", ".join(damaged[:_LISTED]) + f" and {len(damaged) - _LISTED} more" * (len(damaged) > _LISTED)
        raise FileError(
            f"{name_of(path)} is damaged: {len(damaged)} of its {len(package.weights)} weights fail their checksums: "
            f"{listed}. Copy or compile it again."
        )
    return len(package.weights)


def name_of(source: FilePath | bytes) -> str:
    return "the model in memory" if isinstance(source, bytes) else os.fspath(source)


def _folder_of(path: FilePath) -> str:
    return os.path.dirname(os.path.realpath(path))


def _read_head(file: BinaryIO, actual: int, name: str) -> tuple[dict[str, Any], tuple[Image, ...], int]:
    """The index, the images, and where the weights start, of a file of `actual` bytes."""
    preamble = file.read(_PREAMBLE)
    if not preamble:
        raise FileError(f"{name} is empty")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise FileError(f"{name} is not a .kiln file. To make one from a model, use `graphkiln compile`.")
    if len(preamble) < _PREAMBLE:
        raise FileError(f"{name} is cut short inside its header. Copy or compile it again.")
    _, version, index_bytes, code_bytes, expected = _HEADER.unpack_from(preamble)
    if version > VERSION:
        raise FileError(
            f"{name} has format version {version}, and this graphkiln reads up to {VERSION}. "
            "Upgrade graphkiln, unless the file is damaged."
        )
    body = file.read(min(index_bytes + code_bytes, actual))
    intact = zlib.crc32(preamble[: _HEADER.size] + body) == int.from_bytes(preamble[_HEADER.size :], "little")
    if actual < expected and (intact or len(body) < index_bytes + code_bytes):
        raise FileError(f"{name} is cut short: it has {actual:,} of {expected:,} bytes. Copy or compile it again.")
    if not intact:
        raise FileError(f"{name} is damaged: its description or code fails its checksum. Copy or compile it again.")

    index, images, at = json.loads(body[:index_bytes]), [], index_bytes
    for image in index["images"]:
        images.append(Image(body[at : at + image["bytes"]], image["entries"], image["functions"]))
        at += image["bytes"]
    return index, tuple(images), _align(_PREAMBLE + len(body), PAGE)
