"""ONNX Runtime's fused normalisations, activations and matrix product, taken apart for our own fusion."""

from graphkiln import ops
from graphkiln.base.dtypes import I32
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.norms import layer_norm, rms_norm
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.nn.activations import swish
from graphkiln.ops.nn.norms import axes_from, inverse_rms

DOMAIN = "com.microsoft"


def required(x: Value | None, name: str) -> Value:
    """An input that needs a default in Python only because it comes after an optional one."""
    if x is None:
        raise ModelError(f"the input `{name}` is missing")
    return x


def plus(x: Value, other: Value | None) -> Value:
    return x if other is None else x + ops.broadcast_to(other, x.shape)


def _floating(x: Value) -> Value:
    """The onnx package has no schemas for these operators, so nothing else checks their types."""
    if not x.dtype.is_float:
        raise ModelError(f"the input cannot be {x.dtype}")
    return x


@onnx_op("Gelu", "BiasGelu", domain=DOMAIN)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias))


@onnx_op("FastGelu", domain=DOMAIN)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu_tanh(plus(x, bias))


@onnx_op("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha)


@onnx_op("FusedMatMul", domain=DOMAIN)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if rows_first else x
        return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    product = ops.matmul(arranged(_floating(a), transBatchA, transA), arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


# ONNX Runtime puts this one in the standard's domain.
@onnx_op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    inverse = inverse_rms(_floating(x), axes_from(axis, x), epsilon)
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
    if input_ids.rank != 2:
        raise ModelError(f"`input_ids` must be a matrix, not {list(input_ids.shape)}")
    batch, length = input_ids.shape
    positions = ops.iota([length]) if position_ids is None else position_ids
    total = ops.take(required(word_embedding, "word_embedding"), input_ids, 0)
    total = plus(total, ops.take(required(position_embedding, "position_embedding"), positions, 0))
    if segment_ids is not None:
        total = plus(total, ops.take(required(segment_embedding, "segment_embedding"), segment_ids, 0))
    (y,) = layer_norm(total, required(gamma, "gamma"), beta, epsilon=epsilon, output_count=1)
    words = ops.full(input_ids.shape, 0, I32) if mask is None else ops.cast(ops.equal(mask, 1), I32)
    return [y, ops.reshape(ops.reduce("add", words, [-1]), [batch]), total]
