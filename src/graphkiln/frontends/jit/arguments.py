"""How the arrays of a call lie in memory, which matters to a function that writes in place."""

from collections.abc import Sequence
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError
from graphkiln.frontends.jit.memory import Overlap, Place
from graphkiln.runtime.platform.memory import address_of

# An array's strides, whether it may be written to, and where it starts if its bytes meet others'. A scalar has None.
Storage = tuple[tuple[int, ...], bool, "Start | None"] | None


class Start(NamedTuple):
    """So many bytes after the start of another array, which stands for the whole group."""

    group: int
    offset: int


def storage_of(leaves: Sequence[Any]) -> tuple[Storage, ...]:
    arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, np.ndarray)}
    starts = {} if len({id(x) for x in arrays.values() if x.flags.owndata}) == len(arrays) else _starts(arrays)
    return tuple([(x.strides, x.flags.writeable, starts.get(n)) if n in arrays else None for n, x in enumerate(leaves)])


def _starts(arrays: dict[int, Array]) -> dict[int, Start]:
    starts, first, end = {}, 0, 0
    for (low, high), n in sorted((byte_bounds(x), n) for n, x in arrays.items() if x.size):
        if low < end:
            starts[first], starts[n] = Start(first, 0), Start(first, address_of(arrays[n]) - address_of(arrays[first]))
        else:
            first = n
        end = max(end, high)
    return starts


def lay_out(places: Sequence[Place], leaves: Sequence[Any], storage: Sequence[Storage]) -> None:
    """Make the traced arguments lie as the real ones do."""
    groups: dict[int, list[tuple[Place, Array]]] = {}
    for place, x, found in zip(places, leaves, storage):
        if found is not None and not place.held.weak:
            strides, place.writable, start = found
            whole = not any(stride % x.itemsize for stride in strides)
            place.strides, place.is_scalar = tuple(stride // x.itemsize for stride in strides) if whole else None, False
            if start:
                groups.setdefault(start.group, []).append((place, x))
    for group in groups.values():
        for (place, x), (other, y) in permutations(group, 2):
            if np.shares_memory(x, y):
                place.memory.overlaps.append(Overlap(other, partial(_common, y, x)))


def _common(a: Array, b: Array) -> tuple[Array, Array] | None:
    """The positions in `a` of the elements that it shares with `b`, and theirs in `b`. None if the two are the same."""
    if (address_of(a), a.dtype, a.shape, a.strides) == (address_of(b), b.dtype, b.shape, b.strides):
        return None
    own, theirs = _addresses(a), _addresses(b)
    if a.dtype != b.dtype or np.ptp(np.concatenate([own, theirs]) % a.itemsize):
        raise InputError(
            "the function changes an argument in place whose bytes another argument reads as other elements. "
            "Pass a copy of one of them."
        )
    positions, order = np.flatnonzero(np.isin(own, theirs)), np.argsort(theirs)
    return positions, order[np.searchsorted(theirs, own[positions], sorter=order)]


def _addresses(x: Array) -> Array:
    steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(x.shape, x.strides)))
    return np.ravel(sum(steps, address_of(x)))
