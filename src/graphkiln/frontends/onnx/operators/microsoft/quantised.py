"""The 8-bit operators that ONNX Runtime's quantisers and optimiser write."""

import operator
from collections.abc import Callable
from typing import Unpack

from graphkiln import ops
from graphkiln.base.dtypes import F32, I8, I16, I32, U8, U16, U32, DType
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.activations import leaky_relu, softmax
from graphkiln.frontends.onnx.operators.microsoft.fused import channels_first
from graphkiln.frontends.onnx.operators.microsoft.layers import word_counts
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, plus, required, with_rank
from graphkiln.frontends.onnx.operators.norms import layer_norm
from graphkiln.frontends.onnx.operators.quantised import (
    dynamic_quantize_linear,
    matmul_integer,
    per_column,
    qlinear_conv,
)
from graphkiln.frontends.onnx.operators.recurrent import Recurrence, Scaling, lstm_layer
from graphkiln.frontends.onnx.operators.windows import AutoPad, ConvAttributes, global_average_pool, sliding_windows
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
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


@onnx_op("QLinearLeakyRelu", domain=DOMAIN)
def qlinear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _codes(leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, x.dtype)


@onnx_op("QLinearSoftmax", domain=DOMAIN)
def qlinear_softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    axis: int = -1,
    opset_: int,
) -> Value:
    """ONNX Runtime divides a probability of 1 into a whole number of steps."""
    steps = ops.floor(1 / floating(ops.reshape(required(y_scale, "y_scale"), ())))
    y = softmax(_real(x, x_scale, x_zero), axis=axis, opset=opset_)
    return _codes(y * steps, ops.lift(1.0), y_zero, x.dtype)


@onnx_op("QLinearWhere", domain=DOMAIN)
def qlinear_where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    z_scale: Value,
    z_zero: Value,
) -> Value:
    return _codes(ops.where(condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)), z_scale, z_zero, x.dtype)


@onnx_op("QLinearConv", domain=DOMAIN)
def qlinear_conv_of_either_layout(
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
    channels_last: int = 0,
    group: int = 1,
    **sliding: Unpack[ConvAttributes],
) -> Value:
    for codes, zero in ((x, x_zero), (weights, weights_zero), (y_zero, None)):
        _check_codes(codes, zero)
    rest = floating(x_scale), x_zero, weights, weights_scale, weights_zero, y_scale, y_zero, bias
    return channels_first(lambda x: qlinear_conv(x, *rest, group=group, **sliding), x, channels_last)


@onnx_op("QLinearGlobalAveragePool", domain=DOMAIN)
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    return _codes(
        channels_first(global_average_pool, _real(x, x_scale, x_zero), channels_last), y_scale, y_zero, x.dtype
    )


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

    return _codes(channels_first(pool, _real(x, x_scale, x_zero), channels_last), y_scale, y_zero, x.dtype)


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


@onnx_op("MatMulInteger16", domain=DOMAIN)
def matmul_integer16(a: Value, b: Value) -> Value:
    if not {a.dtype, b.dtype} <= {I16, U16}:
        raise ModelError(f"it takes 16-bit integers, not {a.dtype} and {b.dtype}")
    total = U32 if a.dtype is b.dtype is U16 else I32
    return ops.matmul(ops.cast(a, total), ops.cast(b, total))


@onnx_op("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    w_scale: Value | None = None,
    w_zero: Value | None = None,
    r_scale: Value | None = None,
    r_zero: Value | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    scope: ops.Scope,
    **given: Unpack[Recurrence],
) -> list[Value]:
    """The whole input is quantised once, and the hidden state at each step. W and R come transposed."""
    w, r = (ops.move_axis(with_rank(codes, 3, "W and R"), 1, 2) for codes in (w, r))
    scaling = Scaling(
        dynamic_quantize_matmul,
        (required(w_scale, "W_scale"), required(w_zero, "W_zero_point")),
        (required(r_scale, "R_scale"), required(r_zero, "R_zero_point")),
    )
    return lstm_layer(scope, (x, w, r, b, sequence_lens), [initial_h, initial_c], p, clip, input_forget, given, scaling)


@onnx_op("QEmbedLayerNormalization", domain=DOMAIN)
def quantised_embed_layer_norm(
    input_ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    words_scale: Value | None = None,
    positions_scale: Value | None = None,
    segments_scale: Value | None = None,
    gamma_scale: Value | None = None,
    beta_scale: Value | None = None,
    words_zero: Value | None = None,
    positions_zero: Value | None = None,
    segments_zero: Value | None = None,
    gamma_zero: Value | None = None,
    beta_zero: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    def real(codes: Value | None, scale: Value | None, zero: Value | None) -> Value:
        return _real(required(codes, "a table"), required(scale, "a table's scale"), zero)

    def rows(table: Value | None, ids: Value) -> Value:
        return ops.take(required(table, "a table"), ids, 0)

    # Rows are picked before they are dequantised, so that the tables stay in bytes.
    total = real(rows(words, with_rank(input_ids, 2, "input_ids")), words_scale, words_zero)
    total = plus(total, real(rows(positions, ops.iota(input_ids.shape[1:])), positions_scale, positions_zero))
    total = plus(
        total, None if segment_ids is None else real(rows(segments, segment_ids), segments_scale, segments_zero)
    )
    gain, shift = real(gamma, gamma_scale, gamma_zero), real(beta, beta_scale, beta_zero)
    return [*layer_norm(total, gain, shift, epsilon=epsilon, output_count=1), word_counts(input_ids, mask)]
