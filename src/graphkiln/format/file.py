"""Reading and writing .kiln files.

    header | index (JSON) | the code of each image | padding to a page | weights

The header's CRC-32 covers the header's own fields, the index and the code. Each weight has a CRC-32 in the
index, which loading skips: it maps the weights without reading them.
"""

import json
import mmap
import os
import struct
import zlib
from typing import BinaryIO

import numpy as np

from graphkiln.base.errors import FileError
from graphkiln.base.files import write_atomically
from graphkiln.format import abi
from graphkiln.format.description import Description, Image, Package
from graphkiln.format.encoding import decode, encode

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1
PAGE = 4096
# Magic, version, then the bytes of the index, the code and the whole file. The checksum follows.
_HEADER = struct.Struct("<8sIQQQ")
_PREAMBLE = _HEADER.size + 4


def _align(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def write_package(package: Package, path: str | os.PathLike[str]) -> None:
    places, end = [], 0
    for weight in package.weights:
        start = _align(end, PAGE if weight.size >= PAGE else abi.ALIGNMENT)
        places.append([start, weight.size, zlib.crc32(weight.data)])
        end = start + weight.size
    images = [{"bytes": len(image.code), "entries": image.entries} for image in package.images]
    contents = {"description": encode(package.description), "images": images, "weights": places}
    index = json.dumps(contents, separators=(",", ":")).encode()
    code = b"".join(image.code for image in package.images)
    base = _align(_PREAMBLE + len(index) + len(code), PAGE)
    header = _HEADER.pack(MAGIC, VERSION, len(index), len(code), base + end)
    with write_atomically(path) as file:
        file.write(header + struct.pack("<I", zlib.crc32(header + index + code)) + index + code)
        for (start, _, _), weight in zip(places, package.weights):
            file.write(bytes(base + start - file.tell()))
            file.write(weight.data)
        file.write(bytes(base + end - file.tell()))


def read_package(path: str | os.PathLike[str]) -> Package:
    try:
        with open(path, "rb") as file:
            return _read(file, os.fspath(path))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error


def _read(file: BinaryIO, name: str) -> Package:
    preamble, actual = file.read(_PREAMBLE), os.fstat(file.fileno()).st_size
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
        images.append(Image(body[at : at + image["bytes"]], image["entries"]))
        at += image["bytes"]
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)[_align(_PREAMBLE + len(body), PAGE) :]
    weights = tuple(data[start : start + size] for start, size, _ in index["weights"])
    return Package(decode(Description, index["description"]), tuple(images), weights)
