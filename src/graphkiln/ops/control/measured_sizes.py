"""Sizes that depend on data, and tensors whose size changes from one arm or trip to another.

`Measure` turns numbers computed at run time into symbols, after which shapes are symbolic as usual. A tensor cannot
leave the region in which its symbols were measured, so it travels through a cell, and its sizes travel as data.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import F32, I64, TOKEN, Array, DType
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Op, Type, Value
from graphkiln.ops.primitives.core import apply, sizes, sizes_of
from graphkiln.ops.primitives.elementwise import cast, clip, lift
from graphkiln.ops.primitives.movement import partial_sizes_of
from graphkiln.ops.primitives.views import reindex, reshape
from graphkiln.symbolic import Dim, Shape, Symbol

# Measured numbers are clamped to this, which no tensor's size can be, so that sums of them cannot overflow.
LARGEST = limits.ELEMENTS + 1
# The position at which `put` appends to a cell.
END = -1
# The cell that holds the tensors of all lists. It is only appended to, so a position is all the order that it needs.
HEAP = 0


class NotKnownError(UnsupportedError):
    """Something must be known at compile time, and hangs on `values`. Each region traces them to its operands."""

    def __init__(self, problem: str, values: Iterable[Value] = ()) -> None:
        super().__init__(problem)
        self.values = list(values)


class ArmsDifferError(NotKnownError):
    """The arms of a branch give results of different ranks."""


@dataclass(frozen=True)
class Measure(Op):
    """Gives each symbol the value of one element of an int64 vector. A value below the symbol's range is an error."""

    symbols: tuple[Symbol, ...]
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(TOKEN, ())


@dataclass(frozen=True)
class Put(Op):
    """(position, x, *after) -> position: write `x` at a byte position of a cell, which grows to fit."""

    cell: int
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, ())


@dataclass(frozen=True)
class Get(Op):
    """(position, *after) -> the tensor that lies there. Reading past what this run has put is an error."""

    cell: int
    type: Type
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return self.type


@dataclass(frozen=True)
class Entropy(Op):
    """An int64 that is different each time it runs: the count of those times, or if not `seeded`, that plus noise."""

    site: int
    seeded: bool
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, ())


def cell_type(dtype: DType) -> DType:
    """The type in which a cell holds elements of this one. Passing through a cell rounds nothing."""
    return F32 if dtype.is_half else dtype


def cell_bytes(x: Value) -> Dim:
    return x.size * cell_type(x.dtype).itemsize


@dataclass(frozen=True)
class Rank(Op):
    """This process's number in a data-parallel job, as an int64."""

    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, ())

    def evaluate(self, sizes: Mapping[str, int], /, *arrays: Array) -> Array:
        return np.zeros((), np.int64)


def put(cell: int, position: Value | Dim, x: Value, after: Sequence[Value] = ()) -> Value:
    """The position at which `x` was written, once the values in `after` exist. It is a write only if that is used."""
    return apply(Put(cell), lift(position), cast(x, cell_type(x.dtype)), *after)


def get(cell: int, position: Value | Dim, dtype: DType, shape: Sequence[Dim], after: Sequence[Value] = ()) -> Value:
    """What lies at a position of a cell. To come after a `put`, the position or one of `after` must depend on it."""
    return cast(apply(Get(cell, Type(cell_type(dtype), tuple(shape))), lift(position), *after), dtype)


@dataclass(eq=False)
class Scope:
    """A graph or region under construction. Its `measures` go into the finished Graph.

    `strings` has the code of each string that the model mentions, and all its regions share it.
    """

    measures: list[Value] = field(default_factory=list)
    depth: int = 0
    strings: dict[str, int] = field(default_factory=lambda: {"": 0})
    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(HEAP + 1))
    _known: dict[tuple[Value, bool], Shape] = field(default_factory=dict)
    _abbreviations: dict[Dim, Dim] = field(default_factory=dict)

    def nested(self) -> "Scope":
        """The scope of a region inside this one. It may use this one's symbols, but not the reverse."""
        limits.check_depth(regions=self.depth + 1)
        return Scope(depth=self.depth + 1, strings=self.strings, _numbers=self._numbers)

    def cell(self) -> int:
        """A new cell: growable memory that is empty when a run starts."""
        return next(self._numbers)

    def measure(self, x: Value, signed: bool = False) -> Shape:
        """The elements of a short integer tensor as sizes, which are new symbols unless they are known already."""
        if not x.dtype.is_integer:
            raise ModelError(f"sizes must be integers, not {x.dtype}")
        limits.parts(x.size if isinstance(x.size, int) else 0)
        if (known := () if x.size == 0 else sizes_of(x)) is not None:
            return known
        if not isinstance(count := x.size, int):
            raise NotKnownError(f"the rank of a result, {count}, must be known at compile time", [sizes([count])])
        if (x, signed) not in self._known:
            symbols = self._new_symbols(x, count, signed)
            self._known[x, signed] = tuple(s if n is None else n for s, n in zip(symbols, partial_sizes_of(x)))
        return self._known[x, signed]

    def abbreviate(self, x: Value) -> Value:
        """`x`, with a symbol in place of each size whose formula has grown long, so that no chain is too long."""
        for size in x.shape:
            if size not in self._abbreviations and not sym.is_short(size):
                (self._abbreviations[size],) = self._new_symbols(sizes([size]), 1, signed=False)
        shape = tuple(self._abbreviations.get(size, size) for size in x.shape)
        return x if shape == x.shape else reindex(x, shape, lambda *i: i)

    def _new_symbols(self, x: Value, count: int, signed: bool) -> Shape:
        symbols = tuple(Symbol(f"?{next(self._numbers)}", None if signed else 0) for _ in range(count))
        self.measures.append(apply(Measure(symbols), clip(cast(reshape(x, [count]), I64), -LARGEST, LARGEST)))
        return tuple(symbol.expr for symbol in symbols)


def is_measured(*sizes: Dim) -> bool:
    return any(symbol.name.startswith("?") for symbol in sym.symbols(*sizes))
