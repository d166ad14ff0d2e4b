"""The standard's linear quantisation, in QDQ and in QOperator form."""

from typing import Unpack

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import CODED, F8E8M0, F32, F64, I8, I16, I32, U8, U16, DType
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN
from graphkiln.frontends.onnx.operators.windows import ConvAttributes, conv_windows
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.nn.channels import add_bias
from graphkiln.ops.nn.quantisation import dequantise, integer_conv, integer_matmul, quantise
from graphkiln.ops.nn.repacking import DequantiseBlocks

_CODES = {I8, U8, I16, U16, I32, *(dtype for dtype in CODED if dtype.bits <= 8)} - {F8E8M0}


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for a whole tensor, for each index along an axis or for each block, to broadcast."""
    if parameter.size == 1 and not (block_size and parameter.rank):
        return ops.reshape(parameter, ())
    axis = ops.normalize_axis(axis, x.rank)
    problem = f"{list(parameter.shape)} does not quantise axis {axis} of {list(x.shape)}"
    if block_size < 0 or parameter.rank != (x.rank if block_size else 1):
        raise ModelError(problem)
    if not block_size:
        parameter = ops.unsqueeze(parameter, range(1, x.rank - axis))
        return ops.broadcast_to(parameter, (x.shape[axis], *parameter.shape[1:]))
    blocks = sym.ceildiv(x.shape[axis], block_size)
    parameter = ops.require(parameter, sym.equal(parameter.shape[axis], blocks), f"{problem} in blocks of {block_size}")
    return ops.broadcast_to(ops.along(parameter, axis, x.shape[axis], lambda i: i // block_size), x.shape)


def _zero_point(zero: Value | None, dtype: DType, x: Value, axis: int, block_size: int = 0) -> Value | None:
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"the zero point must be {dtype}, not {zero.dtype}")
    return None if zero is None else spread(zero, x, axis, block_size)


def _float_type(code: int, default: DType) -> DType:
    dtype = element_type(code) if code else default
    if not dtype.is_float or dtype.bits < 16:
        raise ModelError(f"it cannot compute in {dtype}")
    return dtype


@onnx_op("QuantizeLinear", domain=DOMAIN)
@onnx_op("QuantizeLinear", since=10)
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    if dtype not in _CODES:
        raise ModelError(f"it cannot quantise to {dtype}")
    real = _float_type(precision, {I32: F64, F8E8M0: F32}.get(scale.dtype, scale.dtype))
    # The standard names the type of this division, so a 16-bit one rounds.
    x, scale = (ops.convert(ops.rounded(operand), real) for operand in (x, scale))
    steps = ops.rounded(x / spread(scale, x, axis, block_size))
    return quantise(steps, _zero_point(zero, dtype, x, axis, block_size), dtype, bool(saturate))


@onnx_op("DequantizeLinear", domain=DOMAIN)
@onnx_op("DequantizeLinear", since=10)
def dequantize_linear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    scales, zeros = spread(scale, x, axis, block_size), _zero_point(zero, x.dtype, x, axis, block_size)
    dtype, zero = _float_type(output_dtype, scale.dtype), zero or ops.full(scale.shape, 0, x.dtype)
    # Bytes without blocks are left to products of integers.
    few_bits = x.dtype.is_integer and (x.dtype.bits < 8 or (x.dtype.bits == 8 and block_size > 0))
    if (
        few_bits
        and x.rank == 2
        and x.size != 0
        and zero.size == scale.size
        and all(map(ops.is_constant, (x, scale, zero)))
    ):
        return ops.cast(_in_blocks(x, ops.cast(scale, F32), zero, axis, block_size), dtype)
    return ops.convert(dequantise(x, scales, zeros), dtype)


def _in_blocks(x: Value, scale: Value, zero: Value, axis: int, block_size: int) -> Value:
    block = [*map(sym.nominal, x.shape)]
    if scale.size != 1:
        block = [1, 1] if block_size else block
        block[axis] = min(block_size or 1, sym.nominal(x.shape[axis]))
    grid = [sym.ceildiv(size, length) for size, length in zip(x.shape, block)]
    scale, zero = (ops.broadcast_to(y, grid) if block_size else ops.reshape(y, grid) for y in (scale, zero))
    return ops.apply(DequantiseBlocks((block[0], block[1])), x, scale, zero)


@onnx_op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    low = ops.minimum(ops.reduce("min", x, keepdims=False), 0)
    high = ops.maximum(ops.reduce("max", x, keepdims=False), 0)
    scale = ops.where(ops.equal(high, low), 1, (high - low) / 255)
    zero = quantise(-low / scale, None, U8)
    return quantise(x / scale, zero, U8), scale, zero


def per_row(parameter: Value) -> Value:
    """A scale or zero point of a left operand: a vector has one for each row."""
    if parameter.rank > 1:
        return parameter
    return ops.reshape(parameter, () if parameter.size == 1 else (parameter.size, 1))


def per_column(parameter: Value) -> Value:
    return ops.reshape(parameter, ()) if parameter.rank == 1 and parameter.size == 1 else parameter


@onnx_op("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return integer_matmul(
        a, None if a_zero is None else per_row(a_zero), b, None if b_zero is None else per_column(b_zero)
    )


@onnx_op("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    if a.dtype.is_integer and b.dtype.is_integer:
        product = ops.cast(matmul_integer(a, b, a_zero, b_zero), F32)
    else:
        one = ops.lift(1.0)
        product = ops.matmul(dequantise(a, one, per_row(a_zero)), dequantise(b, one, per_column(b_zero)))
    factor = per_row(ops.widen(a_scale)) * per_column(ops.widen(b_scale)) / per_row(ops.widen(y_scale))
    return quantise(product * ops.broadcast_to(factor, product.shape), per_row(y_zero), y_zero.dtype)


@onnx_op("ConvInteger", since=10)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    group: int = 1,
    **sliding: Unpack[ConvAttributes],
) -> Value:
    weights, windows = conv_windows(x, weights, **sliding)
    x, weights = ops.move_axis(x, 1, -1), ops.move_axis(weights, 1, -1)
    x_zero, weights_zero = _zero_point(x_zero, x.dtype, x, -1), _zero_point(weights_zero, weights.dtype, weights, 0)
    return ops.move_axis(integer_conv(x, x_zero, weights, weights_zero, windows, group), -1, 1)


@onnx_op("QLinearConv", since=10)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    **sliding: Unpack[ConvAttributes],
) -> Value:
    total = add_bias(conv_integer(x, weights, x_zero, weights_zero, group=group, **sliding), bias)
    factor = ops.reshape(x_scale, ()) * spread(weights_scale, total, 1) / spread(y_scale, total, 1)
    return quantise(ops.cast(total, F32) * factor, spread(y_zero, total, 1), y_zero.dtype)
