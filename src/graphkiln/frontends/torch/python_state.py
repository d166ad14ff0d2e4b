"""The Python objects that a training step can reach, and so may change: attributes, containers and closures."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# A container longer than this is data, such as a vocabulary, and is not searched.
_LONGEST = 4096
_NOT_USERS = {*sys.stdlib_module_names, "torch", "numpy", "graphkiln"} - {"__main__"}


@dataclass(frozen=True)
class Place:
    """Where a tensor or a number is kept."""

    holder: Any
    key: Any
    value: Any

    def put(self, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


def find_places(roots: Mapping[str, object]) -> dict[str, Place]:
    """Every tensor and number by the shortest name that leads to it, which for a module's is that in its state dict."""
    return {name: place for name, place in _walk(roots) if isinstance(place.value, torch.Tensor | int | float)}


@contextmanager
def restoring(roots: Mapping[str, object]) -> Iterator[None]:
    """Put back whatever the body binds, adds or removes. The contents of tensors are not covered."""
    places = [place for _, place in _walk(roots)]
    holders = [*(place.holder for place in places), *(place.value for place in places)]
    holders += [x._buffers for x in (*holders, *roots.values()) if isinstance(x, torch.nn.Module)]
    holders += [vars(x) for x in (*holders, *roots.values()) if _is_plain(x)]
    # Of a function's globals only those that it names are ours to put back.
    namespaces = {id(x.__globals__) for x in (*holders, *roots.values()) if isinstance(x, FunctionType)}
    containers = {id(x): x for x in holders if isinstance(x, dict | list | deque | set) and id(x) not in namespaces}
    saved = [(x, list(x.items() if isinstance(x, dict) else x)) for x in containers.values()]
    try:
        yield
    finally:
        for container, items in saved:
            _refill(container, items)
        for place in places:
            if isinstance(place.holder, CellType) or id(place.holder) in namespaces:
                place.put(place.value)


def _refill(container: Any, items: list[Any]) -> None:
    def identities(entries: Any) -> list[int]:
        return [id(x) for entry in entries for x in (entry if isinstance(container, dict) else [entry])]

    if identities(container.items() if isinstance(container, dict) else container) != identities(items):
        container.clear()
        (container.extend if isinstance(container, MutableSequence) else container.update)(
            dict(items) if isinstance(container, MutableMapping) else items
        )


def _walk(roots: Mapping[str, object]) -> Iterator[tuple[str, Place]]:
    seen: dict[int, object] = {}
    for root_name, root in roots.items():
        pending = deque([(root_name, root)])
        while pending:
            name, value = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                for label, place in _children(value):
                    yield (path := ".".join(filter(None, (name, label)))), place
                    if not isinstance(place.value, int | float | str | None):
                        pending.append((path, place.value))


def _children(value: Any) -> Iterator[tuple[str, Place]]:
    if isinstance(value, dict | list | tuple | deque):
        pairs = (value.items() if isinstance(value, dict) else enumerate(value)) if len(value) <= _LONGEST else ()
        for number, (key, item) in enumerate(pairs):
            yield str(key if isinstance(key, str | int) else number), Place(value, key, item)
    elif isinstance(value, torch.Tensor):
        hooks = value._backward_hooks, value._post_accumulate_grad_hooks
        yield from _parts(*filter(None, hooks))
    elif isinstance(value, MethodType):
        yield from _parts(value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from _parts(value.func, value.args, value.keywords)
    elif isinstance(value, FunctionType) and _is_users(value.__module__ or ""):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with suppress(ValueError):  # it is empty
                yield name, Place(cell, None, cell.cell_contents)
        for name in value.__code__.co_names:
            if name in value.__globals__:
                yield name, Place(value.__globals__, name, value.__globals__[name])
    elif _is_plain(value):
        tables = [vars(value)[name] for name in _MODULE_TABLES] if isinstance(value, torch.nn.Module) else []
        for table in (*tables, vars(value)):
            yield from ((key, Place(table, key, x)) for key, x in table.items() if all(x is not own for own in tables))
        yield from _parts(*filter(None, [getattr(type(value), "forward", None)]))


def _parts(*parts: object) -> Iterator[tuple[str, Place]]:
    return (("", Place(parts, number, part)) for number, part in enumerate(parts))


def _is_users(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_USERS


def _is_plain(value: object) -> bool:
    """Whether its state is its attributes. Loggers, threads and the like are none of a model's."""
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer | SimpleNamespace):
        return True
    is_instance = hasattr(value, "__dict__") and not isinstance(value, type | ModuleType | torch.Tensor)
    return is_instance and _is_users(type(value).__module__)
