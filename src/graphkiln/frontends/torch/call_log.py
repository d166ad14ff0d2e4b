"""The operators that some Python calls, in a form that compares between a trace and a run in eager mode."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary


class Seen(NamedTuple):
    """A tensor. Its `source` is the name of the result that it is, or else itself, since it was there before."""

    source: Any
    shape: tuple[int, ...]


class Call(NamedTuple):
    """`form` has the operator and the nesting of its arguments."""

    form: Any
    arguments: list[Any]
    results: list[Seen]


class CallLog(TorchDispatchMode):
    def __init__(self, given: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        # Weak, since autograd copies a gradient that anyone else holds.
        self._names: Any = WeakIdKeyDictionary({x: name for name, x in given.items()})

    def add(self, what: Any, arguments: Any, results: Sequence[torch.Tensor] = ()) -> None:
        leaves, layout = pytree.tree_flatten(arguments)
        seen = [self._seen(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        for number, x in enumerate(results):
            self._names[x] = f"%{len(self.calls)}.{number}"
        self.calls.append(Call((what, layout), seen, [*map(self._seen, results)]))

    def _seen(self, x: torch.Tensor) -> Seen:
        return Seen(self._names.get(x, x), tuple(x.shape))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.lift_fresh.default:  # what `torch.tensor` has just made
            self.add(func, (), [result])
            with _disable_current_modes():
                self.calls[-1].arguments.append(args[0].clone())
            return result
        results, formal = result if isinstance(result, tuple) else [result], func._schema.returns
        fresh = [x for x, own in zip(results, formal) if not (own.alias_info and own.alias_info.is_write)]
        self.add(func, (args, kwargs or {}), [x for x in pytree.tree_leaves(fresh) if isinstance(x, torch.Tensor)])
        return result
