"""How a GEMM's work is cut up for the caches and the threads."""

from dataclasses import dataclass

from graphkiln import symbolic as sym
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.choices import Choice
from graphkiln.targets.cpu.target import Target

# With fewer tiles of rows to a panel than this, fetching the panel takes longer than using it.
_FEWEST_TILES = 16


@dataclass(frozen=True)
class Extent:
    """A GEMM in register tiles. A step of the depth reads 4 bytes of each row, and `step_bytes` of a panel."""

    batch: Dim
    tiles: Dim
    tile_rows: int
    panels: Dim
    steps: Dim
    step_bytes: int


@dataclass(frozen=True)
class Blocks:
    """How many blocks the rows and the columns are cut into, and the order of work between blocks and inside one."""

    rows: Dim
    columns: Dim
    rows_first: bool
    rows_outer: bool
    # The steps of a panel that all rows of a block take before any goes on, unless they take it whole.
    depth: int | None = None


def choose_blocks(size: Extent, target: Target, choice: Choice) -> Blocks:
    wanted, steps = sym.ceildiv(8 * target.cores, size.batch), max(sym.nominal(size.steps), 1)
    tiles, panels = sym.nominal(size.tiles), sym.nominal(size.panels)
    panel_bytes, tile_bytes = steps * size.step_bytes, 4 * steps * size.tile_rows
    # If all the weights stay in L2, each tile of rows is read once and its results are written in order.
    rows_outer = panels * panel_bytes <= target.l2_bytes // 2 and tiles >= 2 * panels
    if rows_outer if choice.rows_outer is None else choice.rows_outer:
        fewest = sym.ceildiv(size.tiles, 4 * _FEWEST_TILES) if size.batch != 1 else 1
        return Blocks(sym.minimum(size.tiles, sym.maximum(wanted, fewest)), 1, True, True)
    # A block of rows stays in L2 while panels stream past it, each fetched during the one before.
    fit = max(target.l2_bytes // 2 // tile_bytes, _FEWEST_TILES)
    spread = sym.minimum(sym.ceildiv(wanted, 4 * size.panels), size.tiles // 4)
    rows = sym.minimum(sym.maximum(sym.maximum((size.tiles + fit // 2) // fit, spread), 1), size.tiles)
    rows_first = isinstance(size.tiles, int) and tiles * tile_bytes > panels * panel_bytes
    depth = choice.depth
    if depth is None and 4 * panel_bytes > target.l2_bytes and tiles > 1:
        # The piece in use and the one being fetched must leave most of L2 to the rows.
        depth = target.l2_bytes // 8 // size.step_bytes
    return Blocks(rows, sym.minimum(size.panels, sym.ceildiv(wanted, rows)), rows_first, False, depth or None)
