"""Linearly quantised matrices, as other formats store them, on their way to a `BlockMatrix`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BF16, F16, F32, Array, DType, dtype_of
from graphkiln.graph import Type, Value
from graphkiln.ops.nn.block_formats import GROUP, LONGEST_STRETCH, BlockFormat, BlockMatrix
from graphkiln.ops.nn.quantisation import centred
from graphkiln.ops.primitives.composites import Composite
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.views import reindex


@dataclass(frozen=True)
class DequantiseBlocks(Composite):
    """A matrix of codes, with a scale and a zero point for each `block` of so many rows and columns.

    Even over constants it stands, until a pass has found the products and lookups that can keep it packed.
    """

    block: tuple[int, int]
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(F32, inputs[0].shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        at = np.ix_(*(np.arange(size) // length for size, length in zip(arrays[0].shape, self.block)))
        codes, scales, zeros = (x.astype(np.float64) for x in arrays)
        return np.asarray((codes - zeros[at]) * scales[at], np.float32)

    def decompose(self, x: Value, *rest: Value) -> Value:
        return self.picked(lambda x: x, x, *rest)

    def picked(self, pick: Callable[[Value], Value], codes: Value, *rest: Value) -> Value:
        """Only the weights that `pick` takes from a matrix."""
        scales, zeros = (reindex(x, codes.shape, lambda i, j: (i // self.block[0], j // self.block[1])) for x in rest)
        return centred(pick(codes), pick(zeros), F32) * cast(pick(scales), F32)


def repack(
    codes: Callable[[slice], Array], depth: int, bits: int, block: int, scales: Array, zeros: Array
) -> BlockMatrix | None:
    """The matrix of (codes - zeros) * scales, unless no format can hold it.

    `codes` gives some rows as unsigned bytes. The others are [rows, blocks].
    """
    own = math.gcd(block if block < depth else sym.nominal(sym.ceildiv(depth, GROUP)) * GROUP, LONGEST_STRETCH)
    if own < GROUP // 2 or not depth or not scales.size or scales.itemsize > 4:
        return None
    if not (np.isfinite(scales := scales.astype(np.float32, copy=False)).all() and np.isfinite(zeros).all()):
        return None
    low, high, parts = float(zeros.min()), float(zeros.max()), {"scales": scales}
    if low < 0 or high > 255 or (dtype_of(zeros.dtype).is_float and (zeros != np.rint(zeros)).any()):
        format_, parts["offsets"] = BlockFormat(bits, own, 0, F32, "added"), -scales * zeros.astype(np.float32)
    elif low == high:
        format_ = BlockFormat(bits, own, int(low), _narrowest(scales))
    else:
        format_, parts["offsets"] = BlockFormat(bits, own, 0, _narrowest(scales), "zero points"), zeros
    matrix, blocks = BlockMatrix.empty(format_, len(scales), depth), np.arange(0, depth, own) // block
    for rows in matrix.slabs():
        matrix.fill(rows, codes=codes(rows)[:, :depth], **{name: x[rows, blocks] for name, x in parts.items()})
    return matrix


def _narrowest(scales: Array) -> DType:
    """That holds these float32s exactly. Scales often come from weights of 16 bits, by a division by a power of two."""
    if not (scales.view(np.uint32) & 0xFFFF).any():
        return BF16
    with np.errstate(over="ignore"):
        return F16 if np.array_equal(scales.astype(np.float16), scales) else F32


def repack_integers(codes: Array, block: int, scales: Array, zeros: Array) -> BlockMatrix | None:
    """For codes of an integer type of up to 8 bits, signed or not."""
    dtype = dtype_of(codes.dtype)
    shift, mask = int(-dtype.lowest), (1 << dtype.bits) - 1

    def unsigned(rows: slice) -> Array:
        return np.asarray(codes[rows].view(np.uint8) & mask ^ shift)

    return repack(unsigned, codes.shape[1], dtype.bits, block, scales, zeros.astype(np.int16) + shift)


def split_bytes(packed: Array, bits: int) -> Array:
    """The codes in each row of bytes, the lowest bits first."""
    fields = np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return packed if bits == 8 else fields.view(f"u{8 // bits}").ravel().take(packed).view(np.uint8)
