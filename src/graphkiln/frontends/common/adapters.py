"""A front end's table of adapters: short functions that spell one of its operators with `ops`."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from inspect import currentframe
from traceback import walk_stack
from typing import Any, Literal, TypeAlias, TypeVar

from graphkiln.base.errors import ModelError
from graphkiln.base.once import once
from graphkiln.runtime.platform.forks import no_fork

Adapter: TypeAlias = Callable[..., Any]
Mode: TypeAlias = Literal["inference", "training"]
A = TypeVar("A", bound=Adapter)
T = TypeVar("T")

# What users have registered, by front end. These come before a front end's own adapters.
OVERRIDES: dict[str, dict[tuple[str, Mode | None], Adapter]] = {"onnx": {}, "mindir": {}, "torch": {}}
# What other programs have declared in the front ends' own tables.
_FOREIGN: list[Adapter] = []


def declared(adapter: A) -> A:
    """Note an adapter that goes into a table. The compile cache knows the code only of our own modules."""
    modules = (frame.f_globals for frame, _ in walk_stack(currentframe()) if frame.f_code.co_name == "<module>")
    if not next(modules, {}).get("__name__", "").startswith("graphkiln."):
        _FOREIGN.append(adapter)
    return adapter


def has_foreign_adapters() -> bool:
    return bool(_FOREIGN) or any(OVERRIDES.values())


def load_modules(*names: str) -> None:
    """Run the declarations of these modules, and of every module in those that are packages."""
    with no_fork():
        for module in map(import_module, names):
            for inner in pkgutil.walk_packages(getattr(module, "__path__", ()), f"{module.__name__}."):
                import_module(inner.name)


@dataclass(frozen=True)
class Registry:
    """A decorator, as in `@mindir_op("ReLU")`. An adapter with a `mode` serves only the nodes that are in that mode.

    The table is gathered from `modules` when it is first read, so it is the same whatever has been imported before.
    """

    modules: tuple[str, ...]
    overrides: dict[tuple[str, Mode | None], Adapter] = field(default_factory=dict)
    _declared: dict[tuple[str, Mode | None], Adapter] = field(default_factory=dict)

    def gather(self) -> dict[tuple[str, Mode | None], Adapter]:
        """One of the modules may call this too, to build on the adapters of the others."""
        load_modules(*self.modules)
        return self._declared

    adapters = once(gather)

    def __call__(self, *names: str, mode: Mode | None = None) -> Callable[[A], A]:
        def register(adapter: A) -> A:
            self._declared.update({(name, mode): adapter for name in names})
            return declared(adapter)

        return register

    def find(self, name: str, mode: Mode = "inference") -> Adapter | None:
        return self.find_override(name, mode) or self.adapters.get((name, mode)) or self.adapters.get((name, None))

    def find_override(self, name: str, mode: Mode) -> Adapter | None:
        return self.overrides.get((name, mode)) or self.overrides.get((name, None))

    @property
    def names(self) -> set[str]:
        return {name for name, _ in (*self.adapters, *self.overrides)}


def single(items: Sequence[T], what: str) -> T:
    if len(items) != 1:
        raise ModelError(f"{what} must be one number, not {list(items)}")
    return items[0]
