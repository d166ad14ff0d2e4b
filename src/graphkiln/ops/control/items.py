"""What crosses the border of a region: tensors, lists of tensors, and either of those or nothing. Maps do not."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphkiln.base.dtypes import DType
from graphkiln.graph import Value
from graphkiln.ops.control.measured_sizes import Scope
from graphkiln.symbolic import Dim


@dataclass(frozen=True)
class Pattern:
    """What some tensors have in common. A size in which they differ is None, and so is a shape if ranks differ."""

    dtype: DType
    shape: tuple[Dim | None, ...] | None


@dataclass(frozen=True)
class Listed:
    """A list whose length is known at compile time. It costs nothing at run time."""

    dtype: DType
    tensors: tuple[Value, ...]


@dataclass(frozen=True)
class Table:
    """A list whose tensors lie in the heap. Each of its int64 `rows` is a position, then sizes, padded with -1."""

    pattern: Pattern
    rows: Value

    @property
    def dtype(self) -> DType:
        return self.pattern.dtype


List: TypeAlias = Listed | Table


@dataclass(frozen=True)
class Maybe:
    """An item that is there only if a bool scalar says so. Otherwise `content` is a stand-in."""

    present: Value
    content: Value | List


@dataclass(frozen=True)
class Map:
    """A map from a vector of keys. If `values` is a matrix, it is a sequence of maps, with one for each row."""

    keys: Value
    values: Value


Item: TypeAlias = Value | List | Map | Maybe | None


def tensors_in(items: Iterable[Item]) -> Iterator[Value]:
    """The values that some items are made of."""
    for x in items:
        match x:
            case Value():
                yield x
            case Listed():
                yield from x.tensors
            case Table():
                yield x.rows
            case Map():
                yield from (x.keys, x.values)
            case Maybe():
                yield from tensors_in([x.present, x.content])


@dataclass(frozen=True)
class Closure:
    """The code of a region. It is called as `body(scope, *arguments, *captured)`, perhaps more than once."""

    body: Callable[..., Sequence[Item]]
    captured: Sequence[Item] = ()

    def inline(self, scope: Scope, *arguments: Item) -> Sequence[Item]:
        return self.body(scope, *arguments, *self.captured)
