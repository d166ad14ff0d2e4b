"""ONNX Runtime's fused normalisations and activations, taken apart for our own fusion."""

from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I32
from graphkiln.frontends.onnx.operators.microsoft.fused import channels_first
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, plus, refuse, required, with_rank
from graphkiln.frontends.onnx.operators.norms import group_norm, layer_norm, rms_norm
from graphkiln.frontends.onnx.registry import NEWEST_OPSET, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.nn.activations import swish
from graphkiln.ops.nn.norms import axes_from, inverse_rms


@onnx_op("Gelu", "BiasGelu", domain=DOMAIN)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias))


@onnx_op("FastGelu", domain=DOMAIN)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu_tanh(plus(x, bias))


@onnx_op("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha)


@onnx_op("ScaledSiLU", domain=DOMAIN)
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return swish(floating(x) * (alpha if scale is None else ops.cast(ops.reshape(scale, ()), x.dtype)))


@onnx_op("BiasSplitGelu", domain=DOMAIN)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    linear, gate = ops.split(plus(floating(x), bias), -1, [sym.product(x.shape[-1:]) // 2] * 2)
    return linear * ops.gelu(gate)


@onnx_op("BiasAdd", domain=DOMAIN)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return plus(plus(floating(x), bias), skip)


@onnx_op("GatedAdd", domain=DOMAIN)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    refuse(gate_weight=gate_weight)
    return plus(floating(x), y * gate)


@onnx_op("BiasSoftmax", domain=DOMAIN)
def bias_softmax(x: Value, bias: Value, *, axis: int = 1, is_inner_broadcast: int) -> Value:
    """A row is all the axes from `axis` on. The rows of the bias each serve a run of rows, or else take turns."""
    axis = ops.normalize_axis(axis, floating(x).rank)
    rows, width = sym.product(x.shape[:axis]), sym.product(x.shape[axis:])
    count = bias.size // sym.maximum(width, 1)
    outer, inner = (count, 1) if is_inner_broadcast else (1, count)
    others = rows // sym.maximum(count, 1)
    scores = ops.reshape(x, (count, others, width) if is_inner_broadcast else (others, count, width))
    return ops.reshape(ops.softmax(scores + ops.reshape(bias, (outer, inner, width)), 2), x.shape)


@onnx_op("GroupNorm", "SkipGroupNorm", domain=DOMAIN)
def skip_group_norm(
    x: Value,
    gain: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    activation: Literal[0, 1],
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> list[Value]:
    def normalised(x: Value) -> Value:
        return group_norm(
            ops.widen(x), *map(ops.widen, (gain, beta)), num_groups=groups, epsilon=epsilon, opset=NEWEST_OPSET
        )

    refuse(skip=None if channels_last else skip, bias=None if channels_last else bias)
    # A skip of [batch, channels] is the same at every pixel.
    total = plus(plus(floating(x), ops.unsqueeze(skip, [1, 2]) if skip is not None and skip.rank == 2 else skip), bias)
    y = channels_first(normalised, total, channels_last)
    return [ops.cast(swish(y) if activation else y, x.dtype), total]


# ONNX Runtime puts this one in the standard's domain.
@onnx_op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    inverse = inverse_rms(floating(x), axes_from(axis, x), epsilon)
    return [rms_norm(x, gain, axis=axis, epsilon=epsilon, stash_type=stash_type), inverse]


@onnx_op("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_norm(
    x: Value, skip: Value, gain: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(plus(x, bias), skip)
    return [*layer_norm(total, gain, beta, epsilon=epsilon, output_count=3), total]


@onnx_op("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_simplified_layer_norm(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(plus(x, bias), skip)
    y, inverse_deviation = simplified_layer_norm(total, gain, epsilon=epsilon)
    return [y, ops.full(inverse_deviation.shape, 0, inverse_deviation.dtype), inverse_deviation, total]


@onnx_op("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_norm(
    input_ids: Value,
    segment_ids: Value | None = None,
    word_embedding: Value | None = None,
    position_embedding: Value | None = None,
    segment_embedding: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    positions = ops.iota(with_rank(input_ids, 2, "input_ids").shape[1:]) if position_ids is None else position_ids
    total = ops.take(required(word_embedding, "word_embedding"), with_rank(input_ids, 2, "input_ids"), 0)
    total = plus(total, ops.take(required(position_embedding, "position_embedding"), positions, 0))
    if segment_ids is not None:
        total = plus(total, ops.take(required(segment_embedding, "segment_embedding"), segment_ids, 0))
    (y,) = layer_norm(total, required(gamma, "gamma"), beta, epsilon=epsilon, output_count=1)
    return [y, word_counts(input_ids, mask), total]


def word_counts(input_ids: Value, mask: Value | None) -> Value:
    words = ops.full(input_ids.shape, 0, I32) if mask is None else ops.cast(ops.equal(mask, 1), I32)
    return ops.reshape(ops.reduce("add", words, [-1]), input_ids.shape[:1])
