"""A compiled model, as `compile` and `load` give it."""

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Never

import numpy as np

from graphkiln.base.calls import check_keywords, explain_calls
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError
from graphkiln.base.files import local_path
from graphkiln.base.once import once
from graphkiln.base.records import record
from graphkiln.format.description import Memory, Package, Port, Variant
from graphkiln.format.file import FilePath, name_of, package_to_bytes, read_package, write_package
from graphkiln.format.schedule import Schedule
from graphkiln.runtime.core.executor import Executor
from graphkiln.runtime.core.feed import Feed
from graphkiln.runtime.core.frames import ImageSpec, image_spec, public_inputs
from graphkiln.runtime.core.loaded import Loaded, choose_variants, load_variants


@record
class TensorSpec:
    """An input or output. A size that is known only at run time is the name of its symbol, or a formula in them."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@record
class ModelDescription:
    """What a model takes, gives, keeps and needs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variables: tuple[TensorSpec, ...]
    targets: tuple[str, ...]
    streams: int
    memory: Memory


class Model:
    """The result of `compile` or `load`. Threads may share it."""

    def __init__(self, package: Package, origin: str = "this model") -> None:
        self._package, self._origin = package, origin

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that a feed must give. It may also give, by name, the ones that have a default."""
        return tuple(_spec(port) for port in public_inputs(self._package.description) if not port.default)

    @property
    def image_inputs(self) -> dict[str, ImageSpec]:
        """The inputs that take raw frames, by name."""
        return {port.original.name: image_spec(port) for port in self._package.description.images}

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(_spec, self._package.description.outputs))

    @property
    def memory(self) -> Memory:
        """For this machine's target, the figures of the variant that needs the most: all take turns in one arena."""
        memories = [variant.memory for variant in self._variants]
        largest = max(memories, key=lambda memory: math.inf if memory.arena_bytes is None else memory.arena_bytes)
        unread = {number for variant in self._package.description.variants for number in variant.weights}
        unread -= {number for variant in self._variants for number in variant.weights}
        sizes = (size for number, size in enumerate(self._package.weights.sizes) if number not in unread)
        return replace(largest, weight_bytes=sum(sizes))

    @property
    def weights(self) -> dict[str, Array]:
        """The bytes of each weight as compiled, read-only, by a key that depends on those bytes alone."""
        return {key: np.asarray(weight.data.toreadonly()) for key, weight in zip(self._keys, self._package.weights)}

    @once
    def description(self) -> ModelDescription:
        own = self._package.description
        variables = tuple(_spec(variable.port) for variable in own.variables)
        targets, streams = tuple(dict.fromkeys(v.target for v in own.variants)), max(v.streams for v in own.variants)
        return ModelDescription(self.inputs, self.outputs, variables, targets, streams, self.memory)

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """The schedule that each fused group follows. `compile` takes changed ones back."""
        return tuple(step.schedule for step in self._variants[0].steps if step.schedule)

    def run(self, feed: Feed, **unknown: Never) -> dict[str, Array]:
        """Run on a default executor, which the first call makes."""
        if unknown:
            check_keywords(Model.run, unknown)
        return self._executor.run(feed)

    @explain_calls
    def save(self, path: FilePath, weight_folder: FilePath | None = None) -> None:
        """Write a .kiln file. If that fails, a file already at `path` stays as it was.

        Variables are stored as `run` has left them. With a `weight_folder`, which models may share, each large weight
        is a file there.
        """
        with self._current() as package:
            write_package(package, local_path(path), _folder(weight_folder))

    def __reduce__(self) -> tuple[object, ...]:
        with self._current() as package:
            return _unpickle, (package_to_bytes(package), self._origin)

    def _current(self) -> AbstractContextManager[Package]:
        has_run = self._package.description.variables and "_executor" in vars(self)
        return self._executor._as_trained() if has_run else nullcontext(self._package)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(spec.name for spec in specs) for specs in (self.inputs, self.outputs))
        return f"<graphkiln.Model ({inputs}) -> ({outputs})>"

    @once
    def _keys(self) -> tuple[str, ...]:
        return tuple(self._package.weights.keys())

    @once
    def _variants(self) -> tuple[Variant, ...]:
        """Those that this machine would run, or else those of the first target."""
        variants = self._package.description.variants
        return tuple(variants[number] for number in choose_variants(variants))

    @once
    def _loaded(self) -> tuple[Loaded, ...]:
        return load_variants(self._package, self._origin)

    @once
    def _executor(self) -> Executor:
        return Executor(self)


@explain_calls
def load(
    path: FilePath | bytes,
    *,
    weight_folder: FilePath | None = None,
    weights: Mapping[str, Any] | None = None,
    mmap: bool = False,
) -> Model:
    """Open a .kiln file, or the bytes of one. It holds machine code, so open only files that you trust.

    `weight_folder` overrides the one that it was saved with. `weights` gives buffers, by key, to read in place.
    With `mmap`, processes share the weights' pages, and nothing may write into the file while the model is in use.
    """
    source = bytes(path) if isinstance(path, bytearray | memoryview) else path
    if not isinstance(source, str | os.PathLike | bytes):
        raise OptionError(f"load takes the path or the bytes of a .kiln file, not {type(path).__name__}")
    if not isinstance(weights, Mapping | None):
        raise OptionError(f"weights= maps keys of Model.weights to buffers, and cannot be {type(weights).__name__}")
    if not isinstance(mmap, bool) or (mmap and isinstance(source, bytes)):
        raise OptionError(f"mmap= is True or False, and True needs the path of a file. It cannot be {mmap!r} here.")
    source = source if isinstance(source, bytes) else local_path(source)
    model = Model(package := read_package(source, _folder(weight_folder), weights, mmap), name_of(source))
    # Refuse a file that is damaged, or is for another processor, now and not at the first run.
    _ = model._loaded
    package.weights.fetch([port.default.weight for port in package.description.inputs if port.default])
    package.weights.fetch([v.initial for v in package.description.variables if v.initial is not None])
    return model


def _unpickle(contents: bytes, origin: str) -> Model:
    # The processor is checked at the first run: a worker that fails to unpickle its task may hang its pool.
    return Model(read_package(contents), origin)


def _folder(folder: object) -> str | None:
    return None if folder is None else local_path(folder, "weight_folder=")


def _spec(port: Port) -> TensorSpec:
    return TensorSpec(port.name, port.dtype.numpy, tuple(n if isinstance(n, int) else str(n) for n in port.shape))
