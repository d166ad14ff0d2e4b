"""Reading and writing .kiln files, which docs/format.md specifies.

header | index (JSON) | the code of each image | padding to a page | weights
"""

import io
import mmap
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from graphkiln.base import limits
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, OptionError, within
from graphkiln.base.files import make_folder, write_atomically
from graphkiln.base.reading import HEAD_BYTES, Kind, identify, impostor, open_to_read
from graphkiln.format import abi
from graphkiln.format.description import Image, Package
from graphkiln.format.index import Index, StoredImage, StoredWeight, decode_index, encode_index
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


@limits.needing_memory("save the model")
def write_package(package: Package, path: FilePath, weight_folder: FilePath | None = None) -> None:
    """The weights of the folder go first, so that a file never names one that is not there yet."""
    keys, relative = [key_of(weight) for weight in package.weights], None
    # Fresh checksums would vouch for weights that were damaged before they were loaded.
    refuse_damage(package, f"cannot write {path}: the file that the model was loaded from")
    with write_atomically(path) as file:
        if weight_folder is not None:
            folder = os.path.realpath(weight_folder)
            relative = os.path.relpath(folder, _folder_of(path))
            make_folder(weight_folder, "weight folder")
            for key, weight in zip(keys, package.weights):
                if weight.size >= _LARGE:
                    store_weight(folder, key, weight)
        _write(package, keys, relative, file)


@limits.needing_memory("pickle the model")
def package_to_bytes(package: Package) -> bytes:
    file = io.BytesIO()
    _write(package, package.keys or [key_of(weight) for weight in package.weights], None, file)
    return file.getvalue()


def _write(package: Package, keys: Sequence[str], folder: str | None, file: BinaryIO) -> None:
    places, end = list[StoredWeight](), 0
    for number, (key, weight) in enumerate(zip(keys, package.weights)):
        start, checksum = None, package.checksums[number] if package.checksums else None
        if folder is None or weight.size < _LARGE:
            start = _align(end, PAGE if weight.size >= PAGE else abi.ALIGNMENT)
            end = start + weight.size
        places.append(StoredWeight(key, start, weight.size, zlib.crc32(weight.data) if checksum is None else checksum))
    images = tuple(StoredImage(len(image.code), image.entries, image.functions) for image in package.images)
    index = encode_index(Index(package.description, images, tuple(places), folder))
    code = b"".join(image.code for image in package.images)
    base = _align(_PREAMBLE + len(index) + len(code), PAGE)
    header = _HEADER.pack(MAGIC, VERSION, len(index), len(code), base + end)
    file.write(header + struct.pack("<I", zlib.crc32(header + index + code)) + index + code)
    for number, (place, weight) in enumerate(zip(places, package.weights)):
        if place.offset is not None:
            file.write(bytes(base + place.offset - file.tell()))
            piece = _TABLE_PIECE if number in package.description.tables else max(weight.size, 1)
            for at in range(0, weight.size, piece):
                file.write(weight[at : at + piece].data)
    file.write(bytes(base + end - file.tell()))


@limits.needing_memory("load the model")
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
            with open_to_read(source) as file:
                index, images, base = _read_head(file, os.fstat(file.fileno()).st_size, name)
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if weight_folder is None and index.weight_folder is not None:
                weight_folder = os.path.normpath(os.path.join(_folder_of(source), index.weight_folder))
    except OSError as error:
        raise FileError(f"cannot read {name}: {error.strerror or error}") from error
    data, keys, weights = np.frombuffer(mapping, np.uint8)[base:], tuple(x.key for x in index.weights), list[Array]()
    if unknown := given.keys() - keys:
        raise OptionError(f"{name} has no weight with the key {unknown.pop()!r}. Model.weights lists its keys.")
    for place in index.weights:
        if place.key in given:
            weights.append(borrow_weight(given[place.key], place.key, place.size))
        elif place.offset is not None:
            weights.append(data[place.offset : place.offset + place.size])
        elif weight_folder is not None:
            weights.append(map_weight(os.fspath(weight_folder), place.key, place.size))
        else:
            raise FileError(f"{name} has its large weights in a folder. Name it with weight_folder=.")
    _advise(mapping, base, [index.weights[number] for number in index.description.tables])
    mapped = frozenset(() if isinstance(source, bytes) else (n for n, key in enumerate(keys) if key not in given))
    checksums = tuple(None if place.key in given else place.checksum for place in index.weights)
    return Package(index.description, images, tuple(weights), keys, mapped, checksums)


def _advise(mapping: mmap.mmap, base: int, tables: Sequence[StoredWeight]) -> None:
    # Pages that are not yet cached are then read in as huge ones, which processes share like any others.
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    for table in tables:
        if table.offset is not None and table.size >= _LARGE:
            # Reading ahead would cache the table in large pieces.
            with suppress(OSError):
                for advice in (mmap.MADV_RANDOM, mmap.MADV_NOHUGEPAGE):
                    mapping.madvise(advice, (base + table.offset) // mmap.PAGESIZE * mmap.PAGESIZE, table.size)


def check_weights(path: FilePath, weight_folder: FilePath | None = None) -> int:
    """Test what loading skips, the checksum of each weight, and give their number."""
    package = read_package(path, weight_folder)
    refuse_damage(package, name_of(path))
    return len(package.weights)


def refuse_damage(package: Package, subject: str) -> None:
    damaged = [
        f"number {number} ({weight.size:,} bytes, key {key})"
        for number, (weight, key, checksum) in enumerate(zip(package.weights, package.keys, package.checksums))
        if checksum is not None and zlib.crc32(weight.data) != checksum
    ]
    if damaged:
        listed = ", ".join(damaged[:_LISTED]) + f" and {len(damaged) - _LISTED} more" * (len(damaged) > _LISTED)
        raise FileError(
            f"{subject} is damaged: the checksum fails for {len(damaged)} of its {len(package.weights)} weights: "
            f"{listed}. Copy or compile it again."
        )


def name_of(source: FilePath | bytes) -> str:
    return "the model in memory" if isinstance(source, bytes) else os.fspath(source)


def _folder_of(path: FilePath) -> str:
    return os.path.dirname(os.path.realpath(path))


def _read_head(file: BinaryIO, actual: int, name: str) -> tuple[Index, tuple[Image, ...], int]:
    """The index, the images, and where the weights start, of a file of `actual` bytes."""
    preamble = file.read(_PREAMBLE)
    if not preamble:
        raise FileError(f"{name} is empty")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise FileError(f"{name} is {_foreign(preamble + file.read(HEAD_BYTES))}")
    if len(preamble) < _PREAMBLE:
        raise FileError(f"{name} is cut short inside its header. Copy or compile it again.")
    _, version, index_bytes, code_bytes, expected = _HEADER.unpack_from(preamble)
    if version > VERSION:
        raise FileError(
            f"{name} has format version {version}, and this graphkiln reads up to {VERSION}. "
            "Upgrade graphkiln, unless the file is damaged."
        )
    body = file.read(index_bytes + code_bytes) if index_bytes + code_bytes <= actual else b""
    intact = zlib.crc32(preamble[: _HEADER.size] + body) == int.from_bytes(preamble[_HEADER.size :], "little")
    if actual < expected and (intact or len(body) < index_bytes + code_bytes):
        raise FileError(f"{name} is cut short: it has {actual:,} of {expected:,} bytes. Copy or compile it again.")
    if not intact:
        raise FileError(f"{name} is damaged: its description or code fails its checksum. Copy or compile it again.")
    # Bytes that were put in anywhere would have moved the weights, which loading does not read.
    if actual > expected:
        raise FileError(f"{name} is damaged: it has {actual:,} bytes, not {expected:,}. Copy or compile it again.")

    base, images, at = _align(_PREAMBLE + len(body), PAGE), [], index_bytes
    with within(f"the index of {name}"):
        index = decode_index(body[:index_bytes], code_bytes, actual - base)
    for image in index.images:
        images.append(Image(body[at : at + image.size], image.entries, image.functions))
        at += image.size
    return index, tuple(images), base


def _foreign(head: bytes) -> str:
    if identify(head) is Kind.KILN:
        return "damaged at its start, as by a transfer in text mode. Copy or compile it again."
    return impostor(head, Kind.KILN) or "not a .kiln file. To make one from a model, use `graphkiln compile`."
