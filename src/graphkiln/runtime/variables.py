"""Setting and reading a model's variables between runs."""

import mmap
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from graphkiln.base import limits
from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import InputError, suggest
from graphkiln.format.description import Package, Port
from graphkiln.runtime.feed import accept
from graphkiln.runtime.native import address_of, libc


class Snapshot(Mapping[str, Array]):
    """The variables as they were when it was made. Each is copied when it is first read, or before it changes."""

    def __init__(self, state: Mapping[str, Array], lock: AbstractContextManager[Any]) -> None:
        self._arrays, self._shared, self._lock = dict(state), set(state), lock

    def __getitem__(self, name: str) -> Array:
        if name in self._shared:
            with self._lock, limits.needing_memory(f"copy the variable {name!r}"):
                if name in self._shared:
                    self._arrays[name] = self._arrays[name].copy()
                    self._shared.remove(name)
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

    def detach(self) -> None:
        for name in list(self._shared):
            _ = self[name]


def initialise(state: Mapping[str, Array], package: Package, zeroed: bool = False) -> None:
    """Give the variables in `state` their first values. If they are `zeroed` already, fresh pages stay untouched."""
    for variable in package.description.variables:
        if (array := state.get(variable.port.name)) is None:
            continue
        block = array.reshape(-1).view(np.uint8)
        if variable.initial is not None:
            block[:] = first = package.weights[variable.initial]
            if variable.initial in package.mapped:
                _drop_pages(first)
        elif not zeroed:
            block.fill(0)


def _drop_pages(weight: Array) -> None:
    """Only init reads a first value. Whatever else lies on these pages comes back from the file if it is needed."""
    if weight.size:
        before = address_of(weight) % mmap.PAGESIZE
        libc.madvise(address_of(weight) - before, before + weight.size, mmap.MADV_DONTNEED)


def accept_values(values: object, state: Mapping[str, Array]) -> dict[str, Array]:
    """New values for some variables, converted as a feed's are."""
    if not isinstance(values, Mapping):
        raise InputError(f"assign takes a mapping from the names of variables to values, not {type(values).__name__}")
    arrays = {}
    for name, value in values.items():
        if name not in state:
            raise InputError(f"the model has no variable {name!r}. {suggest(name, state)}")
        old = state[name]
        try:
            arrays[name] = new = accept(value, Port(name, dtype_of(old.dtype), old.shape))
        except InputError as error:
            raise InputError(str(error).replace("input", "variable", 1)) from None
        if new.shape != old.shape:
            raise InputError(f"variable {name!r} must have the shape {list(old.shape)}, not {list(new.shape)}")
    return arrays
