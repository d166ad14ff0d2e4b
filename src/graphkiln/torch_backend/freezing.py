"""Parameters as constants, for as long as they stay the same."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphkiln.base.dtypes import Array
from graphkiln.frontends.torch.tensors import to_array

Call = Callable[[Sequence[Any]], list[Any]]
# A tensor that has changed this often is being trained or used as state, and would compile at every call.
_MOST_CHANGES = 2
# Reading all of a large weight would cost as much as the product that it is for.
_WHOLE_BYTES, _SAMPLES = 1 << 15, 64


class _Watch:
    """Notices a change to a tensor. A write through `.data` or NumPy leaves its version, so elements are read too."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # The sample holds on to the memory, so no other takes its address.
        self._sample = _sample(tensor.detach())
        self._state = self._read(tensor)

    def _read(self, tensor: torch.Tensor) -> object:
        return tensor.data_ptr(), tensor.is_inference() or tensor._version, self._sample.tobytes()

    def changed(self, tensor: torch.Tensor) -> bool:
        return self._read(tensor) != self._state


def _sample(tensor: torch.Tensor) -> Array:
    """A view of some of the elements, or all of a small tensor's."""
    stored = tensor.conj() if tensor.is_conj() else tensor
    array = to_array(torch.view_as_real(stored) if stored.is_complex() else stored)
    if array.nbytes <= _WHOLE_BYTES:
        return array
    if np.may_share_memory(flat := array.ravel("K"), array):
        return flat[:: flat.size // _SAMPLES | 1]
    return array[tuple(slice(None, None, -(-n // 8)) for n in array.shape)]


@dataclass(frozen=True)
class _Frozen:
    """`owners` forget the model when one of its tensors goes."""

    call: Call
    watches: dict[int, _Watch]
    changes: Counter[int]
    owners: list[weakref.ref[torch.Tensor]]


def freezing(build: Callable[[Mapping[int, torch.Tensor]], Call], positions: Sequence[int]) -> Call:
    """`build` compiles the graph, with the given arguments as constants."""
    # Dynamo calls one graph for all modules of the same kind, so there is a model for each set of tensors.
    models: dict[tuple[int, ...], _Frozen] = {}

    def freeze(key: tuple[int, ...], arguments: Sequence[Any], changes: Counter[int]) -> _Frozen:
        watches = {n: _Watch(arguments[n]) for n in positions if changes[n] < _MOST_CHANGES}
        owners = [weakref.ref(arguments[n], lambda _: models.pop(key, None)) for n in positions]
        models[key] = model = _Frozen(build({n: arguments[n].detach() for n in watches}), watches, changes, owners)
        return model

    def call(arguments: Sequence[Any]) -> list[Any]:
        if (model := models.get(key := tuple([id(arguments[n]) for n in positions]))) is None:
            model = freeze(key, arguments, Counter())
        elif changed := [n for n, watch in model.watches.items() if watch.changed(arguments[n])]:
            model = freeze(key, arguments, model.changes + Counter(changed))
        return model.call(arguments)

    return call
