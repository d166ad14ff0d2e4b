"""GEMM, which also runs every convolution that is not depthwise: there the rows are a view of sliding windows."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, U8
from graphkiln.fusion import Nest
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Pointer, Reg
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim, Shape
from graphkiln.targets.cpu.epilogue import Epilogue, Tuned
from graphkiln.targets.cpu.microkernel import Lookahead, Run, multiply, tile_rows
from graphkiln.targets.cpu.shell import Context, Shell
from graphkiln.targets.cpu.target import Target

# With fewer tiles of rows to a panel than this, fetching the panel takes longer than using it.
_FEWEST_TILES = 16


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
        tiles = sym.ceildiv(rows, most)
        blocks = _choose_blocks(sym.product(batch), tiles, panels, depth, width, most, target)

        shell = Shell(self.name, epilogue.operands, context)
        k, finish = shell.k, Epilogue(shell, epilogue)

        lanes, tile_of_sums = target.lanes, k.local(F32, most * width)

        def row_pointers(index: list[Dim], numbers: list[Dim]) -> list[Pointer]:
            starts = [a.at([*index, *sym.unflatten(n, row_shape), *[0] * self.depth_rank]) for n in numbers]
            origin = shell.operands[0] + starts[0]
            return [origin + (start - starts[0]) for start in starts]

        def tile_kernel(index: list[Dim], first: Dim, height: Dim, panel: Dim, ahead: Lookahead | None) -> None:
            source, number = shell.operands[1] + b.at([*index, panel, 0, 0]), sym.flatten(index, batch)
            top, left = (first, number * self.columns) if self.side_by_side else (number * rows + first, 0)
            count = height if isinstance(height, int) else most - 1
            lines = row_pointers(index, [first + sym.minimum(i, height - 1) for i in range(count)])

            def products(height: int, vectors: int) -> list[list[Reg]]:
                sums = [[k.variable(0.0, F32, lanes) for _ in range(vectors)] for _ in range(height)]
                multiply(sums, lines[:height], runs, source, width, ahead)
                return [[total.value for total in row] for row in sums]

            if isinstance(height, int):
                for column, counts in _panel_of(k, panel, self.columns, width, lanes):
                    for i, totals in enumerate(products(height, len(counts))):
                        for j, (total, live) in enumerate(zip(totals, counts)):
                            finish(top + i, left + column + j * lanes, total, live)
                return
            # The heights that a last tile may have share one epilogue, or the code would be several times as long.
            for candidate in range(1, most):
                with k.when(k.value(height) == candidate):
                    for i, totals in enumerate(products(candidate, width // lanes)):
                        for j, total in enumerate(totals):
                            tile_of_sums.store(i * width + j * lanes, total)
            for column, counts in _panel_of(k, panel, self.columns, width, lanes):
                for row in k.range(height):
                    for j, live in enumerate(counts):
                        total = tile_of_sums.load(row * width + j * lanes, lanes)
                        finish(top + row, left + column + j * lanes, total, live)

        order = 1 if blocks.rows_first else -1
        work = 2 * depth * width * most * tiles * panels // (blocks.rows * blocks.columns)
        for *index, major, minor in shell.items([*batch, *[blocks.rows, blocks.columns][::order]], work):
            row_block, column_block = (major, minor)[::order]
            first_tile, last_tile = (k.index(n * tiles // blocks.rows) for n in (row_block, row_block + 1))
            own_panels = [k.index(n * panels // blocks.columns) for n in (column_block, column_block + 1)]
            # The tiles share out the next panel between them.
            step = k.index(sym.ceildiv(4 * width, tiles // blocks.rows))
            for panel, tile in _pairs(k, own_panels, [first_tile, last_tile], blocks.rows_outer):
                following = (shell.operands[1] + (b.at([*index, panel, 0, 0]) + depth * width)).viewed(U8)
                ahead = None if blocks.rows_outer else Lookahead(following + (tile - first_tile) * depth * step, step)
                for first, height in _tile_of(k, tile, rows, most):
                    tile_kernel(index, first, height, panel, ahead)
        return shell.finish(f"{most} x {width} register tiles, {'rows' if blocks.rows_outer else 'panels'} streamed")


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
    """How many blocks the rows and the columns are cut into, and the order of work between blocks and inside one."""

    rows: Dim
    columns: Dim
    rows_first: bool
    rows_outer: bool


def _choose_blocks(batch: Dim, tiles: Dim, panels: Dim, depth: Dim, width: int, most: int, target: Target) -> _Blocks:
    wanted, row_bytes = sym.ceildiv(8 * target.cores, batch), 4 * max(sym.nominal(depth), 1)
    likely_tiles, likely_panels = sym.nominal(tiles), sym.nominal(panels)
    if likely_panels * width * row_bytes <= target.l2_bytes // 2 and likely_tiles >= 2 * likely_panels and batch == 1:
        # All the weights stay in L2, so each tile of rows is read once and its results are written in order.
        return _Blocks(sym.minimum(tiles, wanted), 1, True, True)
    # A block of rows stays in L2 while panels stream past it, each fetched during the one before.
    fit = max(target.l2_bytes // 2 // (most * row_bytes), _FEWEST_TILES)
    spread = sym.minimum(sym.ceildiv(wanted, 4 * panels), tiles // 4)
    rows = sym.minimum(sym.maximum(sym.maximum((tiles + fit // 2) // fit, spread), 1), tiles)
    rows_first = isinstance(tiles, int) and tiles * most > likely_panels * width
    return _Blocks(rows, sym.minimum(panels, sym.ceildiv(wanted, rows)), rows_first, False)


def _pairs(k: Builder, panels: list[Dim], tiles: list[Dim], rows_outer: bool) -> Iterator[tuple[Dim, Dim]]:
    slow, fast = (tiles, panels) if rows_outer else (panels, tiles)
    for outer in k.range(slow[0], slow[1]):
        for inner in k.range(fast[0], fast[1]):
            yield (inner, outer) if rows_outer else (outer, inner)


def _tile_of(k: Builder, tile: Dim, rows: Dim, most: int) -> Iterator[tuple[Dim, Dim]]:
    """(first row, rows) of a numbered tile, in a branch for the taller ones and one for the shorter."""
    if isinstance(rows, int):
        height, taller = divmod(rows, -(-rows // most))
        first = k.index(tile * height + sym.minimum(tile, taller))
        for own, chosen in [(height + 1, k.value(tile) < taller), (height, k.value(tile) >= taller)][not taller :]:
            with k.when(chosen):
                yield first, own
        return
    with k.when(k.value(rows - tile * most) >= most):
        yield k.index(tile * most), most
    with k.otherwise():
        yield k.index(tile * most), k.index(rows - tile * most, 1, most - 1)


def _panel_of(k: Builder, panel: Dim, columns: Dim, width: int, lanes: int) -> Iterator[tuple[Dim, list[Dim]]]:
    """(first column, live lanes of each vector) of a panel, in a branch for whole ones and one for the last."""
    whole, rest = columns // width, columns % width
    if whole != 0:
        with k.when(k.value(panel) < whole if rest != 0 else k.value(True)):
            yield k.index(panel, 0, whole - 1) * width, [lanes] * (width // lanes)
    if rest != 0:
        with k.when(k.value(panel) >= whole):
            counts = [sym.minimum(sym.maximum(rest - start, 0), lanes) for start in range(0, width, lanes)]
            yield whole * width, [count for count in counts if count != 0]
