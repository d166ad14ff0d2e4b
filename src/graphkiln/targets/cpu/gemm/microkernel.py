"""The register tile that GEMM, convolution and attention share: broadcast from rows, vectors from a panel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln import symbolic as sym
from graphkiln.kernel import Builder, Pointer, Variable
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.gemm.products import FLOATS, Product
from graphkiln.targets.cpu.target import Target

_UNROLL = 4
# Loops this short are written out.
_SHORT = 9
# More rows than this need more address registers than there are.
MAX_ROWS = 12


@dataclass(frozen=True)
class Run:
    """One loop of a reduction: its trips, and how far each moves along the rows."""

    trips: Dim
    stride: Dim


@dataclass(frozen=True)
class Lookahead:
    """Memory to prefetch while a tile is multiplied: `step` bytes further for each element of the reduction."""

    start: Pointer
    step: Dim


def tile_rows(vectors: int, target: Target, product: Product = FLOATS) -> int:
    """The rows that fit in registers beside a row of the panel and one broadcast."""
    return min((target.registers - product.spare_registers(vectors) - vectors - 1) // vectors, MAX_ROWS)


def panel_vectors(columns: int, target: Target, product: Product = FLOATS) -> int:
    """The width of panel that gets through this many columns in the fewest cycles."""

    def cycles(vectors: int) -> float:
        # Two FMAs and two loads start in each cycle. Loads near their limit stall now and then.
        rows = tile_rows(vectors, target, product)
        return (rows * vectors + max(0.0, 1.6 * (rows + vectors) - rows * vectors)) / rows

    whole = -(-columns // target.lanes)

    def total(vectors: int) -> float:
        return whole // vectors * cycles(vectors) + (cycles(whole % vectors) if whole % vectors else 0)

    best = target.registers // 8
    if product.joined:
        return min(whole, best)
    # Integers gain nothing from a wider panel, whose remainder would double the code.
    return min(
        range(1, min(whole, best + product.left.is_float) + 1), key=lambda v: (round(total(v), 3), abs(v - best))
    )


def row_tiles(k: Builder, first: Dim, count: Dim, most: int) -> Iterator[tuple[Dim, int]]:
    """(first row, rows) of register tiles. Known rows are dealt evenly, since a short tile waits on its own sums."""
    if isinstance(count, int):
        tiles = -(-count // most)
        rows, taller = divmod(count, max(tiles, 1))
        for start, height, trips in ((0, rows + 1, taller), (taller * (rows + 1), rows, tiles - taller)):
            for trip in k.range(trips):
                yield first + start + trip * height, height
        return
    for trip in k.range(count // most):
        yield first + trip * most, most
    for rows in range(1, most):
        with k.when(k.value(count % most) == rows):
            yield first + count - rows, rows


def multiply(
    sums: Sequence[Sequence[Variable]],
    rows: Sequence[Pointer],
    runs: Sequence[Run],
    panel: Pointer,
    pitch: Dim,
    ahead: Lookahead | None = None,
    product: Product = FLOATS,
) -> None:
    """sums[i][j] += rows[i][offset] * (vector j of the panel's row), over nested runs. Rows are `pitch` apart."""
    k = panel.address.k
    # LLVM would reorder the integer additions of several steps, and run out of registers.
    for steps in _steps(k, runs, 1 + product.joined if product.lowering == "paired" else _UNROLL):
        if ahead:
            for line in range(0, (ahead.step if isinstance(ahead.step, int) else 16) * len(steps), 64):
                ahead.start.prefetch(steps[0][0] * ahead.step + line, level=2)
        values = [[total.value for total in row] for row in sums]
        lanes = values[0][0].lanes
        first, start = panel + steps[0][0] * pitch, steps[0]
        for taken in (steps[n : n + 1 + product.joined] for n in range(0, len(steps), 1 + product.joined)):
            lines = [first + (depth - start[0]) * pitch for depth, _ in taken]
            vectors = [[product.vector(line, j, lanes) for line in lines] for j in range(len(values[0]))]
            for row, totals in zip(rows, values):
                elements = [product.element(row + start[1] + (offset - start[1]), lanes) for _, offset in taken]
                totals[:] = [product.add(total, list(zip(elements, own))) for own, total in zip(vectors, totals)]
        for variables, totals in zip(sums, values):
            for variable, total in zip(variables, totals):
                variable.value = total


def _steps(
    k: Builder, runs: Sequence[Run], unroll: int, depth: Dim = 0, offset: Dim = 0
) -> Iterator[list[tuple[Dim, Dim]]]:
    """Loop over the runs. Each trip gives a few steps: (row of the panel, offset along the rows)."""
    total = sym.product(run.trips for run in runs)
    if isinstance(total, int) and total <= min(_SHORT, unroll * unroll):
        indices = (sym.unflatten(n, [run.trips for run in runs]) for n in range(total))
        yield [(depth + n, offset + sum(i * r.stride for i, r in zip(index, runs))) for n, index in enumerate(indices)]
    elif len(runs) > 1:
        inner = sym.product(run.trips for run in runs[1:])
        for trip in k.range(runs[0].trips):
            yield from _steps(k, runs[1:], unroll, depth + trip * inner, offset + trip * runs[0].stride)
    else:
        stride, whole = runs[0].stride, total // unroll * unroll
        for trip in k.range(total // unroll):
            yield [(depth + trip * unroll + n, offset + (trip * unroll + n) * stride) for n in range(unroll)]
        if isinstance(rest := total - whole, int):
            yield from _steps(k, [Run(rest, stride)], unroll, depth + whole, offset + whole * stride) if rest else ()
        else:
            # Joined steps, which are unrolled by two, come in even numbers.
            for trip in k.range(total % unroll if unroll > 2 else 0):
                yield [(depth + whole + trip, offset + (whole + trip) * stride)]
