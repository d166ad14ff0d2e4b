"""Setting and reading a model's variables between runs."""

import operator
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import starmap
from typing import Any

import numpy as np

from graphkiln.base import limits
from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import InputError, suggest
from graphkiln.format.description import Package, Port
from graphkiln.runtime.feed import accept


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
    description = package.description
    variables = [v for v in description.variables if v.port.name in state and not v.same_as]
    numbers = [v.initial for v in variables if v.initial is not None]
    stored, values = dict(zip(numbers, package.weights.fetch(numbers))), list[tuple[Array, Array]]()
    for variable in variables:
        block = state[variable.port.name].reshape(-1).view(np.uint8)
        if variable.random:
            values.append((block, _random_bytes(block.size)))
        elif variable.initial is not None:
            values.append((block, stored[variable.initial]))
        elif not zeroed:
            values.append((block, np.zeros((), np.uint8)))
    copy_all(values)
    read = {n for variant in description.variants for n in variant.weights}
    package.weights.release(set(numbers) - read - {port.default.weight for port in description.inputs if port.default})


def _random_bytes(count: int) -> Array:
    """From PyTorch's generator in a program that has one, so that `torch.manual_seed` decides them."""
    if torch := sys.modules.get("torch"):
        return np.array(torch.randint(256, (count,), device="cpu").tolist(), np.uint8)
    return np.frombuffer(os.urandom(count), np.uint8)


def copy_all(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copy each (destination, source). No Python runs in between, so no signal's handler can see or leave a part."""
    deque(starmap(operator.setitem, [(destination, ..., source) for destination, source in pairs]), maxlen=0)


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
