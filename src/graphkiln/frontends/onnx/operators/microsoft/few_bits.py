"""Weights of a few bits each, in blocks that share a scale."""

from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I4, I32, I64, U4, U8
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, plus, shaped
from graphkiln.frontends.onnx.operators.quantised import spread
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flat, flip
from graphkiln.ops.math.bit_packing import bit_fields, unpack
from graphkiln.ops.nn.quantisation import dequantise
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
    """`accuracy_level` only permits less than float32, so it changes nothing."""
    if K < 0 or N < 0 or block_size < 1 or block_size * bits % 8:
        raise ModelError(f"{N} x {K} codes of {bits} bits cannot be in blocks of {block_size}")
    if b.dtype is not U8 or not a.dtype.is_float or not scales.dtype.is_float:
        raise ModelError(f"it takes floats, uint8 and floats, not {a.dtype}, {b.dtype} and {scales.dtype}")
    if 0 in b.shape:  # a projection that is left out, such as an adapter that is off
        y = ops.full((*a.shape[:-1], N), 0, ops.widen(a).dtype)
    else:
        weights = _weights(b, scales, zeros, groups, N, K, bits, block_size)
        y = ops.matmul(ops.widen(a), ops.transpose(weights, (1, 0)))
    return ops.cast(plus(y, None if bias is None else ops.reshape(ops.widen(bias), (N,))), a.dtype)


def _weights(
    b: Value, scales: Value, zeros: Value | None, groups: Value | None, rows: int, depth: int, bits: int, block: int
) -> Value:
    blocks = sym.ceildiv(depth, block)
    codes = fields(ops.reshape(b, (rows, blocks * block * bits // 8)), bits, blocks * block)
    if zeros is None:
        zeros = ops.full((rows, blocks), 1 << bits - 1, I32)
    elif zeros.dtype is U8:
        zeros = fields(ops.reshape(zeros, (rows, sym.ceildiv(blocks * bits, 8))), bits, blocks)
    scales, zeros = (ops.reshape(x, (rows, blocks)) for x in (scales, zeros))
    if groups is not None:
        picks = ops.slice(flat(groups), 0, 0, depth)
        return dequantise(ops.narrow(codes, 1, 0, depth), ops.take(scales, picks, 1), ops.take(zeros, picks, 1))
    scales, zeros = (ops.unsqueeze(x, [2]) for x in (scales, zeros))
    weights = dequantise(ops.reshape(codes, (rows, blocks, block)), scales, zeros)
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
    """Blocks run on from row to row, and a byte's high half comes first. `training_mode` only concerns caching."""
    if K < 0 or N < 0 or block_size < 1 or b.dtype is not U8:
        raise ModelError(f"{b.type} cannot be {N} x {K} codes in blocks of {block_size}")
    codes = flat(flip(bit_fields(ops.reshape(b, [sym.ceildiv(N * K, 2)]), 4), [1]))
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
    at, codes = ops.where(inside, at, 0), ops.take(data, ops.where(inside, at, 0), axis)
    codes = fields(codes, bits, length) if packed else codes

    def for_each_code(table: Value, in_bytes: bool = False) -> Value:
        if axis == blocked:
            return ops.take(table, at / block, axis)
        rows = ops.take(table, at, axis)
        rows = fields(rows, bits, grid[-1]) if in_bytes else rows
        return spread(rows, codes, blocked + (at.rank - 1) * (axis < blocked), block)

    if zeros is None:
        zero = ops.constant(1 << bits - 1, I32) if packed else None
    else:
        zero = for_each_code(shaped(zeros, (*grid[:-1], *zeros.shape[-1:]) if packed else grid, "zero_points"), packed)
    y = dequantise(codes, for_each_code(ops.broadcast_to(floating(scales), grid)), zero)
    return ops.cast(ops.where(ops.reshape(inside, at.shape + (1,) * (data.rank - axis - 1)), y, 0), scales.dtype)
