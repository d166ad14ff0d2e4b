"""A compiled model, in memory or mapped from a .kiln file."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.format.description import Memory, Package, Port
from graphkiln.format.file import read_package, write_package
from graphkiln.format.schedule import Schedule
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.feed import Feed
from graphkiln.runtime.loaded import Loaded, load_variants


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A size that is known only at run time is the name of its symbol, or a formula in them."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class ModelDescription:
    """What a model takes, gives, keeps and needs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variables: tuple[TensorSpec, ...]
    targets: tuple[str, ...]
    streams: int
    memory: Memory


class Model:
    """The result of `compile` or `load`. It never changes, so threads may share it."""

    def __init__(self, package: Package, origin: str = "this model") -> None:
        self._package, self._origin = package, origin

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that a feed must give. It may also give, by name, the ones that have a default."""
        return tuple(_spec(port) for port in self._package.description.inputs if not port.default)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_spec, self._package.description.outputs))

    @property
    def memory(self) -> Memory:
        """The figures of the variant that needs the most, since all take turns in one arena."""
        memories = [variant.memory for variant in self._package.description.variants]
        largest = max(memories, key=lambda memory: math.inf if memory.arena_bytes is None else memory.arena_bytes)
        return replace(largest, weight_bytes=sum(weight.nbytes for weight in self._package.weights))

    @cached_property
    def description(self) -> ModelDescription:
        own = self._package.description
        variables = tuple(_spec(variable.port) for variable in own.variables)
        targets, streams = tuple(dict.fromkeys(v.target for v in own.variants)), max(v.streams for v in own.variants)
        return ModelDescription(self.inputs, self.outputs, variables, targets, streams, self.memory)

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """The schedule that each fused group follows. `compile` takes changed ones back."""
        return tuple(step.schedule for step in self._package.description.variants[0].steps if step.schedule)

    def run(self, feed: Feed) -> dict[str, Array]:
        """Run on a default executor, which the first call makes."""
        return self._executor.run(feed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .kiln file. If that fails, a file already at `path` stays as it was."""
        write_package(self._package, path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(spec.name for spec in specs) for specs in (self.inputs, self.outputs))
        return f"<graphkiln.Model ({inputs}) -> ({outputs})>"

    @cached_property
    def _loaded(self) -> tuple[Loaded, ...]:
        return load_variants(self._package, self._origin)

    @cached_property
    def _executor(self) -> Executor:
        return Executor(self)


def load(path: str | os.PathLike[str]) -> Model:
    """Open a .kiln file. It holds machine code, so open only files that you trust."""
    model = Model(read_package(path), os.fspath(path))
    _ = model._loaded  # refuse a file for another processor now, not at the first run
    return model


def _spec(port: Port) -> TensorSpec:
    return TensorSpec(port.name, port.dtype.numpy, tuple(n if isinstance(n, int) else str(n) for n in port.shape))
