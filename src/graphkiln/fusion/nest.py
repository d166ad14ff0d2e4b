"""The loop IR: scalar terms over named axes.

A term runs once for each value of the axes that it depends on, and is kept while the others advance. That is its
execution condition. The order of `Nest.axes` is the order of the loops, which all terms share.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType
from graphkiln.base.once import once
from graphkiln.format.description import Layout
from graphkiln.symbolic import Dim, Shape, Symbol


@dataclass(frozen=True)
class Term:
    """One scalar. `args` are the numbers of earlier terms.

    kind      detail                  dims              args
    number    its bytes
    index                             the formula
    load      the operand's number    the offset        the picks that the offset mentions
    pick      the symbol it binds                       the index, to be checked against the symbol's extent
    apply     an elementwise function                   its operands
    cast                                                its operand
    bitcast                                             its operand
    choose                            position, *ends   one for each piece: the first whose end is past the position
    reduce    a combiner                                what it combines, over all the reduced axes
    sum                                                 a few float32s, to be added with no overflow on the way
    result    (the accumulator of the kernel whose epilogue this is)
    """

    kind: Literal["number", "index", "load", "pick", "apply", "cast", "bitcast", "choose", "reduce", "sum", "result"]
    dtype: DType
    detail: Any = None
    dims: Shape = ()
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Store:
    operand: int
    offset: Dim
    term: int


@dataclass(frozen=True)
class Argument:
    """A buffer that a kernel is handed."""

    dtype: DType
    size: Dim
    layout: Layout = "contiguous"


@dataclass(frozen=True)
class Nest:
    """Equal nests are one kernel: nothing in here names a value of the graph."""

    axes: tuple[Symbol, ...]
    reduced: frozenset[Symbol]
    operands: tuple[Argument, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    # Where a schedule has asked for tiles to be cut.
    tile: Symbol | None = None

    @once
    def depends(self) -> tuple[frozenset[Symbol], ...]:
        """For each term, the axes that it varies along."""
        axes, found = frozenset(self.axes), list[frozenset[Symbol]]()
        for term in self.terms:
            along = (sym.symbols(*term.dims) & axes).union(*(found[arg] for arg in term.args))
            found.append(axes if term.kind == "result" else axes - self.reduced if term.kind == "reduce" else along)
        return tuple(found)

    @property
    def kept(self) -> tuple[Symbol, ...]:
        return tuple(axis for axis in self.axes if axis not in self.reduced)

    @property
    def iterations(self) -> Dim:
        """At most. The last piece of a split reduction may be shorter than the first."""
        return sym.substitute(sym.product(map(sym.extent, self.axes)), dict.fromkeys(self.axes, 0))

    def dims(self) -> Iterator[Dim]:
        yield from (dim for term in self.terms for dim in term.dims)
        yield from (store.offset for store in self.stores)

    def reach(self, roots: Iterable[int], through: Callable[[int], bool] = lambda term: True) -> list[int]:
        """The terms that the roots need, in order, looking inside only those that `through` picks."""
        needed = set(roots)
        for number in reversed(range(len(self.terms))):
            if number in needed and through(number):
                needed.update(self.terms[number].args)
        return sorted(needed)

    def cost(self, terms: Iterable[int]) -> int:
        """Roughly the instructions that these terms take."""
        chosen = (self.terms[number] for number in terms)
        return sum(_cost(term) for term in chosen)

    def is_nonnegative(self, number: int) -> bool:
        """Whether a term is plainly never negative. Part of a sum of such terms overflows only if the whole does."""
        term = self.terms[number]
        is_square = term.kind == "apply" and term.detail == "mul" and term.args[0] == term.args[1]
        return is_square or (term.kind == "apply" and term.detail in ("abs", "exp", "exp_nonpositive"))


def _cost(term: Term) -> int:
    if term.kind == "apply":
        return ops.FUNCTIONS[term.detail].cost
    return len(term.args) - 1 if term.kind == "sum" else term.kind != "number"


class Terms:
    """A growing list of terms, in which equal ones are stored once."""

    def __init__(self) -> None:
        self.items: list[Term] = []
        self._numbers: dict[Term, int] = {}

    def add(self, term: Term) -> int:
        if term.kind == "choose":
            position, *ends = term.dims
            starts = [0, *ends[:-1]]
            live = [
                piece
                for piece, (start, end) in enumerate(zip(starts, ends))
                if not sym.nonnegative(position - end) and not sym.nonnegative(start - 1 - position)
            ] or [0]
            if len(live) == 1:
                return term.args[live[0]]
            term = replace(term, dims=(position, *(ends[p] for p in live)), args=tuple(term.args[p] for p in live))
        if term not in self._numbers:
            self._numbers[term] = len(self.items)
            self.items.append(term)
        return self._numbers[term]


def rebind(nest: Nest, values: Mapping[Symbol, Dim], axes: Iterable[Symbol], reduced: Iterable[Symbol]) -> Nest:
    """The nest over new axes, given each old one that goes as a function of them."""

    def moved(dim: Dim) -> Dim:
        return sym.recombine(sym.substitute(dim, values))

    terms, numbers = Terms(), list[int]()
    for term in nest.terms:
        args = tuple(numbers[arg] for arg in term.args)
        numbers.append(terms.add(replace(term, dims=tuple(map(moved, term.dims)), args=args)))
    stores = tuple(Store(s.operand, moved(s.offset), numbers[s.term]) for s in nest.stores)
    return prune(Nest(tuple(axes), frozenset(reduced), nest.operands, tuple(terms.items), stores))


def anonymise(nest: Nest, sizes: Container[Symbol]) -> tuple[Nest, list[Symbol]]:
    """The nest with these symbols numbered in the order in which it mentions them, and those that it does mention."""
    found: list[Symbol] = []

    @cache
    def symbol(old: Symbol) -> Symbol:
        high = None if old.high is None else dim(old.high)
        found.extend([old] * (old in sizes))
        return Symbol(f"${len(found)}" if old in sizes else old.name, old.low, high)

    @cache
    def dim(old: Dim) -> Dim:
        return sym.rename(old, symbol)

    axes, reduced, tile = tuple(map(symbol, nest.axes)), frozenset(map(symbol, nest.reduced)), nest.tile
    operands = tuple(Argument(x.dtype, dim(x.size), x.layout) for x in nest.operands)
    terms = tuple(
        Term(x.kind, x.dtype, symbol(x.detail) if x.kind == "pick" else x.detail, tuple(map(dim, x.dims)), x.args)
        for x in nest.terms
    )
    stores = tuple(Store(x.operand, dim(x.offset), x.term) for x in nest.stores)
    return Nest(axes, reduced, operands, terms, stores, tile and symbol(tile)), found


def prune(nest: Nest) -> Nest:
    """Drop the terms that no store needs."""
    numbers = {old: new for new, old in enumerate(nest.reach(store.term for store in nest.stores))}
    terms = tuple(replace(nest.terms[old], args=tuple(numbers[arg] for arg in nest.terms[old].args)) for old in numbers)
    return replace(nest, terms=terms, stores=tuple(replace(store, term=numbers[store.term]) for store in nest.stores))
