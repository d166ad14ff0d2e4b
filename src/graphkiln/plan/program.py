"""A model as launches of kernels on buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.base.dtypes import Array
from graphkiln.format.description import Step
from graphkiln.kernel import Function
from graphkiln.symbolic import Dim


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` is in bytes. Outside the arena, `number` says which input, output, weight or variable it is."""

    name: str
    size: Dim
    home: Literal["arena", "input", "output", "weight", "variable"] = "arena"
    number: int = 0


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function, the chunks that its work is cut into, and the scratch memory that a thread needs for it."""

    function: Function
    chunks: Dim
    scratch_bytes: Dim
    strategy: str


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    arguments: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    step: Step


@dataclass(frozen=True, eq=False)
class Switch:
    """Runs the arm that the int64 in `selector` numbers, or else the last."""

    selector: Buffer
    arms: tuple[tuple[Task, ...], ...]


@dataclass(frozen=True, eq=False)
class While:
    """Runs its body for as long as the bool in `flag` is set."""

    flag: Buffer
    body: tuple[Task, ...]


Task = Launch | Switch | While


@dataclass(frozen=True)
class Program:
    tasks: tuple[Task, ...]
    weights: tuple[Array, ...]


def launches(tasks: Sequence[Task]) -> Iterator[Launch]:
    """Every launch, in the order that numbers the steps."""
    for task in tasks:
        if isinstance(task, Launch):
            yield task
        else:
            for block in task.arms if isinstance(task, Switch) else [task.body]:
                yield from launches(block)
