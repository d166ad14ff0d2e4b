"""Weights that lie outside a .kiln file: in a folder that models share, or in the caller's memory.

A weight's key is the SHA-256 of its bytes. In a folder it is a file of that name, which holds those bytes alone.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, OptionError
from graphkiln.base.files import write_atomically
from graphkiln.base.reading import HEAD_BYTES, identify, open_to_read
from graphkiln.format import abi

_MAP_FIXED = 0x10


def key_of(weight: Array) -> str:
    import hashlib  # it brings in OpenSSL, which loading and running do not need

    return hashlib.sha256(weight.data).hexdigest()


def store_weight(folder: str, key: str, weight: Array) -> None:
    """Write the weight, unless a sound copy is there already."""
    with suppress(FileError):
        if key_of(map_weight(folder, key, weight.size)) == key:
            return
    with write_atomically(os.path.join(folder, key)) as file:
        file.write(weight.data)


def map_weight(folder: str, key: str, size: int) -> Array:
    path = os.path.join(folder, key)
    try:
        with open_to_read(path) as file:
            if (actual := os.fstat(file.fileno()).st_size) != size:
                problem = f"has {actual:,} bytes and should have {size:,}. Copy or save it again."
                found = identify(file.read(HEAD_BYTES))
                raise FileError(f"the weight {path} " + (f"is {found.title}. {found.advice}" if found else problem))
            return _map(file.fileno(), size)
    except OSError as error:
        raise FileError(
            f"cannot read the weight {path}: {error.strerror or error}. "
            "Keep the weight folder in its place relative to the .kiln file, or name it with weight_folder=."
        ) from error


def _map(descriptor: int, size: int) -> Array:
    # Python's own map of a file keeps a descriptor open, and a model may have more weights than a process may have
    # descriptors. So the file goes over anonymous pages, which Python unmaps when their last view is gone.
    pages = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_ssize_t
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    if call(pages.ctypes.data, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pages


def borrow_weight(buffer: Any, key: str, size: int) -> Array:
    """The caller's buffer as a weight, without a copy."""
    try:
        plain = isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous
        weight: Array = buffer.reshape(-1).view(np.uint8) if plain else np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise OptionError(f"weight {key} must be a C-contiguous buffer: {error}") from error
    if weight.size != size:
        raise OptionError(f"weight {key} has {size:,} bytes, and the buffer given for it has {weight.size:,}")
    if size and weight.ctypes.data % abi.ALIGNMENT:
        raise OptionError(f"the buffer for weight {key} must be aligned to {abi.ALIGNMENT} bytes, as an mmap is")
    return weight
