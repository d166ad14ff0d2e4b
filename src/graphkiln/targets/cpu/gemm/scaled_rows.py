"""Rows of float32 as scaled 16-bit integers, for `precision="int16"`.

Both vectors of a dot product are scaled by their Euclidean lengths. By the Cauchy-Schwarz inequality its sum then
cannot leave 32 bits, whatever the input. A row's integers are padded with zeros, and followed by their float32 scale.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I16, I32, Array
from graphkiln.fusion import Nest
from graphkiln.graph import Type, Value
from graphkiln.kernel import Pointer, Reg, fma, select, sqrt
from graphkiln.ops.nn.quantisation import MAGIC
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Banding, Epilogue, Tuned
from graphkiln.targets.cpu.kernel_frame import Context, KernelFrame

# Rounding lengthens a vector of the longest depth by at most 64, and the product of the lengths stays below 2**31.
ROW_LENGTH, _COLUMN_LENGTH, LONGEST = 32_700.0, 65_000.0, 1 << 14
# The integers in a vector. The scale takes up one too, which keeps rows aligned.
VECTOR = 16
# Smaller weights count as zero. Well above the subnormal numbers, which are slow to multiply.
_TINY = 1e-30


def padded(depth: int) -> int:
    return -(-depth // VECTOR) * VECTOR


def scale_at(end: Pointer) -> Reg:
    """Of the row whose padded integers end here."""
    return end.viewed(F32)[0]


def scale_weights(weights: Array) -> tuple[Array, Array, Array]:
    """For [..., depth, columns]: (padded integers, each column's scale, the factors [..., depth] for the rows).

    Each feature's weights are brought to one length, and its activations make up for that. An outlier among them then
    takes up as much of its row's range as it adds to the results, so one that meets small weights costs nothing.
    """
    *batch, depth, columns = weights.shape
    scaled = weights / (column_peaks := _peaks(weights, -2))[..., None, :]
    # Dividing by the largest first keeps the squares of a dead feature's tiny weights from vanishing.
    scaled /= (row_peaks := _peaks(scaled, -1))[..., None]
    lengths = np.sqrt(np.einsum("...kn,...kn->...k", scaled, scaled))
    scaled /= np.maximum(lengths, _TINY)[..., None]
    steps = np.sqrt(np.einsum("...kn,...kn->...n", scaled, scaled)) / _COLUMN_LENGTH
    scaled /= (steps := np.maximum(steps, _peaks(scaled, -2) / ROW_LENGTH))[..., None, :]
    integers, factors = np.zeros((*batch, padded(depth), columns), np.int16), row_peaks * lengths
    np.rint(scaled, out=integers[..., :depth, :], casting="unsafe")
    factors /= (most := _peaks(factors, -1)[..., None])
    return integers, steps * most * column_peaks, np.where(factors < _TINY, 0, factors)


def _peaks(x: Array, axis: int) -> Array:
    return np.asarray(np.maximum(np.maximum(x.max(axis), -x.min(axis)), _TINY))


def scale_row(row: Pointer, depth: int, store: Callable[[Dim, Reg, int], None]) -> None:
    """Hand each (column, vector, lanes) of the scaled row to `store`. The floats may be overwritten.

    A row that is not all finite gets a scale of NaN or infinity, and integers of zero.
    """
    k = row.address.k

    def squares() -> Reg:
        total = k.variable(0.0, F32, 2 * VECTOR)
        for at, count in k.tiles(depth, 2 * VECTOR):
            total.value = fma(x := row.load(at, 2 * VECTOR, count), x, total.value)
        return k.fold(add, total.value)

    total, unit = k.variable(squares()), k.variable(1 / ROW_LENGTH, F32)
    with k.when((total.value > 2.0**80) | (total.value < 2.0**-80), rare=True):
        # Squares may have overflowed, or vanished.
        factor = select(total.value > 1.0, k.value(2.0**-80, F32), 2.0**100)
        for at, count in k.tiles(depth, VECTOR):
            row.store(at, row.load(at, VECTOR, count) * factor, count)
        total.value, unit.value = squares() + 2.0**-120, unit.value / factor
    length = sqrt(total.value)
    inverse = ROW_LENGTH / length
    for at, count in k.tiles(depth, VECTOR):
        store(at, fma(row.load(at, VECTOR, count), inverse, MAGIC).bitcast(I32).to(I16), VECTOR)
    store(padded(depth), k.value(length * unit.value, lanes=VECTOR // 2).bitcast(I16), VECTOR)


@dataclass(frozen=True)
class ScaleRows(Tuned):
    """x [*rows, *depth], contiguous along its last axis, and perhaps constant factors [depth] for it."""

    depth_rank: int = 1

    @property
    def label(self) -> str:
        return "quantise"

    def infer(self, *inputs: Value) -> Type:
        shape = inputs[0].shape
        depth = sym.nominal(sym.product(shape[-self.depth_rank :]))
        return Type(I16, (*shape[: -self.depth_rank], padded(depth) + VECTOR))

    def flops(self, views: tuple[ops.View, ...]) -> Dim:
        return 4 * sym.product(views[0].shape)

    def banding(self, views: tuple[ops.View, ...]) -> Banding | None:
        rows = sym.nominal(sym.product(views[0].shape[: -self.depth_rank]))
        return Banding(rows, rows) if views[0].is_reshape else None

    def kernel(self, views: tuple[ops.View, ...], epilogue: Nest, context: Context) -> Kernel:
        frame, x = KernelFrame(self.label, epilogue.operands, context), views[0]
        k, finish = frame.k, Epilogue(frame, epilogue)
        rows, (*window, run) = x.shape[: -self.depth_rank], x.shape[-self.depth_rank :]
        depth = sym.nominal(sym.product(window) * run)
        floats = frame.tile(F32, depth)
        for row in self._rows(frame, sym.product(rows), depth):
            for tap in k.range(sym.product(window)):
                source = frame.operands[0] + x.at([*sym.unflatten(row, rows), *sym.unflatten(tap, window), 0])
                for at, count in k.tiles(run, VECTOR):
                    values = source.load(at, VECTOR, count)
                    if len(views) > 1:
                        values *= frame.operands[1].load(views[1].at([tap * run + at]), VECTOR, count)
                    floats.store(tap * run + at, values, count)
            scale_row(floats, depth, partial(finish, row))
        return frame.finish("a row at a time")

    def _rows(self, frame: KernelFrame, count: Dim, depth: int) -> Iterator[Dim]:
        if frame.banded:
            return (frame.k.index(row, 0, count - 1) for row in frame.k.range(*frame.band()))
        return (row for (row,) in frame.items([count], 4 * depth))
