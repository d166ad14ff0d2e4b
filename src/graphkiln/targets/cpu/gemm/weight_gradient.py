"""GEMM as a sum of outer products, for the gradients of weights: the depth is long, and it is the operands' slow axis.

A block of results waits in scratch memory while both operands stream past it, a few rows at a time. Those rows are
copied first, since their strides are often powers of two, under which they would evict each other from the caches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I32
from graphkiln.fusion import Nest
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Pointer
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Epilogue, Tuned
from graphkiln.targets.cpu.gemm.microkernel import Run, multiply, row_tiles, tile_rows
from graphkiln.targets.cpu.kernel_frame import Context, KernelFrame, block
from graphkiln.targets.cpu.target import Target

# A strip of each operand at this depth fits in L1.
_DEPTH = 128
# A piece of the depth is worth a block of results of its own if it is at least this long.
_SHORTEST_PIECE = 512
# How many rows ahead the copying prefetches. They lie too far apart for the processor to see it coming.
_AHEAD = 8
# Floats in a cache line.
_LINE = 16


def outer_products(a: Value, b: Value, target: Target, windows: Sequence[ops.Window] = ()) -> Value:
    """[*batch, m, n] from a [*batch, depth, m] and b [*batch, depth, n], both contiguous along their last axes.

    With windows the depth is [images, *positions], `b` has [images, *space], and the result is [*batch, m, n * taps].
    """
    batch, depth = a.shape[: -2 - len(windows)], sym.nominal(sym.product(a.shape[-2 - len(windows) : -1]))
    side, taps = int((target.l2_bytes / 14) ** 0.5), sym.nominal(sym.product(w.size for w in windows))
    rows, channels = _even_block(a.shape[-1], side, 1), _even_block(b.shape[-1], side * 3 // 2 // taps, target.lanes)
    blocks = sym.product([*batch, sym.ceildiv(a.shape[-1], rows), sym.ceildiv(b.shape[-1], channels)])
    pieces = max(min(-(-2 * target.cores // max(sym.nominal(blocks), 1)), depth // _SHORTEST_PIECE), 1)
    return ops.reduce("add", ops.apply(OuterGemm(tuple(windows), rows, channels, pieces), a, b), [0], keepdims=False)


def _even_block(total: Dim, most: int, multiple: int) -> int:
    most = max(most // multiple, 1) * multiple
    size = -(-total // -(-total // most)) if isinstance(total, int) else most
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class OuterGemm(Tuned):
    """Gives [pieces, *batch, m, n * taps]: a partial sum for each piece of the depth."""

    windows: tuple[ops.Window, ...]
    # How much of m, and of n, a block has.
    rows: int
    channels: int
    pieces: int

    @property
    def label(self) -> str:
        return "conv_weight_gradient" if self.windows else "matmul"

    @property
    def taps(self) -> int:
        return sym.nominal(sym.product(w.size for w in self.windows))

    def infer(self, *inputs: Value) -> Type:
        a, b = (x.shape for x in inputs)
        return Type(F32, (self.pieces, *a[: -2 - len(self.windows)], a[-1], b[-1] * self.taps))

    def flops(self, views: tuple[ops.View, ...]) -> Dim:
        return 2 * sym.product(views[0].shape) * views[1].shape[-1] * self.taps

    def kernel(self, views: tuple[ops.View, ...], epilogue: Nest, context: Context) -> Kernel:
        (a, b), target, frame = views, context.target, KernelFrame(self.label, epilogue.operands, context)
        k, finish, lanes, taps = frame.k, Epilogue(frame, epilogue), target.lanes, self.taps
        batch, steps = a.shape[: -2 - len(self.windows)], a.shape[-2 - len(self.windows) : -1]
        m, n, columns, depth = a.shape[-1], b.shape[-1], taps * self.channels, sym.product(steps)
        ahead = _AHEAD * _last_step(b) * (self.windows[-1].stride if self.windows else 1)
        left, right, totals = (
            _Strip.of(frame, length, width)
            for length, width in ((_DEPTH, self.rows), (_DEPTH, columns), (self.rows, columns))
        )
        grid = [self.pieces, *batch, sym.ceildiv(m, self.rows), sym.ceildiv(n, self.channels)]
        for piece, *index, down, across in frame.items(grid, 2 * self.rows * columns * depth // self.pieces):
            top, height = block(k, down, self.rows, m)
            first, breadth = block(k, across, self.channels, n)
            for at in k.range(0, self.rows * totals.pitch, lanes):
                totals.start.store(at, k.constant(0.0, F32, lanes))
            begin, end = (k.index(number * depth // self.pieces) for number in (piece, piece + 1))
            for start in k.range(begin, end, _DEPTH):
                count = k.index(sym.minimum(end - start, _DEPTH), 1, _DEPTH)
                for step in k.range(count):
                    image, *position = (k.index(i) for i in sym.unflatten(start + step, steps))
                    source = frame.operands[0] + a.at([*index, image, *position, top])
                    _copy(source, left.row(step), self.rows, height, lanes, _AHEAD * _last_step(a))
                    for tap, cell, live in self._cells(k, position, b.shape[len(batch) + 1 : -1], breadth):
                        source = frame.operands[1] + b.at([*index, image, *cell, first])
                        _copy(source, right.row(step) + tap * self.channels, self.channels, live, lanes, ahead)
                _accumulate(k, totals, left, right, count, self.rows, columns, target)
            for row in k.range(height):
                place = sym.flatten([piece, *index, top + row], [self.pieces, *batch, m])
                for column, live in k.tiles(breadth * taps, lanes):
                    # Taps are the slow axis of the block, and the fast one of the result.
                    wanted = k.iota(lanes) + k.value(column).to(I32)
                    found = column if taps == 1 else wanted % taps * self.channels + wanted // taps
                    finish(place, first * taps + column, totals.row(row).load(found, lanes, live), live)
        return frame.finish(f"outer products into blocks of {self.rows} x {columns}")

    def _cells(
        self, k: Builder, position: Sequence[Dim], space: Sequence[Dim], breadth: Dim
    ) -> Iterator[tuple[Dim, list[Dim], Dim]]:
        """Loop over a window: (tap, cell, the channels to read there, which in the padding are none)."""
        sizes = [w.size for w in self.windows]
        for tap in range(self.taps) if self.taps <= _LINE else k.range(self.taps):
            offsets = zip(self.windows, position, sym.unflatten(tap, sizes))
            cell = [at * w.stride + t * w.dilation - w.before for w, at, t in offsets]
            if all(w.before == 0 and w.after == 0 for w in self.windows):
                yield tap, cell, breadth
                continue
            inside = k.value(True)
            for at, length in zip(cell, space):
                inside &= (k.value(at) >= 0) & (k.value(at) < length)
            with k.when(inside):
                yield tap, cell, breadth
            with k.otherwise():
                yield tap, cell, 0


@dataclass(frozen=True)
class _Strip:
    """Rows in scratch memory, an odd number of cache lines apart."""

    start: Pointer
    pitch: int

    @staticmethod
    def of(frame: KernelFrame, rows: int, width: int) -> "_Strip":
        pitch = (-(-width // _LINE) | 1) * _LINE
        return _Strip(frame.tile(F32, rows * pitch), pitch)

    def row(self, number: Dim) -> Pointer:
        return self.start + number * self.pitch


def _last_step(x: ops.View) -> Dim:
    corner = [0] * (len(x.shape) - 2)
    return x.at([*corner, 1, 0]) - x.at([*corner, 0, 0])


def _copy(source: Pointer, destination: Pointer, size: int, live: Dim, lanes: int, ahead: Dim) -> None:
    """`size` floats, rounded up to vectors, of which all but the first `live` are zero."""
    k = source.address.k
    for at in range(0, size, lanes):
        empty = isinstance(live, int) and live <= at
        if at % _LINE == 0 and not empty:
            source.prefetch(ahead + at)
        destination.store(at, k.constant(0.0, F32, lanes) if empty else source.load(at, lanes, live - at))


def _accumulate(
    k: Builder, totals: _Strip, left: _Strip, right: _Strip, depth: Dim, rows: int, columns: int, target: Target
) -> None:
    lanes = target.lanes
    for column, width in k.tiles(columns, target.registers // 8 * lanes):
        vectors = sym.nominal(width) // lanes
        for first, height in row_tiles(k, 0, rows, tile_rows(vectors, target)):
            sums = [[k.variable(0.0, F32, lanes) for _ in range(vectors)] for _ in range(height)]
            lines = [left.start + first + i for i in range(height)]
            multiply(sums, lines, [Run(depth, left.pitch)], right.start + column, right.pitch)
            for i, row in enumerate(sums):
                for j, total in enumerate(row):
                    place, at = totals.row(first) + column, i * totals.pitch + j * lanes
                    place.store(at, place.load(at, lanes) + total.value)
