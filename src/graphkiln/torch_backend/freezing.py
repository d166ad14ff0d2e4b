"""Parameters as constants, for as long as they stay the same."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._guards import TracingContext

from graphkiln.base.dtypes import Array
from graphkiln.format.weights import WeightStore
from graphkiln.frontends.torch.tensors import to_array
from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.platform.memory import allocate
from graphkiln.torch_backend.partition import Call, is_view

aten = torch.ops.aten

# A tensor that has changed this often is being trained or used as state, and would compile at every call.
_MOST_CHANGES = 2
# Reading all of a large weight would cost as much as the product that it is for.
_WHOLE_BYTES, _SAMPLES = 1 << 15, 64
# With so few rows, a product with a weight of this size waits for memory whether the weight is packed or not.
_FEW_ROWS, _LARGE_BYTES = 4, 1 << 18

# The weights of all frozen models, by their contents.
_weights = weakref.WeakValueDictionary[str, Array]()


def worth_freezing(module: fx.GraphModule) -> set[fx.Node]:
    """The parameters and buffers that the graph does not write to, but for large ones that it reads well in place."""
    facts, nodes = TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    assert facts is not None
    unchanging = (nodes[n] for n in facts.static_input_indices if not facts.input_info[n].mutates_data)
    return {x for x in unchanging if not (_is_large(x.meta["val"]) and _is_read_in_place(x))}


def _is_large(example: Any) -> bool:
    size = example.numel() * example.element_size() if isinstance(example, torch.Tensor) else 0
    return isinstance(size, int) and size >= _LARGE_BYTES


def _is_read_in_place(weight: fx.Node) -> bool:
    def suits(user: fx.Node) -> bool:
        if user.target in (aten.mm.default, aten.addmm.default):
            return user.args[-1] is weight and isinstance(rows := user.meta["val"].shape[0], int) and rows <= _FEW_ROWS
        return _is_read_in_place(user) if is_view(user) else user.target is aten.embedding.default

    return all(map(suits, weight.users))


def with_shared_weights(model: Model) -> Model:
    """A module has a graph for each of several shapes, and most of their packed weights are the same."""
    package = package_of(model)
    keys = package.weights.keys()
    known = [_weights.get(key) for key in keys]
    # Weights from the compile cache lie in one block, all of which any of them would keep.
    keep = _copy if any(x is not None for x in known) else np.asarray
    arrays = [keep(own) if x is None else x for x, own in zip(known, package.weights)]
    _weights.update(zip(keys, arrays))
    return Model(replace(package, weights=WeightStore(arrays)))


def _copy(weight: Array) -> Array:
    np.copyto(block := allocate(weight.size), weight)
    return block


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
