"""A front end's table of adapters: short functions that spell one of its operators with `ops`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

Adapter: TypeAlias = Callable[..., Any]
Mode: TypeAlias = Literal["inference", "training"]
A = TypeVar("A", bound=Adapter)

# What users have registered, by front end. These come before a front end's own adapters.
OVERRIDES: dict[str, dict[tuple[str, Mode | None], Adapter]] = {"onnx": {}, "mindir": {}, "torch": {}}


@dataclass(frozen=True)
class Registry:
    """A decorator, as in `@mindir_op("ReLU")`. An adapter with a `mode` serves only the nodes that are in that mode."""

    adapters: dict[tuple[str, Mode | None], Adapter] = field(default_factory=dict)
    overrides: dict[tuple[str, Mode | None], Adapter] = field(default_factory=dict)

    def __call__(self, *names: str, mode: Mode | None = None) -> Callable[[A], A]:
        def register(adapter: A) -> A:
            self.adapters.update({(name, mode): adapter for name in names})
            return adapter

        return register

    def find(self, name: str, mode: Mode = "inference") -> Adapter | None:
        return self.find_override(name, mode) or self.adapters.get((name, mode)) or self.adapters.get((name, None))

    def find_override(self, name: str, mode: Mode) -> Adapter | None:
        return self.overrides.get((name, mode)) or self.overrides.get((name, None))

    @property
    def names(self) -> set[str]:
        return {name for name, _ in (*self.adapters, *self.overrides)}
