"""What a name can stand for while a model is read. Tuples and functions are trees, and only their leaves are data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from graphkiln import ops
from graphkiln.graph import Value
from graphkiln.symbolic import Dim

Path: TypeAlias = tuple[object, ...]


@dataclass(frozen=True)
class Slot:
    """A reference to a parameter."""

    key: str


@dataclass(frozen=True)
class Token:
    """A monad, with what the variables held when it was made. With None, that was when the current call began."""

    variables: Mapping[str, Value] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Stale:
    """A tensor that a call has written in place. Its new value is lost, unless the call returned it."""


@dataclass(frozen=True)
class Range:
    """A tuple of evenly spaced host integers, whose length is symbolic."""

    start: Dim
    step: int
    length: Dim


@dataclass(frozen=True)
class Partial:
    """A graph with its leading arguments. The graph None returns its one argument."""

    function: str | None
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Choice:
    """The one of several functions that an int64 scalar numbers."""

    index: Value
    options: tuple[Partial, ...]


Function: TypeAlias = Partial | Choice


def as_choice(function: Function) -> Choice:
    return function if isinstance(function, Choice) else Choice(ops.lift(0), (function,))


def select(index: Value, functions: Sequence[Function]) -> Function:
    """One flat choice among functions that may be choices themselves."""
    if (known := ops.scalar_of(index)) is not None:
        return functions[int(known)]
    flat, options = index, list[Partial]()
    for number, function in enumerate(functions):
        choice = as_choice(function)
        if len(options) != number or isinstance(function, Choice):
            flat = ops.where(ops.equal(index, number), choice.index + len(options), flat)
        options += choice.options
    return Choice(flat, tuple(options))


def bind(function: Function, arguments: Sequence[Any]) -> Function:
    def extended(option: Partial) -> Partial:
        return Partial(option.function, (*option.arguments, *arguments))

    if isinstance(function, Partial):
        return extended(function)
    return Choice(function.index, tuple(map(extended, function.options)))


def map_leaves(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    match tree:
        case tuple():
            return tuple(map_leaves(x, change, (*path, number)) for number, x in enumerate(tree))
        case Partial():
            return Partial(tree.function, map_leaves(tree.arguments, change, (*path, tree.function)))
        case Choice():
            return Choice(change((*path, "index"), tree.index), map_leaves(tree.options, change, path))
    return change(path, tree)


def leaves(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_leaves(tree, found.setdefault)
    return found


def with_leaves(tree: Any, new: Mapping[Path, Any]) -> Any:
    return map_leaves(tree, new.get)
