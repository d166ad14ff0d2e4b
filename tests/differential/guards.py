"""Memory between pages that may not be touched, so that a stray access is a signal."""

import ctypes
import mmap

import numpy as np

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_PAGE, _NO_ACCESS = mmap.PAGESIZE, 0


class Guards:
    """An allocator whose blocks lie flush against the guard after them, or else the one before."""

    def __init__(self, flush_end):
        self.flush_end = flush_end

    def allocate(self, size, alignment=64):
        room = size + -size % _PAGE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
        for offset in (0, _PAGE + room):
            assert _protect(pages.ctypes.data + offset, _PAGE, _NO_ACCESS) == 0
        start = _PAGE + ((room - size) // alignment * alignment if self.flush_end else 0)
        # NaN in every float type, so that reading before writing shows.
        pages[_PAGE : _PAGE + room] = 0xFF
        return pages[start : start + size]

    def free(self, block):
        """The pages go with their last view."""

    def empty_like(self, array, alignment=None):
        return self.allocate(array.nbytes, alignment or array.itemsize).view(array.dtype).reshape(array.shape)

    def copy(self, array, alignment=None):
        copy = self.empty_like(array, alignment)
        copy[...] = array
        return copy

    def read_only(self, array, alignment=None):
        copy = self.copy(array, alignment)
        if copy.size:
            offset = copy.ctypes.data % _PAGE
            assert _protect(copy.ctypes.data - offset, offset + copy.nbytes, mmap.PROT_READ) == 0
        return copy
