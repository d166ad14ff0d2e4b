"""What can be done with an executor's variables between its runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from graphkiln.base import limits
from graphkiln.base.dtypes import Array
from graphkiln.format.description import Package
from graphkiln.format.weights import WeightStore
from graphkiln.runtime.core.runner import Runner
from graphkiln.runtime.core.variables import accept_values, first_values, with_first_values
from graphkiln.runtime.platform.files import local_path


class Variables:
    def __init__(self, runner: Runner, package: Package) -> None:
        self._runner, self._store, self._ranks = runner, runner.store, runner.workspace.ranks
        self._package, self._declared = package, package.description.variables

    @contextmanager
    def _holding(self) -> Iterator[dict[str, Array]]:
        with self._runner.between_runs(), limits.needing_memory("read or change the variables"):
            yield self._runner.variables

    def snapshot(self) -> Mapping[str, Array]:
        with self._holding() as own:
            return self._store.snapshot(own)

    def reset(self) -> None:
        with self._holding():
            self._store.write(first_values(self._declared, self._package))

    def assign(self, values: Mapping[str, Any]) -> None:
        with self._holding() as own:
            self._store.write(accept_values(values, own))

    def save(self, path: object, weights_only: bool) -> None:
        from graphkiln.runtime.training.checkpoint import write_checkpoint

        text = local_path(path, "the path of a checkpoint")
        with self._holding() as own, self._store.reading(own) as values:
            if not (self._ranks and self._ranks.rank):
                write_checkpoint(text, values, self._declared, weights_only)

    def load(self, path: object, partial: bool) -> None:
        from graphkiln.runtime.training.checkpoint import read_checkpoint

        text = local_path(path, "the path of a checkpoint")
        with self._holding():
            self._store.write(read_checkpoint(text, self._declared, partial))

    def broadcast(self) -> None:
        with self._holding() as own:
            if self._ranks:
                self._store.before_change()
                self._ranks.broadcast([own[x.port.name] for x in self._declared if not x.same_as])

    @contextmanager
    def as_trained(self) -> Iterator[Package]:
        """The model with the variables' current values as its first ones."""
        with self._holding() as own, self._store.reading(own) as values:
            yield with_first_values(self._package, values)

    def release(self) -> None:
        self._package = replace(self._package, weights=WeightStore())
