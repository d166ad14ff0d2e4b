"""Pages, aligned blocks, mapped files, and the addresses of arrays."""

import ctypes
import math
import mmap
import os
from contextlib import suppress

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

# Two cache lines, which processors fetch together.
_LINES, _HUGE_PAGE = 128, 2 << 20
_MAP_FIXED = 0x10
_OBJECT_HEAD, _word_at = object.__basicsize__, ctypes.c_ssize_t.from_address


def address_of(array: Array) -> int:
    # The data pointer is the first field of an array, in NumPy's stable ABI. `array.ctypes` takes ten times as long.
    return _word_at(id(array) + _OBJECT_HEAD).value


def tensor_of(array: Array) -> int:
    """The address of an `abi.Tensor`. The first fields of NumPy's array are just that, in its stable ABI."""
    return id(array) + _OBJECT_HEAD


def memory_at(address: int, size: int) -> Array:
    """Bytes that something else owns, and must keep."""
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def map_pages(size: int) -> int:
    """The address of zeroed pages that stay until they are unmapped."""
    address: int = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == -1:
        raise RunError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return address


def allocate(size: int, alignment: int = 1) -> Array:
    """Zeroed bytes that start on a cache line, at least. A large block gets huge pages where the system allows them."""
    try:
        if size < _HUGE_PAGE:
            alignment = math.lcm(alignment, _LINES)
            block = np.zeros(size + alignment, np.uint8)
        else:
            alignment = math.lcm(alignment, _HUGE_PAGE)
            mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            block = np.frombuffer(mapping, np.uint8)
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE, -address_of(block) % alignment, size - size % _HUGE_PAGE)
    except (MemoryError, OSError, OverflowError, ValueError) as error:
        raise RunError(f"cannot allocate {size:,} bytes") from error
    start = -address_of(block) % alignment
    return block[start : start + size]


def allocate_words(count: int) -> Array:
    return allocate(8 * count).view(np.int64)


def require_room(size: int, job: str) -> None:
    """Fail now if this much cannot be had, ahead of foreign code that would end the process instead."""
    try:
        mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS).close()
    except OSError:
        raise RunError(f"there is not enough memory to {job}, which may take {size:,} bytes") from None


def zero_pages(size: int, writable: bool = True) -> Array:
    """Zeros that start on a page and take no memory until they are written. It raises OSError if there is no room."""
    mapping = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8, size)


def move_pages(source: Array, destination: Array) -> None:
    """Copy between the bytes of two `zero_pages`, and free the source on the way, so that both are never resident."""
    for start in range(0, len(source), 8 * _HUGE_PAGE):
        piece = source[start : start + 8 * _HUGE_PAGE]
        destination[start : start + len(piece)] = piece
        libc.madvise(address_of(piece), len(piece), mmap.MADV_DONTNEED)


def map_file(descriptor: int, sparse: bool = False) -> Array:
    """A whole file, read-only. If it is to be read in `sparse` places, the system reads nothing ahead."""
    # Python's own map of a file keeps a descriptor open, and a model may have more weights than a process may have
    # descriptors. So the file goes over anonymous pages, which Python unmaps when their last view is gone.
    pages = zero_pages(size := os.fstat(descriptor).st_size, writable=False)
    if size and libc.mmap(address_of(pages), size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    libc.madvise(address_of(pages), size, mmap.MADV_RANDOM if sparse else mmap.MADV_HUGEPAGE)
    return pages


def bases_of(array: Array) -> list[object]:
    """An array, and all that lies between it and the owner of its memory."""
    found: list[object] = [array]
    while (base := getattr(found[-1], "obj" if isinstance(found[-1], memoryview) else "base", None)) is not None:
        found.append(base)
    return found


def drop_pages(array: Array) -> None:
    """What has been copied from a mapped file need not stay resident. It comes back if it is read again."""
    if array.size and isinstance(root := bases_of(array)[-1], mmap.mmap) and memoryview(root).readonly:
        start, end = np.lib.array_utils.byte_bounds(array)
        libc.madvise(start - start % mmap.PAGESIZE, end - start, mmap.MADV_DONTNEED)


def same_bytes(a: Array, b: Array) -> bool:
    """Of two arrays of one size that have no gaps."""
    return not libc.memcmp(address_of(a), address_of(b), a.nbytes)


def trim_heap() -> None:
    """glibc keeps what has been freed."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def peak_resident_bytes() -> int | None:
    # Not getrusage, whose peak starts from that of the parent process.
    with suppress(OSError), open("/proc/self/status") as lines:
        for line in lines:
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return None
