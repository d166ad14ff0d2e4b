"""The quantised operators that ONNX Runtime's tools write. No schema checks their types, so that is done here."""

import operator
from collections.abc import Callable
from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I8, I32, U8, DType
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft_layers import DOMAIN
from graphkiln.frontends.onnx.operators.quantised import dynamic_quantize_linear, matmul_integer, per_column
from graphkiln.frontends.onnx.operators.windows import AutoPad, global_average_pool, sliding_windows
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.bit_packing import unpack
from graphkiln.ops.nn import spatial
from graphkiln.ops.nn.pooling import rounded_up
from graphkiln.ops.nn.quantisation import dequantise, quantise


def _check_codes(x: Value, zero: Value | None) -> None:
    if x.dtype not in (I8, U8) or (zero is not None and zero.dtype is not x.dtype):
        raise ModelError(f"{x.type} and its zero point must both be int8 or both uint8")


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    _check_codes(x, zero)
    return dequantise(x, ops.reshape(scale, ()), None if zero is None else ops.reshape(zero, ()))


def _codes(y: Value, scale: Value | None, zero: Value | None, dtype: DType) -> Value:
    if scale is None:
        raise ModelError("the scale of the result is missing")
    codes = quantise(y / ops.reshape(scale, ()), None if zero is None else ops.reshape(zero, ()), dtype)
    _check_codes(codes, zero)
    return codes


def _register_binary(op_type: str, function: Callable[[Value, Value], Value]) -> None:
    @onnx_op(op_type, domain=DOMAIN)
    def binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None = None,
        b: Value | None = None,
        b_scale: Value | None = None,
        b_zero: Value | None = None,
        y_scale: Value | None = None,
        y_zero: Value | None = None,
    ) -> Value:
        if b is None or b_scale is None:
            raise ModelError("the second operand or its scale is missing")
        return _codes(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), y_scale, y_zero, a.dtype)


_register_binary("QLinearAdd", operator.add)
_register_binary("QLinearMul", operator.mul)


@onnx_op("QLinearSigmoid", domain=DOMAIN)
def qlinear_sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None = None, y_scale: Value | None = None, y_zero: Value | None = None
) -> Value:
    return _codes(ops.sigmoid(_real(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


def _pooled(pool: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return ops.move_axis(pool(ops.move_axis(x, -1, 1)), 1, -1) if channels_last else pool(x)


@onnx_op("QLinearGlobalAveragePool", domain=DOMAIN)
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    return _codes(_pooled(global_average_pool, _real(x, x_scale, x_zero), channels_last), y_scale, y_zero, x.dtype)


@onnx_op("QLinearAveragePool", domain=DOMAIN)
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    def pool(x: Value) -> Value:
        # Unlike AveragePool, this takes the cells that `ceil_mode` adds for padding.
        windows = rounded_up(sliding_windows(x, kernel_shape, strides, (), pads, auto_pad), x.shape[2:], ceil_mode)
        return spatial.average_pool(x, windows, count_padding=count_include_pad)

    return _codes(_pooled(pool, _real(x, x_scale, x_zero), channels_last), y_scale, y_zero, x.dtype)


@onnx_op("QLinearConcat", domain=DOMAIN)
def qlinear_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    if len(triples) % 3:
        raise ModelError("each tensor must come with a scale and a zero point")
    parts = (_real(*triples[at : at + 3]) for at in range(0, len(triples), 3))
    return ops.concat([_codes(part, y_scale, y_zero, y_zero.dtype) for part in parts], axis)


def _product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    _check_codes(a, a_zero)
    _check_codes(b, b_zero)
    return matmul_integer(a, b, a_zero, b_zero)


@onnx_op("QGemm", domain=DOMAIN)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (ops.transpose(x, (1, 0) if flipped else (0, 1)) for x, flipped in ((a, transA), (b, transB)))
    total = _product(a, b, a_zero, b_zero)
    total = total if c is None else total + ops.broadcast_to(c, total.shape)
    y = dequantise(total, ops.broadcast_to(ops.reshape(a_scale, ()) * b_scale * alpha, total.shape), None)
    if y_scale is None and y_zero is None:
        return y
    return _codes(y, y_scale, y_zero, U8 if y_zero is None else y_zero.dtype)


@onnx_op("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = _product(a, b, a_zero, b_zero)
    # ONNX Runtime's optimiser gives the scales in either order. Each broadcasts as it did in the Mul that was fused.
    scale = per_column(ops.cast(a_scale, F32)) * per_column(ops.cast(b_scale, F32))
    y = dequantise(total, ops.broadcast_to(scale, total.shape), None)
    return ops.cast(y if bias is None else y + ops.broadcast_to(ops.widen(bias), y.shape), a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    if a.dtype is not F32:
        raise ModelError(f"the first operand must be float32, not {a.dtype}")
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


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
    blocks = sym.ceildiv(K, block_size)
    codes = unpack(ops.reshape(b, (N, blocks * block_size * bits // 8)), 1 << bits, 1, blocks * block_size)
    if zeros is None:
        zeros = ops.full((N, blocks), 1 << bits - 1, I32)
    elif zeros.dtype is U8:
        zeros = unpack(ops.reshape(zeros, (N, sym.ceildiv(blocks * bits, 8))), 1 << bits, 1, blocks)
    scales, zeros = (ops.reshape(x, (N, blocks)) for x in (scales, zeros))
    if groups is None:
        scales, zeros = (ops.unsqueeze(x, [2]) for x in (scales, zeros))
        weights = ops.reshape(dequantise(ops.reshape(codes, (N, blocks, block_size)), scales, zeros), codes.shape)
    else:
        picks = ops.slice(ops.reshape(groups, (groups.size,)), 0, 0, K)
        weights = dequantise(ops.narrow(codes, 1, 0, K), ops.take(scales, picks, 1), ops.take(zeros, picks, 1))
    y = ops.matmul(ops.widen(a), ops.transpose(ops.narrow(weights, 1, 0, K), (1, 0)))
    return ops.cast(y if bias is None else y + ops.reshape(ops.widen(bias), (N,)), a.dtype)
