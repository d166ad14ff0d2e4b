"""GEMM, which also runs every convolution that is not depthwise: there the rows are a view of sliding windows."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, U8
from graphkiln.fusion import Nest
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim, Shape
from graphkiln.targets.cpu.epilogue import Epilogue, Tuned
from graphkiln.targets.cpu.microkernel import Lookahead, Run, multiply, panel_vectors, tile_rows
from graphkiln.targets.cpu.shell import Context, Shell
from graphkiln.targets.cpu.target import Target


def pack_panels(b: Value, target: Target) -> Value:
    """[*batch, depth, columns] as [*batch, panels, depth, width], in memory. Constants are packed at compile time."""
    *batch, depth, columns = b.shape
    width = panel_vectors(max(sym.nominal(columns), 1), target) * target.lanes
    panels = sym.ceildiv(columns, width)
    padded = ops.pad(b, [*[(0, 0)] * (b.rank - 1), (0, panels * width - columns)]) if columns % width != 0 else b
    shape = (*batch, panels, depth, width)
    return ops.copy(ops.reindex(padded, shape, lambda *i: (*i[:-3], i[-2], i[-3] * width + i[-1])))


@dataclass(frozen=True)
class Gemm(Tuned):
    """a [*batch, *rows, *depth] times packed panels [*batch, panels, depth, width], of which `columns` are real.

    `a` is any view that is linear along the depth. The batches' results lie one after another, or, for the groups
    of a convolution, side by side in each row.
    """

    shape: Shape
    columns: Dim
    depth_rank: int = 1
    side_by_side: bool = False
    name: str = "matmul"

    @property
    def label(self) -> str:
        return self.name

    def infer(self, *inputs: Value) -> Type:
        return Type(F32, self.shape)

    def flops(self, views: tuple[ops.View, ...]) -> Dim:
        return 2 * sym.product(views[0].shape) * self.columns

    def kernel(self, views: tuple[ops.View, ...], epilogue: Nest, context: Context) -> Kernel:
        (a, b), target = views, context.target
        *batch, panels, depth, packed_width = b.shape
        row_shape, width = a.shape[len(batch) : -self.depth_rank], sym.nominal(packed_width)
        rows, runs = sym.product(row_shape), _runs(a, self.depth_rank)
        most = tile_rows(width // target.lanes, target)
        blocks = _choose_blocks(sym.product(batch), rows, panels, depth, width, most, target)

        shell = Shell(self.name, epilogue.operands, context)
        k, finish = shell.k, Epilogue(shell, epilogue)
        tiles = sym.ceildiv(rows, most)
        row_blocks, panel_blocks = sym.ceildiv(tiles, blocks.tiles), sym.ceildiv(panels, blocks.panels)
        grid = [row_blocks, panel_blocks] if blocks.rows_first else [panel_blocks, row_blocks]
        work = 2 * depth * sym.minimum(rows, blocks.tiles * most) * blocks.panels * width
        for *index, major, minor in shell.items([*batch, *grid], work):
            row_block, panel_block = (major, minor) if blocks.rows_first else (minor, major)
            first_tile, last_tile = (k.index(n * tiles // row_blocks) for n in (row_block, row_block + 1))
            first_panel, last_panel = (k.index(n * panels // panel_blocks) for n in (panel_block, panel_block + 1))
            for panel, tile in _pairs(k, (first_panel, last_panel), (first_tile, last_tile), blocks.rows_outer):
                source = shell.operands[1] + b.at([*index, panel, 0, 0])
                ahead = None
                if blocks.prefetch:
                    step = -(-4 * width // min(blocks.tiles, max(sym.nominal(tiles), 1)))
                    ahead = Lookahead((source + depth * width).viewed(U8) + (tile - first_tile) * depth * step, step)
                for first, height in _tile_of(k, tile, rows, most):
                    for column, counts in _panel_of(k, panel, self.columns, width, target.lanes):
                        sums = [[k.variable(0.0, F32, target.lanes) for _ in counts] for _ in range(height)]
                        at = [
                            [*index, *sym.unflatten(first + i, row_shape), *[0] * self.depth_rank]
                            for i in range(height)
                        ]
                        origin = shell.operands[0] + a.at(at[0])
                        multiply(sums, [origin + (a.at(i) - a.at(at[0])) for i in at], runs, source, width, ahead)
                        number = sym.flatten(index, batch)
                        top, left = (0, number * self.columns) if self.side_by_side else (number * rows, 0)
                        for i, totals in enumerate(sums):
                            for j, (total, count) in enumerate(zip(totals, counts)):
                                finish(top + first + i, left + column + j * target.lanes, total.value, count)
        return shell.finish(
            f"{most} x {width} register tiles, blocks of {blocks.tiles * most} x {blocks.panels * width}"
        )


def _runs(a: ops.View, rank: int) -> list[Run]:
    """The depth as nested loops, with neighbours joined where memory runs on from one to the next."""
    runs: list[Run] = []
    for size, axis in zip(a.shape[-rank:], ops.axes_of(a.shape)[-rank:]):
        parts = sym.linear(a.offset, axis)
        assert parts is not None
        if runs and runs[-1].stride == size * parts[0]:
            runs[-1] = Run(runs[-1].trips * size, parts[0])
        elif size != 1:
            runs.append(Run(size, parts[0]))
    return runs


@dataclass(frozen=True)
class _Blocks:
    """A work item's size in row tiles and panels, and the order of work between items and inside one."""

    tiles: int
    panels: int
    rows_first: bool
    rows_outer: bool
    prefetch: bool


def _choose_blocks(batch: Dim, rows: Dim, panels: Dim, depth: Dim, width: int, most: int, target: Target) -> _Blocks:
    tiles, count = (max(sym.nominal(n), 1) for n in (sym.ceildiv(rows, most), panels))
    row_bytes = 4 * max(sym.nominal(depth), 1)
    wanted = -(-4 * target.cores // max(sym.nominal(batch), 1))
    if count * width * row_bytes <= target.l2_bytes // 2 and tiles >= count:
        # All the weights stay in L2, so each tile of rows is read once and its results are written in order.
        return _Blocks(max(tiles // (2 * wanted), 1), count, True, True, False)
    # A block of rows stays in L2 while panels stream past it, each fetched during the one before.
    fit = max(target.l2_bytes // 2 // (most * row_bytes), 8)
    row_blocks = max(round(tiles / fit), 1)
    if count * row_blocks < wanted:
        row_blocks = max(min(-(-wanted // count), tiles // 4), row_blocks)
    per_block = -(-tiles // row_blocks) if isinstance(rows, int) else max(fit, -(-tiles // row_blocks))
    return _Blocks(
        per_block,
        max(count * row_blocks // (2 * wanted), 1) if count > 1 else 1,
        tiles * most > count * width,
        False,
        True,
    )


def _pairs(k: Builder, panels: tuple[Dim, Dim], tiles: tuple[Dim, Dim], rows_outer: bool) -> Iterator[tuple[Dim, Dim]]:
    for outer in k.range(*(tiles if rows_outer else panels)):
        for inner in k.range(*(panels if rows_outer else tiles)):
            yield (inner, outer) if rows_outer else (outer, inner)


def _tile_of(k: Builder, tile: Dim, rows: Dim, most: int) -> Iterator[tuple[Dim, int]]:
    """(first row, rows) of a numbered tile, in a branch for each height that it can have."""
    if isinstance(rows, int):
        height, taller = divmod(rows, -(-rows // most))
        first = k.index(tile * height + sym.minimum(tile, taller))
        arms = [(height + 1, k.value(tile) < taller), (height, k.value(tile) >= taller)][not taller :]
    else:
        first, left = k.index(tile * most), k.value(sym.minimum(rows - tile * most, most))
        arms = [(height, left == height) for height in range(most, 0, -1) if not sym.nonnegative(height - 1 - rows)]
    for height, chosen in arms:
        with k.when(chosen):
            yield first, height


def _panel_of(k: Builder, panel: Dim, columns: Dim, width: int, lanes: int) -> Iterator[tuple[Dim, list[Dim]]]:
    """(first column, live lanes of each vector) of a numbered panel, in a branch for whole ones and one for the last."""
    whole, rest = columns // width, columns % width
    if whole != 0:
        with k.when(k.value(panel) < whole if rest != 0 else k.value(True)):
            yield k.index(panel, 0, whole - 1) * width, [lanes] * (width // lanes)
    if rest != 0:
        with k.when(k.value(panel) >= whole):
            counts = [sym.minimum(sym.maximum(rest - start, 0), lanes) for start in range(0, width, lanes)]
            yield whole * width, [count for count in counts if count != 0]
