"""Attention in tiles, with a running softmax, so that the scores are never stored whole.

Everything is transposed so that lanes are queries. Keys and values are then broadcast from where they lie, with
no packing, and the softmax needs no step across lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I64, U32
from graphkiln.fusion import Nest
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Pointer, Reg, Variable, fma, maths, maximum, minimum, select
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Epilogue, Tuned
from graphkiln.targets.cpu.microkernel import Run, multiply, row_tiles, tile_rows
from graphkiln.targets.cpu.operands import matrix_strides
from graphkiln.targets.cpu.products import FLOATS, Product
from graphkiln.targets.cpu.shell import Context, Shell, block

# A panel of scores for this many keys, with the keys and values themselves, about fills L1.
_KEYS = 96
# The queries that share one trip through the keys and values.
_QUERIES = 128


@dataclass(frozen=True)
class _Matrix:
    """The last two axes of a view, at one index of the others."""

    origin: Pointer
    down: Dim
    across: Dim

    def at(self, row: Dim, column: Dim) -> Pointer:
        return self.origin + (row * self.down + column * self.across)

    def rows(self, first: Dim, count: int, column: Dim = 0) -> list[Pointer]:
        start = self.at(first, column)
        return [start + n * self.down for n in range(count)]


def _matrix(pointer: Pointer, view: ops.View, index: Sequence[Dim]) -> _Matrix:
    strides = matrix_strides(view)
    assert strides is not None
    return _Matrix(pointer + view.at([*index, 0, 0]), *strides)


@dataclass(frozen=True)
class _Panel:
    """The state of one vector-wide group of queries: a row of each tile holds one value for each query."""

    first: Dim
    count: Dim
    queries: Pointer
    outputs: Pointer
    peak: Pointer
    total: Pointer


@dataclass(frozen=True)
class TiledAttention(Tuned):
    """Queries must be contiguous along their last axis. Masks come as [*batch, t, s], contiguous or constant along s.

    With `heads_inside` the result is [*batch, s, heads, e], as the projection after it wants. If `bounded`, a last
    operand [*batch, s, 1] says after how many keys the masks leave each query nothing more to see. For a `product`
    of pairs, keys are contiguous too, and values come as words [*batch, t / 2, e] that hold two keys'.
    """

    attention: ops.Attention
    heads_inside: bool
    bounded: bool = False
    product: Product = FLOATS

    @property
    def label(self) -> str:
        return "attention"

    def infer(self, *inputs: Value) -> Type:
        (*batch, s), e = inputs[0].shape[:-1], inputs[2].shape[-1]
        return Type(F32, (*batch[:-1], s, batch[-1], e) if self.heads_inside else (*batch, s, e))

    def flops(self, views: tuple[ops.View, ...]) -> Dim:
        features = views[0].shape[-1] + views[2].shape[-1]
        return 2 * sym.product(views[0].shape[:-1]) * views[1].shape[-2] * features

    def kernel(self, views: tuple[ops.View, ...], epilogue: Nest, context: Context) -> Kernel:
        target, (*batch, s, features), t = context.target, views[0].shape, views[1].shape[-2]
        # The depth of the first product, in steps, and the features of the values.
        lanes, d, e = target.lanes, features // self.product.pack, views[2].shape[-1]
        width = lanes * min(target.registers // 8, -(-max(sym.nominal(s), 1) // lanes))
        panels, heads = sym.ceildiv(s, width), max(sym.nominal(sym.product(batch)), 1)
        group = max(min(_QUERIES // width, sym.nominal(panels) * heads // (4 * target.cores)), 1)
        groups = sym.ceildiv(panels, group)

        shell = Shell("attention", epilogue.operands, context)
        k, finish = shell.k, Epilogue(shell, epilogue)
        deep, wide = (sym.ceildiv(n, lanes) * lanes for n in (d, e))
        state, scores = shell.tile(F32, group * (deep + wide + 2) * width), shell.tile(F32, _KEYS * width)
        tiles = _Tiles(k, width, lanes, tile_rows(width // lanes, target), scores, self.product, self.attention.scale)
        seen = k.local(I64, group)
        for *index, number in shell.items([*batch, groups], 2 * group * width * t * (d + e)):
            q, keys, values, *masks = (_matrix(p, view, index) for p, view in zip(shell.operands, views))
            bounds = masks.pop() if self.bounded else None
            first, last = (k.index(n * panels // groups) for n in (number, number + 1))

            def panel_at(n: Dim, first: Dim = first) -> _Panel:
                own = state + (n - first) * (deep + wide + 2) * width
                count = width if s % width == 0 else k.index(sym.minimum(s - n * width, width), 1, width)
                return _Panel(n * width, count, own, *(own + at * width for at in (deep, deep + wide, deep + wide + 1)))

            for n in k.range(first, last):
                tiles.start(panel_at(n), q, d, wide)
                if bounds:
                    seen[n - first] = 0
                    for query in k.range(panel_at(n).count):
                        seen[n - first] = maximum(seen[n - first], bounds.at(n * width + query, 0)[0].to(I64))
            for key, whole in _key_blocks(k, t, even=not self.bounded and self.product == FLOATS):
                for n in k.range(first, last):
                    panel, count = panel_at(n), whole
                    if bounds:
                        count = k.index(minimum(seen[n - first] - key, whole), None, _KEYS)
                    with k.when(k.value(count) > 0):
                        count = k.index(count, 1, _KEYS)
                        peaks = tiles.score(panel, keys, key, count, d, list(zip(masks, self.attention.fills)))
                        tiles.gather(panel, values, key, count, e, tiles.weigh(panel, peaks, count))
            for n in k.range(first, last):
                for query, column, vector, live in tiles.results(panel_at(n), t, e, self.attention.zero_nan):
                    at = [*index[:-1], query, *index[-1:]] if self.heads_inside else [*index, query]
                    sizes = [*batch[:-1], s, *batch[-1:]] if self.heads_inside else [*batch, s]
                    finish(sym.flatten(at, sizes), column, vector, live)
        return shell.finish(f"tiles of {group * width} queries x {_KEYS} keys")


def _key_blocks(k: Builder, t: Dim, even: bool) -> Iterator[tuple[Dim, Dim]]:
    if isinstance(t, int) and even:
        # Even blocks, so that the last is not a sliver.
        yield from row_tiles(k, 0, t, _KEYS)
    else:
        for number in k.range(sym.ceildiv(t, _KEYS)):
            yield block(k, number, _KEYS, t)


def _paired(low: Reg, high: Reg) -> Reg:
    """The bits of two weights, each rounded to bfloat16, in one float."""
    first, second = (weight.bitcast(U32) + 0x8000 for weight in (low, high))
    return (first >> 16 | second & 0xFFFF0000).bitcast(F32)


@dataclass(frozen=True)
class _Tiles:
    k: Builder
    width: int
    lanes: int
    most: int
    scores: Pointer
    product: Product
    scale: float

    @property
    def columns(self) -> range:
        return range(0, self.width, self.lanes)

    def multiply(self, sums: list[list[Variable]], rows: list[Pointer], run: Run, panel: Pointer) -> None:
        product = self.product
        multiply(sums, rows, [run], panel.viewed(product.right.storage), self.width * product.pack, None, product)

    def start(self, panel: _Panel, q: _Matrix, d: Dim, e: Dim) -> None:
        """Transpose the queries, with the last one repeated to fill the panel, and clear the sums.

        Floats are scaled here. Pairs move as the bits of one float, and their scores are scaled instead.
        """
        k, lanes = self.k, self.lanes
        for column in k.range(0, self.width, lanes):
            rows = [q.at(panel.first + sym.minimum(column + n, panel.count - 1), 0).viewed(F32) for n in range(lanes)]
            for depth, count in k.tiles(d, lanes):
                for n, vector in enumerate(k.transpose([row.load(depth, lanes, count) for row in rows])):
                    panel.queries.store(
                        (depth + n) * self.width + column, vector if self.product.pack > 1 else vector * self.scale
                    )
            # Not -inf, which would make NaN of a block of keys that are all masked.
            panel.peak.store(column, k.constant(float(np.finfo(np.float32).min), F32, lanes))
            panel.total.store(column, k.constant(0.0, F32, lanes))
        for at in k.range(0, e * self.width, lanes):
            panel.outputs.store(at, k.constant(0.0, F32, lanes))

    def score(
        self, panel: _Panel, keys: _Matrix, key: Dim, count: Dim, d: Dim, masks: list[tuple[_Matrix, float | None]]
    ) -> list[Reg]:
        """Store the scores of a block of keys, and give the highest so far for each query."""
        k, lanes = self.k, self.lanes
        peaks = k.local(F32, self.width)
        for column in self.columns:
            peaks.store(column, panel.peak.load(column, lanes))
        for first, height in row_tiles(k, 0, count, self.most):
            sums = [[k.variable(0.0, F32, lanes) for _ in self.columns] for _ in range(height)]
            self.multiply(sums, keys.rows(key + first, height), Run(d, keys.across * self.product.pack), panel.queries)
            for j, column in enumerate(self.columns):
                peak, live = peaks.load(column, lanes), sym.minimum(sym.maximum(panel.count - column, 0), lanes)
                for i, totals in enumerate(sums):
                    score = totals[j].value * self.scale if self.product.pack > 1 else totals[j].value
                    for mask, fill in masks:
                        at = mask.at(key + first + i, panel.first + column)
                        entry = at[0] if mask.across == 0 else at.load(0, lanes, live)
                        score = score + entry if fill is None else select(entry, score, fill)
                    self.scores.store((first + i) * self.width + column, score)
                    # This passes over NaN, which reaches the total through its own weight.
                    peak = select(score > peak, score, peak)
                peaks.store(column, peak)
        return [peaks.load(column, lanes) for column in self.columns]

    def weigh(self, panel: _Panel, peaks: list[Reg], count: Dim) -> Pointer:
        """Turn the scores into weights, and give the factors by which earlier sums shrink under the new peaks."""
        k, lanes = self.k, self.lanes
        totals, shrink = [k.variable(0.0, F32, lanes) for _ in peaks], k.local(F32, self.width)
        pack = self.product.pack
        for step in k.range(sym.ceildiv(count, pack)):
            for column, peak, total in zip(self.columns, peaks, totals):
                scores = (self.scores.load((step * pack + n) * self.width + column, lanes) for n in range(pack))
                weights = [maths.exp_nonpositive(score - peak) for score in scores]
                weights[1:] = [select(k.value(step * pack + 1) < count, weight, 0.0) for weight in weights[1:]]
                self.scores.store(step * self.width + column, _paired(*weights) if pack > 1 else weights[0])
                total.value += sum(weights[1:], weights[0])
        for column, peak, total in zip(self.columns, peaks, totals):
            factor = maths.exp_nonpositive(panel.peak.load(column, lanes) - peak)
            shrink.store(column, factor)
            panel.peak.store(column, peak)
            panel.total.store(column, fma(panel.total.load(column, lanes), factor, total.value))
        return shrink

    def gather(self, panel: _Panel, values: _Matrix, key: Dim, count: Dim, e: Dim, shrink: Pointer) -> None:
        """Add the weighted values of a block of keys to the outputs."""
        k, lanes = self.k, self.lanes
        for first, height in row_tiles(k, 0, e, self.most):
            places = [[panel.outputs + ((first + i) * self.width + j) for j in self.columns] for i in range(height)]
            sums = [
                [k.variable(p.load(0, lanes) * shrink.load(j, lanes)) for p, j in zip(r, self.columns)] for r in places
            ]
            pack = self.product.pack
            rows = _Matrix(values.origin, values.across, values.down).rows(first, height, key // pack)
            self.multiply(sums, rows, Run(sym.ceildiv(count, pack), values.down), self.scores)
            for row, totals in zip(places, sums):
                for place, total in zip(row, totals):
                    place.store(0, total.value)

    def results(self, panel: _Panel, t: Dim, e: Dim, zero_nan: bool) -> Iterator[tuple[Dim, Dim, Reg, Dim]]:
        """(query, column, vector, live lanes) of the finished outputs."""
        k, lanes = self.k, self.lanes
        square = k.local(F32, lanes * lanes)
        for column in k.range(0, panel.count, lanes):
            total = select(k.value(t) == 0, k.value(1.0), panel.total.load(column, lanes))
            for depth, count in k.tiles(e, lanes):
                rows = [
                    panel.outputs.load((depth + n) * self.width + column, lanes) * (1 / total) for n in range(lanes)
                ]
                rows = [select(total > 0, row, 0.0) for row in rows] if zero_nan else rows
                for n, vector in enumerate(k.transpose(rows)):
                    square.store(n * lanes, vector)
                for query in k.range(sym.minimum(panel.count - column, lanes)):
                    yield panel.first + column + query, depth, square.load(query * lanes, lanes), count
