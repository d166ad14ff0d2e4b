"""Tensors that share memory. One of them, the owner, holds the value, and the others are views of it."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import torch

from graphkiln import ops
from graphkiln.base.errors import UnsupportedError, within
from graphkiln.format.description import Strides
from graphkiln.frontends.torch.complexes import Complex, constant_of, tensors_of
from graphkiln.frontends.torch.operators.views import write_view
from graphkiln.frontends.torch.tensors import check_tensor, to_array
from graphkiln.graph import Value, label_new_nodes
from graphkiln.ops.control.variables import State
from graphkiln.ops.math.arranging import flat


class Owners:
    """Finds each tensor's owner: the first that it was shown that holds all of its elements."""

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._by_storage: dict[int, list[torch.Tensor]] = {}
        self._owners: dict[torch.Tensor, torch.Tensor] = {}
        self.add(tensors)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in sorted(tensors, key=lambda x: (-x.numel(), not x.is_contiguous())):
            self.of(tensor)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in self._owners:
            check_tensor(tensor)
            others = self._neighbours(tensor)
            self._owners[tensor] = next((other for other in others if _holds(other, tensor)), tensor)
            if self._owners[tensor] is tensor:
                others.append(tensor)
        return self._owners[tensor]

    def overlapping(self, owner: torch.Tensor) -> list[torch.Tensor]:
        """The other owners with which it has some memory in common."""
        near = (x for x in self._neighbours(owner) if x is not owner and _span(x)[0] < _span(owner)[1])
        return [x for x in near if _span(owner)[0] < _span(x)[1] and np.shares_memory(_bytes(x), _bytes(owner))]

    def _neighbours(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self._by_storage.setdefault(tensor.untyped_storage().data_ptr(), []) if tensor.numel() else []


def is_whole(view: torch.Tensor, owner: torch.Tensor) -> bool:
    """Whether it shows all of the owner, as it is."""
    steps = ([step for step, n in zip(x.stride(), x.shape) if n > 1] for x in (view, owner))
    return view is owner or (view.data_ptr(), view.shape, next(steps)) == (owner.data_ptr(), owner.shape, next(steps))


def _span(x: torch.Tensor) -> tuple[int, int]:
    reach = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))
    return x.data_ptr(), x.data_ptr() + reach * x.element_size()


def _bytes(x: torch.Tensor) -> np.ndarray:
    return to_array(torch.view_as_real(x.conj() if x.is_conj() else x) if x.is_complex() else x)


def _holds(owner: torch.Tensor, view: torch.Tensor) -> bool:
    if (owner.dtype, owner.is_neg(), owner.is_conj()) != (view.dtype, view.is_neg(), view.is_conj()):
        return False
    (low, high), (start, end) = _span(owner), _span(view)
    return is_whole(view, owner) or (owner.is_contiguous() and low <= start and end <= high)


class Values:
    """The value in the graph of each real tensor. Those that are declared are variables, and the others constants."""

    def __init__(
        self,
        owners: Owners,
        state: State,
        constant: Callable[[str, torch.Tensor], Value | Complex] = lambda _, tensor: constant_of(tensor),
    ) -> None:
        self._owners, self._state, self._constant = owners, state, constant
        self._names: dict[torch.Tensor, str] = {}
        self._values: dict[torch.Tensor, Value | Complex] = {}

    def declare(self, tensors: Mapping[str, torch.Tensor], public: Collection[str], copy: bool = True) -> None:
        """Make variables of these, whose owners must be among them. The `public` names are a state dict's."""
        ordered = sorted(tensors.items(), key=lambda pair: not is_whole(pair[1], self._owners.of(pair[1])))
        for name, tensor in ordered:
            with within(repr(name)):
                owner, first = self._owners.of(tensor), to_array(tensor)
                if owner not in self._names:
                    self._state.declare(name, first.copy() if copy else first, auxiliary=name not in public)
                    self._names[owner] = name
                elif name in public:
                    layout = None if is_whole(tensor, owner) else _layout(tensor, owner)
                    self._state.alias(name, self._names[owner], first, layout)

    def refuse_overlaps(self, changed: Iterable[torch.Tensor], used: Iterable[torch.Tensor]) -> None:
        seen = {*self._names, *map(self._owners.of, used)}
        for owner in set(map(self._owners.of, changed)) & self._names.keys():
            if not seen.isdisjoint(self._owners.overlapping(owner)):
                raise UnsupportedError(
                    f"{self._names[owner]!r} changes, and shares memory with a tensor that is no view of it. "
                    "Give one of them memory of its own, with clone()."
                )

    def get(self, tensor: torch.Tensor, name: str = "") -> Value | Complex:
        owner = self._owners.of(tensor)
        if owner in self._names:
            return _view(self._state[self._names[owner]], tensor, owner)
        key = owner if is_whole(tensor, owner) else tensor
        if key not in self._values:
            self._values[key] = self._constant(name, tensor)
            if name:
                label_new_nodes(tensors_of(self._values[key]), name)
        return self._values[key]

    def set(self, tensor: torch.Tensor, value: Value) -> None:
        """One that is no variable just stands for this value from now on."""
        if (owner := self._owners.of(tensor)) not in self._names:
            self._values[owner] = value
            return
        old = self._state[name := self._names[owner]]
        new = value if is_whole(tensor, owner) else write_view(old, value, lambda x: _view(x, tensor, owner))
        self._state[name] = ops.cast(new, old.dtype)


def _layout(view: torch.Tensor, owner: torch.Tensor) -> Strides:
    return Strides(int(view.storage_offset() - owner.storage_offset()), view.stride())


def _view(whole: Value, view: torch.Tensor, owner: torch.Tensor) -> Value:
    if is_whole(view, owner):
        return whole
    layout = _layout(view, owner)
    return ops.reindex(
        flat(whole), tuple(view.shape), lambda *i: [layout.offset + sum(n * step for n, step in zip(i, layout.strides))]
    )
