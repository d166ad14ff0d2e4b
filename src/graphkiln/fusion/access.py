"""Which elements of its operands an operator reads for one element of its result, and the nest that follows."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.format import abi
from graphkiln.fusion.nest import Argument, Nest, Store, Term, Terms, prune
from graphkiln.graph import Node, Parameter, Value
from graphkiln.symbolic import Dim, Symbol

LOOP_OPS = ops.Elementwise | ops.Cast | ops.Bitcast | ops.Concat | ops.Gather | ops.Reduce | ops.Iota | ops.Sizes


def resolve(x: Value, offset: Dim) -> tuple[Value, Dim]:
    """The same element, in the value that `x` is a view of."""
    if isinstance(x.op, ops.View):
        return x.node.inputs[0], offset if x.op.is_reshape else x.op.at(sym.unflatten(offset, x.shape))
    return x, offset


def reads(node: Node, offset: Dim, reduced: Sequence[Symbol]) -> list[tuple[Value, Dim]]:
    """The elements that go into the one at `offset`. A gather's table is left out: its element depends on data."""
    op, shape = node.op, node.outputs[0].shape
    if isinstance(op, ops.Reduce):
        (x,), index = node.inputs, list(sym.unflatten(offset, shape))
        step = sym.flatten([axis.expr for axis in reduced], [sym.extent(axis) for axis in reduced])
        for axis, position in zip(op.axes, sym.unflatten(step, [x.shape[axis] for axis in op.axes])):
            index[axis] = position
        return [resolve(x, sym.recombine(sym.flatten(index, x.shape)))]
    if isinstance(op, ops.Concat):
        index, found = list(sym.unflatten(offset, shape)), []
        position = index[op.axis]
        for x in node.inputs:
            # Clamped, so that the offset is valid even where the piece is not chosen.
            index[op.axis] = sym.minimum(sym.maximum(position, 0), x.shape[op.axis] - 1)
            found.append(resolve(x, sym.recombine(sym.flatten(index, x.shape))))
            position -= x.shape[op.axis]
        return found
    return [resolve(x, offset) for x in node.inputs[isinstance(op, ops.Gather) :]]


def covered_axes(offset: Dim, axes: Iterable[Symbol], size: Dim) -> frozenset[Symbol] | None:
    """The axes that `offset` varies along, if they visit each of `size` elements exactly once."""
    strides, rest = {}, offset
    for axis in (axis for axis in axes if axis in sym.symbols(offset)):
        if (parts := sym.linear(rest, axis)) is None or parts[0] in strides:
            return None
        strides[parts[0]], rest = axis, parts[1]
    used, expected = frozenset(strides.values()), sym.product([])
    while expected in strides:
        expected *= sym.extent(strides.pop(expected))
    return used if rest == 0 and not strides and expected == size else None


def find_split(dims: Iterable[Dim], axes: Container[Symbol]) -> tuple[Symbol, Dim] | None:
    """An axis that some index divides evenly, and by what. Splitting it there makes the index linear."""
    for dim in dims:
        for call in sym.calls(dim):
            for axis in sym.symbols(call.a) if call.op in ("floordiv", "mod") else ():
                size = sym.extent(axis) if axis in axes and call.a == axis.expr else 1
                if size not in (1, call.b) and size % call.b == 0 and not any(s in axes for s in sym.symbols(call.b)):
                    return axis, call.b
    return None


def halves(axis: Symbol, inner_size: Dim) -> tuple[Symbol, Symbol, Dim]:
    """(outer, inner, the axis in terms of them)."""
    outer, inner = sym.axis(axis.name + "o", sym.extent(axis) // inner_size), sym.axis(axis.name + "i", inner_size)
    return outer, inner, outer.expr * inner_size + inner.expr


def build_nest(
    axes: Sequence[Symbol],
    reduced: Sequence[Symbol],
    members: Container[Node],
    stores: Mapping[Value, Dim],
    anchor: Node | None,
) -> tuple[Nest, list[Value]]:
    """The nest that computes the stored values, and its inputs. The anchor's come first, and the outputs last."""
    inputs = [ops.source_of(x) for x in anchor.inputs] if anchor else []
    terms, known = Terms(), dict[tuple[Value, Dim], int]()

    def load(x: Value, offset: Dim, picks: tuple[int, ...] = ()) -> Term:
        if x not in inputs:
            inputs.append(x)
        return Term("load", x.dtype, inputs.index(x), (offset,), picks)

    def element(x: Value, offset: Dim) -> int:
        if (x, offset) not in known:
            if x.op == ops.Elementwise("copy") and x.node in members:
                known[x, offset] = element(*resolve(x.node.inputs[0], offset))
            else:
                known[x, offset] = terms.add(term_of(x, offset))
        return known[x, offset]

    def term_of(x: Value, offset: Dim) -> Term:
        op = x.op
        if x.node is anchor:
            return Term("result", x.dtype)
        if isinstance(op, ops.Constant) and op.array.size == 1:
            return Term("number", x.dtype, np.ascontiguousarray(op.array).tobytes())
        if x.node not in members:
            return load(x, offset)
        args, index = tuple(element(*read) for read in reads(x.node, offset, reduced)), sym.unflatten(offset, x.shape)
        match op:
            case ops.Elementwise(function):
                return Term("apply", x.dtype, function, args=args)
            case ops.Reduce(combiner):
                return Term("reduce", x.dtype, combiner, args=args)
            case ops.Iota(shape, formula):
                return Term("index", I64, dims=(ops.View(shape, formula).at(index),))
            case ops.Sizes(items):
                wide = tuple(terms.add(Term("index", I64, dims=(item,))) for item in items)
                chosen = terms.add(Term("choose", I64, dims=(offset, *range(1, len(items) + 1)), args=wide))
                return Term("cast", x.dtype, args=(chosen,))
            case ops.Concat(axis):
                ends = accumulate(piece.shape[axis] for piece in x.node.inputs)
                return Term("choose", x.dtype, dims=(index[axis], *ends), args=args)
            case ops.Gather(shape, formula, picks):
                own = [sym.axis(f"pick{arg}.{n}", sym.extent(pick)) for n, (arg, pick) in enumerate(zip(args, picks))]
                formula = sym.substitute(formula, {old: new.expr for old, new in zip(picks, own)})
                checked = tuple(terms.add(Term("pick", I64, pick, args=(arg,))) for pick, arg in zip(own, args))
                return load(*resolve(x.node.inputs[0], ops.View(shape, formula).at(index)), checked)
        assert isinstance(op, ops.Cast | ops.Bitcast)
        return Term("cast" if isinstance(op, ops.Cast) else "bitcast", x.dtype, args=args)

    results = [(offset, element(x, offset)) for x, offset in stores.items()]
    operands = tuple(map(operand_of, (*inputs, *stores)))
    written = tuple(Store(number, *result) for number, result in enumerate(results, len(inputs)))
    return prune(Nest(tuple(axes), frozenset(reduced), operands, tuple(terms.items), written)), inputs


def operand_of(x: Value) -> Argument:
    if not isinstance(x.op, Parameter):
        return Argument(x.dtype, x.size)
    size = abi.stride_symbols(x.op.name, 0)[0].expr if x.op.layout == "strided" else x.size
    return Argument(x.dtype, size, x.op.layout)


def reads_mapped(node: Node) -> bool:
    return any(isinstance(op := ops.source_of(x).op, Parameter) and op.layout == "mapped" for x in node.inputs)
