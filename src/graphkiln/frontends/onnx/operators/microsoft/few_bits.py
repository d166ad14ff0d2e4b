"""Weights of a few bits each, in blocks that share a scale."""

from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I4, I64, U4, U8, Array
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, plus, shaped
from graphkiln.frontends.onnx.operators.quantised import spread
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flat, flip
from graphkiln.ops.math.bit_packing import bit_fields, unpack
from graphkiln.ops.nn.block_formats import BlockMatrix
from graphkiln.ops.nn.block_scaled import linear, take_rows
from graphkiln.ops.nn.quantisation import dequantise
from graphkiln.ops.nn.repacking import repack, repack_integers, split_bytes
from graphkiln.ops.primitives.elementwise import late_cast
from graphkiln.runtime.platform.memory import drop_pages
from graphkiln.symbolic import Dim

# What the codes of bitsandbytes stand for: 4-bit floats over their largest, and QLoRA's quantiles of a normal.
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def fields(packed: Value, bits: int, count: Dim) -> Value:
    """The codes in each row of bytes."""
    if packed.dtype is not U8 or not packed.rank:
        raise ModelError(f"packed codes must be rows of uint8, not {packed.type}")
    return unpack(packed, 1 << bits, 1, count)


@onnx_op("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    block_size: int,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """`accuracy_level` permits less than float32. Only 4, which stands for int8, makes a difference here."""
    if K < 0 or N < 0 or block_size < 1 or block_size * bits % 8:
        raise ModelError(f"{N} x {K} codes of {bits} bits cannot be in blocks of {block_size}")
    if b.dtype is not U8 or not a.dtype.is_float or not scales.dtype.is_float:
        raise ModelError(f"it takes floats, uint8 and floats, not {a.dtype}, {b.dtype} and {scales.dtype}")
    if 0 in b.shape:  # a projection that is left out, such as an adapter that is off
        y = ops.full((*a.shape[:-1], N), 0, ops.widen(a).dtype)
    else:
        blocks = sym.ceildiv(K, block_size)
        b, groups = ops.reshape(b, (N, blocks * block_size * bits // 8)), groups and ops.slice(flat(groups), 0, 0, K)
        if zeros is None:
            zeros = ops.full((N, blocks), 1 << bits - 1, U8)
        elif zeros.dtype is U8:
            zeros = fields(ops.reshape(zeros, (N, sym.ceildiv(blocks * bits, 8))), bits, blocks)
        scales, zeros = (ops.reshape(x, (N, blocks)) for x in (scales, zeros))
        order = _in_order_of_groups(groups, K, block_size) if groups else None
        if (order is not None or not groups) and (matrix := _repacked(b, scales, zeros, K, bits, block_size, order)):
            x = ops.with_shape(a, (*a.shape[:-1], K), f"cannot multiply {a.type} by weights for {K} features")
            y = linear(x if order is None else ops.take(x, ops.constant(order), -1), matrix, accuracy_level == 4)
        else:
            weights = _weights(b, scales, zeros, groups, K, bits, block_size)
            y = ops.matmul(ops.widen(a), ops.transpose(weights, (1, 0)))
    return ops.cast(plus(y, None if bias is None else ops.reshape(ops.widen(bias), (N,))), a.dtype)


def _in_order_of_groups(groups: Value, depth: int, block: int) -> Array | None:
    """The order of the depth in which each group is a block, as it is where GPTQ has sorted the features."""
    if (known := ops.array_of(groups)) is None or not groups.dtype.is_integer:
        return None
    order = np.argsort(known, kind="stable")
    return order if np.array_equal(known[order], np.arange(depth) // block) else None


def _repacked(
    data: Value, scales: Value, zeros: Value, depth: int, bits: int, block: int, order: Array | None = None
) -> BlockMatrix | None:
    """Of rows of bytes, or of narrower integers, if all are constants."""
    # A default zero point is spread only here, since it would count toward the limit on generated constants.
    distinct = zeros if ops.scalar_of(zeros) is None else ops.source_of(zeros)
    codes, factors, points = map(ops.array_of, (data, scales, distinct))
    if codes is None or factors is None or points is None:
        return None
    points = np.broadcast_to(points.reshape(()) if points.size == 1 else points, factors.shape)
    if data.dtype is not U8:
        return repack_integers(codes, block, factors, points)

    def unpacked(rows: slice) -> Array:
        result = split_bytes(codes[rows], bits)
        return result if order is None else result[:, order]

    matrix = repack(unpacked, depth, bits, block, factors, points)
    drop_pages(codes)
    return matrix


def _weights(b: Value, scales: Value, zeros: Value, groups: Value | None, depth: int, bits: int, block: int) -> Value:
    """Each run works them out, so that the model stores only their codes."""
    b, scales, zeros = (late_cast(x, x.dtype) for x in (b, scales, zeros))
    codes = fields(b, bits, scales.shape[1] * block)
    if groups is not None:
        return dequantise(ops.narrow(codes, 1, 0, depth), ops.take(scales, groups, 1), ops.take(zeros, groups, 1))
    weights = dequantise(ops.reshape(codes, (*scales.shape, block)), *(ops.unsqueeze(x, [2]) for x in (scales, zeros)))
    return ops.narrow(ops.reshape(weights, codes.shape), 1, 0, depth)


@onnx_op("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Blocks run on from row to row, and a byte's high half comes first. `training_mode` only concerns caching.

    No `BlockFormat` has levels that are floats, so each run works out the weights.
    """
    if K < 0 or N < 0 or block_size < 1 or b.dtype is not U8:
        raise ModelError(f"{b.type} cannot be {N} x {K} codes in blocks of {block_size}")
    codes = flat(flip(bit_fields(ops.reshape(late_cast(b, U8), [sym.ceildiv(N * K, 2)]), 4), [1]))
    levels = ops.take(ops.constant(_NF4 if quant_type else _FP4, F32), ops.narrow(codes, 0, 0, N * K), 0)
    weights = ops.reshape(levels * spread(ops.cast(flat(floating(absmax)), F32), levels, 0, block_size), (N, K))
    y = ops.matmul(ops.widen(floating(a)), ops.transpose(weights, (1, 0)) if transB else weights)
    return ops.cast(y, a.dtype)


@onnx_op("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are picked are dequantised. An index that is out of range gives zeros."""
    axis, blocked = (ops.normalize_axis(n, data.rank) for n in (gather_axis, quantize_axis))
    packed = data.dtype is U8
    if not (packed or data.dtype in (I4, U4) or (data.dtype.is_float and data.dtype.bits <= 8)):
        raise ModelError(f"the data cannot be {data.dtype}")
    if block_size < 0 or not indices.dtype.is_integer or (packed and not axis < blocked == data.rank - 1):
        raise ModelError(
            f"cannot gather along axis {axis} of {data.type}, with blocks of {block_size} on axis {blocked}"
        )
    size, length = data.shape[axis], data.shape[blocked] * (8 // bits if packed else 1)
    if not isinstance(block := block_size or length, int) or not block:
        raise ModelError("without `block_size`, the quantised axis must have a fixed size")
    grid = (*data.shape[:blocked], sym.ceildiv(length, block), *data.shape[blocked + 1 :])
    indices = ops.cast(indices, I64)
    at = ops.where(indices < 0, indices + size, indices)
    inside = (at >= 0) & (at < size)
    at, inside = ops.where(inside, at, 0), ops.reshape(inside, at.shape + (1,) * (data.rank - axis - 1))
    factors = ops.broadcast_to(floating(scales), grid)
    if zeros is None:
        zeros = ops.full(grid, 1 << bits - 1 if packed else 0, data.dtype)
    else:
        zeros = shaped(zeros, (*grid[:-1], *zeros.shape[-1:]) if packed else grid, "zero_points")
        zeros = fields(zeros, bits, grid[-1]) if packed else zeros
    is_table = (data.rank, axis, blocked) == (2, 0, 1) and data.dtype.is_integer and zeros.dtype is data.dtype
    if is_table and (matrix := _repacked(data, factors, zeros, sym.nominal(length), bits, block)):
        return ops.cast(ops.where(inside, take_rows(matrix, at), 0), scales.dtype)
    codes = fields(ops.take(data, at, axis), bits, length) if packed else ops.take(data, at, axis)

    def for_each_code(table: Value) -> Value:
        if axis == blocked:
            return ops.take(table, at / block, axis)
        return spread(ops.take(table, at, axis), codes, blocked + (at.rank - 1) * (axis < blocked), block)

    return ops.cast(ops.where(inside, dequantise(codes, for_each_code(factors), for_each_code(zeros)), 0), scales.dtype)
