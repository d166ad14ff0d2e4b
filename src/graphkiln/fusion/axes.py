"""Reshaping a nest's iteration space: splitting, ordering, collapsing and unrolling its axes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from itertools import product as combinations

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64
from graphkiln.fusion.access import find_split, halves
from graphkiln.fusion.nest import Argument, Nest, Store, Term, Terms, prune, rebind
from graphkiln.symbolic import Dim, Symbol

# A reduction this short is written out, so that vectors can run across its results.
_UNROLL_LIMIT = 8


def normalise(nest: Nest) -> Nest:
    """The fewest axes over which indices are as linear as they can be, in the order that suits memory."""
    while split := find_split(nest.dims(), nest.axes):
        outer, inner, whole = halves(*split)
        nest = _replace_axes(nest, [split[0]], [outer, inner], {split[0]: whole})
    nest = _unroll_short_reduction(nest)
    nest = _collapse(replace(nest, axes=_memory_order(nest)))
    names = [
        sym.axis(f"#{'r' if axis in nest.reduced else 'a'}{n}", sym.extent(axis)) for n, axis in enumerate(nest.axes)
    ]
    reduced = [new for old, new in zip(nest.axes, names) if old in nest.reduced]
    return rebind(nest, {old: new.expr for old, new in zip(nest.axes, names)}, names, reduced)


def stride(offset: Dim, axis: Symbol) -> Dim | None:
    return None if (parts := sym.linear(offset, axis)) is None else parts[0]


def _replace_axes(nest: Nest, old: Sequence[Symbol], new: Sequence[Symbol], values: dict[Symbol, Dim]) -> Nest:
    at = nest.axes.index(old[0])
    axes = (*nest.axes[:at], *new, *nest.axes[at + len(old) :])
    return rebind(nest, values, axes, nest.reduced.difference(old).union(new if old[0] in nest.reduced else ()))


def _memory_order(nest: Nest) -> tuple[Symbol, ...]:
    """Follow the first store, or in a reduction the first of the accesses that vary along the most axes."""
    offsets = [store.offset for store in nest.stores]
    if nest.reduced:
        offsets = [term.dims[0] for term in nest.terms if term.kind == "load"] + offsets
    leader = max(offsets, key=lambda offset: len(sym.symbols(offset) & set(nest.axes)))

    def distance(axis: Symbol) -> float:
        step = stride(leader, axis)
        return abs(sym.nominal(step)) if isinstance(step, int | sym.Expr) and step != 0 else float("inf")

    # Where the leader says nothing, or its strides come at run time, the order in which the graph has them stands.
    unknown = any(s.low is None for s in sym.symbols(leader)) or any(stride(leader, a) is None for a in nest.axes)
    order = list(nest.axes) if unknown else sorted(nest.axes, key=distance, reverse=True)
    # Reduced axes lie together, innermost but for one kept axis that vectors may run along.
    last = order[-1:] if order and order[-1] not in nest.reduced else []
    return (*sorted((axis for axis in order if axis not in last), key=lambda axis: axis in nest.reduced), *last)


def _collapse(nest: Nest) -> Nest:
    """Join neighbouring axes that every index treats as one."""
    for outer, inner in pairwise(nest.axes):
        if (outer in nest.reduced) == (inner in nest.reduced):
            joint = sym.axis(outer.name + "+", sym.extent(outer) * sym.extent(inner))
            values: dict[Symbol, Dim] = {outer: 0, inner: joint.expr}
            back = {joint: outer.expr * sym.extent(inner) + inner.expr}
            if all(sym.substitute(sym.substitute(dim, values), back) == dim for dim in nest.dims()):
                return _collapse(_replace_axes(nest, [outer, inner], [joint], values))
    return nest


def _unroll_short_reduction(nest: Nest) -> Nest:
    reduced = [axis for axis in nest.axes if axis in nest.reduced]
    count = sym.product(map(sym.extent, reduced))
    if not reduced or not isinstance(count, int) or not 0 < count <= _UNROLL_LIMIT:
        return nest
    if any(sym.symbols(store.offset) & nest.reduced for store in nest.stores):
        return nest
    extents = [range(sym.nominal(sym.extent(axis))) for axis in reduced]
    steps = [dict[Symbol, Dim](zip(reduced, index)) for index in combinations(*extents)]
    terms, copies = Terms(), list[list[int]]()
    for term in nest.terms:
        if term.kind == "reduce":
            parts = copies[term.args[0]]
            copies.append([_written_out(terms, term, parts, nest.is_nonnegative(term.args[0]))] * count)
        else:
            dims = [tuple(sym.substitute(dim, step) for dim in term.dims) for step in steps]
            args = [tuple(copies[arg][n] for arg in term.args) for n in range(count)]
            copies.append([terms.add(replace(term, dims=d, args=a)) for d, a in zip(dims, args)])
    stores = tuple(replace(store, term=copies[store.term][0]) for store in nest.stores)
    return prune(Nest(nest.kept, frozenset(), nest.operands, tuple(terms.items), stores))


def _written_out(terms: Terms, reduction: Term, parts: Sequence[int], is_nonnegative: bool) -> int:
    """The term that combines these parts. A float32 result overflows only if the exact one does."""
    dtype, combiner = reduction.dtype, reduction.detail
    if dtype is F32 and len(parts) > 2 and combiner == "add" and not is_nonnegative:
        return terms.add(Term("sum", F32, args=tuple(parts)))
    wide = F64 if dtype is F32 and len(parts) > 2 and combiner == "mul" else dtype
    total, *rest = (part if wide is dtype else terms.add(Term("cast", wide, args=(part,))) for part in parts)
    for part in rest:
        total = terms.add(Term("apply", wide, combiner, args=(total, part)))
    return total if wide is dtype else terms.add(Term("cast", dtype, args=(total,)))


def split_reduction(nest: Nest, length: int) -> tuple[Nest, Nest] | None:
    """Two nests: one reduces pieces of `length` along the longest reduced axis, and the other combines the pieces.

    Both take one more operand for each reduction, which holds the partial results. A nest in which something inside
    the reduced loops depends on a reduction cannot be split.
    """
    reductions = [number for number, term in enumerate(nest.terms) if term.kind == "reduce"]
    inside = [store for store in nest.stores if sym.symbols(store.offset) & nest.reduced]
    roots = [*(nest.terms[number].args[0] for number in reductions), *(store.term for store in inside)]
    if set(reductions) & set(nest.reach(roots)):
        return None
    long = longest_reduced(nest)
    piece = sym.axis("#piece", sym.ceildiv(sym.extent(long), length))
    within = sym.axis(long.name, sym.minimum(length, sym.extent(long) - piece.expr * length))
    if sym.extent(long) % length == 0:
        within = sym.axis(long.name, length)
    outer = (piece, *nest.kept)
    slot = sym.flatten([axis.expr for axis in outer], sizes := [sym.extent(axis) for axis in outer])
    partials = {number: len(nest.operands) + n for n, number in enumerate(reductions)}
    pieces = tuple(replace(term, dtype=F64) if _has_wide_total(term) else term for term in nest.terms)
    operands = (*nest.operands, *(Argument(pieces[number].dtype, sym.product(sizes)) for number in reductions))

    stores = (*inside, *(Store(operand, slot, number) for number, operand in partials.items()))
    axes = (piece, *(within if axis == long else axis for axis in nest.axes))
    moved = {long: piece.expr * length + within.expr}
    first = replace(nest, operands=operands, terms=pieces, stores=stores)
    first = rebind(first, moved, axes, nest.reduced - {long} | {within})

    terms, numbers = Terms(), list[int]()
    for number, term in enumerate(nest.terms):
        args = tuple(numbers[arg] for arg in term.args)
        if number in partials:
            args = (terms.add(Term("load", pieces[number].dtype, partials[number], (slot,))),)
        numbers.append(terms.add(replace(term, args=args)))
    stores = tuple(replace(store, term=numbers[store.term]) for store in nest.stores if store not in inside)
    second = Nest((*nest.kept[:-1], piece, *nest.kept[-1:]), frozenset([piece]), operands, tuple(terms.items), stores)
    return first, prune(second)


def _has_wide_total(term: Term) -> bool:
    return term.kind == "reduce" and term.dtype is F32 and term.detail in ("add", "mul")


def longest_reduced(nest: Nest) -> Symbol:
    return max((axis for axis in nest.axes if axis in nest.reduced), key=lambda axis: sym.nominal(sym.extent(axis)))
