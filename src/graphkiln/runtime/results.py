"""Memory for a run's outputs: the caller's own, or blocks that come back once the caller has dropped them."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError, RunError, suggest
from graphkiln.format.description import Port
from graphkiln.runtime.native import address_of, allocate

# Below this, malloc recycles memory by itself. Above it, fresh pages cost more than most kernels do.
_RECYCLE_FROM = 1 << 16
# One for the result that the caller still holds, one for the run that replaces it.
_BLOCKS_KEPT = 2


class Recycler:
    """The recent blocks of one output. Every view of a block refers to its base, so the count of those tells."""

    def __init__(self) -> None:
        self._blocks: list[tuple[Array, int, int]] = []

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> tuple[Array, int]:
        """An array that nothing else refers to, and its address."""
        if size < _RECYCLE_FROM:
            try:
                return (array := np.empty(shape, dtype)), address_of(array)
            except ValueError as error:
                raise RunError(f"cannot make a result of shape {shape}: {error}") from None
        for block, unused, address in self._blocks:  # noqa: B007
            if size <= block.size <= 4 * size and sys.getrefcount(block.base) == unused:
                break
        else:
            block = allocate(size)
            address = address_of(block)
            self._blocks = [(block, sys.getrefcount(block.base), address), *self._blocks[: _BLOCKS_KEPT - 1]]
        return block[:size].view(dtype).reshape(shape), address


def destinations(
    out: Mapping[str, Array] | Sequence[Array | None],
    ports: Sequence[Port],
    inputs: Sequence[Array],
) -> list[Array | None]:
    """The caller's buffers in output order, with None where it gave none."""
    names = [port.name for port in ports]
    if not isinstance(out, Mapping):
        if not isinstance(out, Sequence) or len(out) != len(names):
            raise InputError(f"out= is a mapping by name or a list in the order {names}")
        return destinations({n: b for n, b in zip(names, out) if b is not None}, ports, inputs)
    for name in out:
        if name not in names:
            raise InputError(f"the model has no output {name!r}. {suggest(name, names)}")
    chosen: list[Array | None] = []
    for port in ports:
        buffer = _usable(out[port.name], port) if port.name in out else None
        others = (*inputs, *(b for b in chosen if b is not None))
        if buffer is not None and any(np.may_share_memory(buffer, other) for other in others):
            raise InputError(f"the buffer for output {port.name!r} overlaps an input or another output")
        chosen.append(buffer)
    return chosen


def _usable(buffer: Array, port: Port) -> Array:
    subject = f"the buffer for output {port.name!r}"
    if not isinstance(buffer, np.ndarray) or buffer.dtype != port.dtype.numpy:
        raise InputError(f"{subject} must be a NumPy array of {port.dtype}")
    if not (buffer.flags.c_contiguous and buffer.flags.writeable):
        raise InputError(f"{subject} must be C-contiguous and writable")
    return buffer


def cut(buffer: Array, port: Port, shape: tuple[int, ...]) -> Array:
    """The start of a caller's buffer, in the shape of its result."""
    if buffer.size < (size := math.prod(shape)):
        raise InputError(
            f"the buffer for output {port.name!r} is too small: "
            f"it has {buffer.size} elements, and the shape {shape} has {size}"
        )
    return buffer if buffer.shape == shape else buffer.reshape(-1)[:size].reshape(shape)
