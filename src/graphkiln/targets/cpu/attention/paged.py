"""Attention over a paged cache. Its lanes are keys and then features, so one query fills them as well as many do.

A tile's rows are the queries of neighbouring tokens, for all the heads that share one head of keys. Keys go in blocks
at fixed positions, with a running softmax. So a row's result does not depend on the rows that it comes with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import add

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I32, I64, U8, DType
from graphkiln.format.abi import PAGE
from graphkiln.graph import Type, Value
from graphkiln.kernel import ADDRESS, Builder, Function, Pointer, Reg, Variable, fma, maths, maximum, minimum, select
from graphkiln.ops.nn.paged_attention import PagedAttention, page_of
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.attention.one_query import LOWEST

# The keys and values of a block stay in L2 while the rows of an item take turns, and a tile's scores stay in L1.
_KEYS, _ITEM_ROWS, _TILE_ROWS = 8 * PAGE, 48, 6


@dataclass(frozen=True)
class PagedKernel(Routine):
    op: PagedAttention
    registers: int
    foldable = False

    @property
    def label(self) -> str:
        return self.op.label

    def infer(self, *inputs: Value) -> Type:
        return self.op.infer(*inputs)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (pages, tables, sequences, positions, queries, *_), lanes = context.k, inputs, context.lanes
        tokens, heads, features = queries.shape[0], *map(sym.nominal, queries.shape[1:])
        group = heads // sym.nominal(pages.shape[2])
        shape = _Shape(features, lanes, self.registers, pages.data.dtype, self.op.cap)
        most = max(_ITEM_ROWS // group, 1)
        state, scores = context.tile(F32, most * group * shape.row), context.tile(F32, _TILE_ROWS * _KEYS)
        ranges, addresses = k.local(I64, 2 * most * group), k.local(ADDRESS, _KEYS // PAGE + 1)

        # An item for each token, of which only those that start a run in one sequence have work.
        for head, token in context.items([pages.shape[2], tokens]):
            sequence = sequences.data[token]
            with k.when((k.value(token % most) == 0) | (sequences.data[sym.maximum(token - 1, 0)] != sequence)):
                count, low, high = k.variable(0), k.variable(1 << 62), k.variable(0)
                for own in k.range(token, k.index(sym.minimum((token // most + 1) * most, tokens))):
                    k.break_if(sequences.data[own] != sequence)
                    page_of(k, pages, tables, sequence, position := positions.data[own])
                    first = maximum(position + 1 - self.op.window, 0) if self.op.window else k.value(0)
                    count.value, low.value, high.value = (
                        count.value + 1,
                        minimum(low.value, first),
                        maximum(high.value, position),
                    )
                    for member in k.range(group):
                        row = (own - token) * group + member
                        ranges[2 * row], ranges[2 * row + 1] = first, position + 1
                        query = queries.data + (own * heads + head * group + member) * features
                        shape.start(state + row * shape.row, query, self.op.scale)
                rows, last = k.index(count.value * group, 1, most * group), k.index(high.value)
                for start in k.range(k.index(low.value // _KEYS * _KEYS), last + 1, _KEYS):
                    for page in k.range(_KEYS // PAGE + 1):
                        number = page_of(k, pages, tables, sequence, k.value(sym.minimum(start + page * PAGE, last)))
                        addresses[page] = (
                            pages.data + sym.flatten([number, self.op.layer, head, 0, 0], pages.shape)
                        ).address
                    for top in k.range(0, rows, _TILE_ROWS):
                        height = sym.minimum(rows - top, _TILE_ROWS)
                        for fixed in sorted({n * group % _TILE_ROWS or _TILE_ROWS for n in range(most + 1)}):
                            with k.when(k.value(height) == fixed):
                                given = state + top * shape.row, ranges + 2 * top, start, addresses, scores
                                k.call(_tile(shape, fixed), *given, top)
                for row in k.range(rows):
                    at = ((token + row // group) * heads + head * group + row % group) * features
                    shape.finish(state + row * shape.row, outputs[0].data + at)


@dataclass(frozen=True)
class _Shape:
    """The state of a row is its scaled query, its weighted values so far, its highest score and its total weight."""

    features: int
    lanes: int
    registers: int
    stored: DType
    cap: float | None

    @property
    def padded(self) -> int:
        return -(-self.features // self.lanes) * self.lanes

    @property
    def row(self) -> int:
        return 2 * self.padded + self.lanes

    def start(self, row: Pointer, query: Pointer, scale: float) -> None:
        k = row.address.k
        for at, count in k.tiles(self.features, self.lanes):
            row.store(at, query.load(at, self.lanes, count) * (scale / (self.cap or 1)))
            row.store(self.padded + at, k.constant(0.0, F32, self.lanes))
        row[2 * self.padded], row[2 * self.padded + 1] = LOWEST, 0.0

    def finish(self, row: Pointer, result: Pointer) -> None:
        inverse = 1 / row[2 * self.padded + 1]
        for at, count in row.address.k.tiles(self.features, self.lanes):
            result.store(at, row.load(self.padded + at, self.lanes) * inverse, count)

    def vectors(self, height: int, most: int) -> int:
        """As many in each row of a tile as fit in the registers, as a power of two."""
        return min(1 << ((self.registers - 1) // (height + 1)).bit_length() - 1, most)


@cache
def _tile(shape: _Shape, height: int) -> Function:
    """tile(state, the range of keys for each row, the block's first key, pages, scores, its first row)"""
    k = Builder(f"paged_tile_{height}")
    state, ranges, start = k.pointer(F32), k.pointer(I64), k.parameter(I64)
    addresses, scores, is_first = k.pointer(ADDRESS), k.pointer(F32), k.parameter(I64) == 0
    rows = [state + i * shape.row for i in range(height)]
    own = [[minimum(maximum(ranges[2 * i + n] - start, 0), _KEYS) for n in (0, 1)] for i in range(height)]
    low, high = own[0]
    for other in own[1:]:
        low, high = minimum(low, other[0]), maximum(high, other[1])
    with k.when(low < high):
        begin, end = k.index(low, 0, _KEYS), k.index(high, 1, _KEYS)
        pages = k.index(begin // PAGE), k.index(sym.ceildiv(end, PAGE))
        _score(k, shape, rows, addresses, pages, scores, is_first)
        for i in k.range(height):
            seen = [minimum(maximum(ranges[2 * i + n] - start, 0), _KEYS).to(I32) for n in (0, 1)]
            _weigh(k, shape, state + i * shape.row, scores + i * _KEYS, pages, seen)
        _gather(k, shape, rows, addresses, pages, (begin, end), scores)
    return k.finish()


def _score(
    k: Builder,
    shape: _Shape,
    rows: Sequence[Pointer],
    addresses: Pointer,
    pages: tuple[Dim, Dim],
    scores: Pointer,
    is_first: Reg,
) -> None:
    lanes, count = shape.lanes, shape.vectors(len(rows), PAGE // shape.lanes)
    line = PAGE * shape.stored.itemsize
    for page in k.range(*pages):
        keys = Pointer(addresses[page], shape.stored)
        # The next page's keys and this one's values come from memory meanwhile. Later tiles find them in the cache.
        following = Pointer(select(is_first, addresses[page + 1], addresses[page]), U8)
        values = (keys + select(is_first, k.value(PAGE * shape.features), 0)).viewed(U8)
        for column in k.range(0, PAGE, count * lanes):
            sums = [[k.variable(0.0, F32, lanes) for _ in range(count)] for _ in rows]
            for first, steps in k.tiles(shape.features, 4):
                for at in range(0, sym.nominal(steps) * line * count * lanes // PAGE, 64):
                    offset = (first * count * lanes + column * shape.features) * shape.stored.itemsize + at
                    following.prefetch(offset, level=2)
                    values.prefetch(offset, level=2)
                for feature in (first + n for n in range(sym.nominal(steps))):
                    loaded = [keys.load(feature * PAGE + column + j * lanes, lanes).to(F32) for j in range(count)]
                    _add_products(sums, [row[feature] for row in rows], loaded)
            for i, totals in enumerate(sums):
                for j, total in enumerate(totals):
                    scores.store(i * _KEYS + page * PAGE + column + j * lanes, total.value)


def _add_products(sums: Sequence[Sequence[Variable]], factors: Sequence[Reg], vectors: Sequence[Reg]) -> None:
    for totals, factor in zip(sums, factors):
        for total, vector in zip(totals, vectors):
            total.value = fma(factor, vector, total.value)


def _weigh(
    k: Builder, shape: _Shape, row: Pointer, scores: Pointer, pages: tuple[Dim, Dim], seen: Sequence[Reg]
) -> None:
    """Turn a row's scores into weights, and shrink what it has so far to suit its new highest score."""
    lanes, peak, total = shape.lanes, row + 2 * shape.padded, row + 2 * shape.padded + 1
    highest, weights = k.variable(peak[0], lanes=2 * lanes), k.variable(0.0, F32, 2 * lanes)
    for at in k.range(pages[0] * PAGE, pages[1] * PAGE, 2 * lanes):
        score, key = scores.load(at, 2 * lanes), k.iota(2 * lanes) + k.value(at).to(I32)
        score = maths.tanh(score) * shape.cap if shape.cap else score
        scores.store(at, score := select((key >= seen[0]) & (key < seen[1]), score, -np.inf))
        highest.value = select(score > highest.value, score, highest.value)
    new = k.fold(lambda a, b: select(a > b, a, b), highest.value)
    for at in k.range(pages[0] * PAGE, pages[1] * PAGE, 2 * lanes):
        scores.store(at, weight := maths.exp_nonpositive(scores.load(at, 2 * lanes) - new))
        weights.value += weight
    shrink = maths.exp_nonpositive(peak[0] - new)
    peak[0], total[0] = new, fma(total[0], shrink, k.fold(add, weights.value))
    for at in k.range(shape.padded, 2 * shape.padded, lanes):
        row.store(at, row.load(at, lanes) * shrink)


def _gather(
    k: Builder,
    shape: _Shape,
    rows: Sequence[Pointer],
    addresses: Pointer,
    pages: tuple[Dim, Dim],
    keys: tuple[Dim, Dim],
    weights: Pointer,
) -> None:
    """Only the keys that some row sees are read, since the rest of a page may hold anything."""
    lanes, features = shape.lanes, shape.features
    for column, width in k.tiles(features, shape.vectors(len(rows), 8) * lanes):
        parts = [(at, min(sym.nominal(width) - at, lanes)) for at in range(0, sym.nominal(width), lanes)]
        places = [[row + (shape.padded + column + at) for at, _ in parts] for row in rows]
        sums = [[k.variable(place.load(0, lanes)) for place in own] for own in places]
        for page in k.range(*pages):
            values = Pointer(addresses[page], shape.stored) + (PAGE * features + column)
            first, end = (k.index(sym.minimum(sym.maximum(n - page * PAGE, 0), PAGE)) for n in keys)
            for slot in k.range(first, end):
                loaded = [values.load(slot * features + at, lanes, count).to(F32) for at, count in parts]
                _add_products(sums, [weights[i * _KEYS + page * PAGE + slot] for i in range(len(rows))], loaded)
        for own, totals in zip(places, sums):
            for place, total in zip(own, totals):
                place.store(0, total.value)
