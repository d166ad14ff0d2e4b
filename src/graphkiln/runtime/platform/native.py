"""What the runtime needs from the operating system: executable pages, aligned memory, processor flags."""

import ctypes
import math
import mmap
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, RunError
from graphkiln.format import abi
from graphkiln.format.description import Image

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

ARCHITECTURE, SYSTEM = os.uname().machine, sys.platform
_HUGE_PAGE = 2 << 20
_OBJECT_HEAD, _word_at = object.__basicsize__, ctypes.c_ssize_t.from_address


def map_pages(size: int) -> int:
    """The address of zeroed pages that stay until they are unmapped."""
    address: int = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if address == -1:
        raise RunError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return address


def map_code(image: Image) -> int:
    """Copy code into pages that are first writable and then executable, never both."""
    address = map_pages(len(code := image.code))
    ctypes.memmove(address, code, len(code))
    if ARCHITECTURE == "aarch64":
        # Arm's instruction cache does not see stores. Without libgcc this is left to Linux, which also cleans a
        # fresh page when it first becomes executable.
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](*map(ctypes.c_void_p, (address, address + len(code))))
    if libc.mprotect(address, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
        raise RunError(f"this system forbids generated code: mprotect says {os.strerror(ctypes.get_errno())}")
    if _names_wanted():
        _write_perf_map(address, image)
    return address


def _names_wanted() -> bool:
    return os.environ.get("GRAPHKILN_PERF_MAP", "0") not in ("", "0")


def _write_perf_map(address: int, image: Image) -> None:
    """Name the functions in the file where `perf` looks for those of generated code."""
    path = f"/tmp/perf-{os.getpid()}.map"
    lines = "".join(f"{address + start:x} {size:x} graphkiln:{name}\n" for start, size, name in image.functions)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.write(lines.encode())
    except OSError as error:
        raise FileError(f"GRAPHKILN_PERF_MAP is set, and {path} cannot be written: {error.strerror}") from error


class Code:
    """An image in memory. Keep it for as long as its functions are in use."""

    def __init__(self, image: Image) -> None:
        self.image, self._address = image, map_code(image)
        # An address that has a name must never hold other code.
        if not _names_wanted():
            # Not at exit, when a daemon thread may still be inside it.
            weakref.finalize(self, libc.munmap, self._address, len(image.code)).atexit = False

    def address(self, entry: str) -> int:
        return self._address + self.image.entries[entry]

    def function(self, entry: str, arguments: int, brief: bool = False) -> Callable[..., int]:
        """An entry whose arguments are addresses or int64s. Calling it releases the GIL, unless it is `brief`."""
        prototype = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
        return prototype(ctypes.c_int64, *[ctypes.c_int64] * arguments)(self.address(entry))


def address_of(array: Array) -> int:
    # The data pointer is the first field of an array, in NumPy's stable ABI. `array.ctypes` takes ten times as long.
    return _word_at(id(array) + _OBJECT_HEAD).value


def allocate(size: int, alignment: int = 1) -> Array:
    """Zeroed bytes that start on a cache line, at least. A large block gets huge pages where the system allows them."""
    try:
        if size < _HUGE_PAGE:
            alignment = math.lcm(alignment, 2 * abi.ALIGNMENT)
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


def require_room(size: int, job: str) -> None:
    """Fail now if this much cannot be had, ahead of foreign code that would end the process instead."""
    try:
        mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS).close()
    except OSError:
        raise RunError(f"there is not enough memory to {job}, which may take {size:,} bytes") from None


def allocate_words(count: int) -> Array:
    return allocate(8 * count).view(np.int64)


def can_run(architecture: str, features: tuple[str, ...]) -> bool:
    # Under an emulator the flags may be those of the real processor, so they alone prove nothing.
    return architecture == ARCHITECTURE and processor_flags().issuperset(features)


@cache
def processor_flags() -> frozenset[str]:
    """The features that both the processor and the kernel support."""
    return frozenset(_processor_fact("flags", "Features").split())


def processor_identity() -> tuple[str, str, list[str], int | None]:
    """What tells this processor from one for which target="native" or tuning might choose otherwise."""
    return ARCHITECTURE, _processor_fact("model name", "CPU part"), sorted(processor_flags()), os.cpu_count()


def _processor_fact(*names: str) -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(names):
                return line.partition(":")[2].strip()
    return ""


def tensor_of(array: Array) -> int:
    """The address of an `abi.Tensor`. The first fields of NumPy's array are just that, in its stable ABI."""
    return id(array) + _OBJECT_HEAD


def memory_at(address: int, size: int) -> Array:
    """Bytes that something else owns, and must keep."""
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def system_function(name: str) -> int:
    """The address of a function of the C library, or of Python's own."""
    return ctypes.cast(getattr(ctypes.pythonapi if name.startswith("Py") else libc, name), ctypes.c_void_p).value or 0


@cache
def python_caller() -> tuple[int, object]:
    """A C function of (a Python callable, a word) that makes that call, and the object that keeps it alive."""
    function = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)(operator.call)
    return ctypes.cast(function, ctypes.c_void_p).value or 0, function


def handle_signals() -> None:
    ctypes.pythonapi.PyErr_CheckSignals()


def restore_exception(words: Iterable[int]) -> None:
    """Raise what PyErr_Fetch gave."""
    ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, words))


class Semaphore:
    """The system's own, in memory that generated code sees too."""

    def __init__(self, address: int, count: int = 0) -> None:
        self._address = ctypes.c_void_p(address)
        libc.sem_init(self._address, 0, count)

    def post(self) -> None:
        libc.sem_post(self._address)

    def wait(self) -> bool:
        """False if a signal came first."""
        return not libc.sem_wait(self._address)


def start_thread(function: int, argument: int) -> bool:
    thread = ctypes.c_void_p()
    return not libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(function), ctypes.c_void_p(argument))
