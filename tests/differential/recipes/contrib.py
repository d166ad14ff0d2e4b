"""The operators of com.microsoft, whose only reference is ONNX Runtime."""

import numpy as np
from contrib_cases import CASES
from differential.arrays import F32, I8, I32, U8
from differential.builder import in_feed
from differential.recipes import RECIPES, recipe
from differential.recipes.quantised import codes, scales
from differential.recipes.reductions import weights
from differential.undefined import require
from single_node import Fed


def _apply(g, op, *inputs, **named):
    return g.op(op.removeprefix("microsoft."), *inputs, domain="com.microsoft", **named)


def _tokens(g, features=None):
    return g.fresh(F32, [g.size(3, 1), g.size(20, 1), features or g.size(70, 1, True)], "plain", True)


def _vector(g, size):
    return g.fresh(F32, [size], "plain")


@recipe("microsoft.Gelu microsoft.BiasGelu microsoft.FastGelu microsoft.QuickGelu", 0.1)
def gelu(g, op):
    x = _tokens(g)
    bias = _vector(g, x.shape[-1]) if "Bias" in op or ("Fast" in op and g.chance()) else None
    _apply(g, op, x, bias, alpha=g.maybe(1.0) if "Quick" in op else None)


@recipe("microsoft.SkipLayerNormalization microsoft.SkipSimplifiedLayerNormalization SimplifiedLayerNormalization", 0.1)
def norm(g, op):
    x = _tokens(g)
    scale, shift, bias = (_vector(g, x.shape[-1]) for _ in range(3))
    if "Skip" not in op:
        g.op(op, x, scale, epsilon=0.01)
        return
    skip = g.fresh(F32, g.one(x.shape, x.shape[1:], [1, *x.shape[1:]]), "plain")
    _apply(g, op, x, skip, scale, *[g.maybe(shift)] * ("Simplified" not in op), g.maybe(bias), epsilon=g.maybe(0.01))


@recipe("microsoft.EmbedLayerNormalization", 0.1)
def embed(g, op):
    shape, size, segments = [g.size(3, 1), g.size(9, 1)], g.size(40, 2, True), g.chance()
    words, places, kinds = (g.fresh(F32, [rows, size], "plain") for rows in (11, 9, 2))
    ids, kind_ids = g.integers(shape, 0, 11, I32, True), g.integers(shape, 0, 2, I32) if segments else None
    _apply(
        g,
        op,
        ids,
        kind_ids,
        words,
        places,
        kinds if segments else None,
        _vector(g, size),
        _vector(g, size),
        epsilon=0.01,
        outputs=2,
    )


@recipe("microsoft.FusedMatMul", 0.1)
def fused_matmul(g, op):
    x, turn_a, turn_b = _tokens(g), g.maybe(0, 1), g.maybe(0, 1)
    shape = [x.shape[1 if turn_a else 2], g.size(70, 1)][:: -1 if turn_b else 1]
    _apply(g, op, x, weights(g, F32, shape, 9), transA=turn_a, transB=turn_b, alpha=g.maybe(0.5))


@recipe("microsoft.MatMulNBits", 0.2)
def few_bits(g, op):
    x, columns, bits, block = _tokens(g), g.size(70, 1, True), g.one(4, 4, 8), g.one(16, 32)
    blocks = -(-x.shape[-1] // block)
    packed = codes(g, U8, [columns, blocks, block * bits // 8], False)
    zeros = g.maybe(codes(g, U8, [columns * -(-blocks * bits // 8)], False))
    factors = g.fresh(F32, [columns * blocks], "positive", False, 0.05)
    _apply(
        g,
        op,
        x,
        packed,
        factors,
        zeros,
        None,
        g.maybe(_vector(g, columns)),
        K=x.shape[-1],
        N=columns,
        bits=bits,
        block_size=block,
    )


def _coded(g, shape, dtype=U8, fed=True):
    return codes(g, dtype, shape, fed), scales(g, []), codes(g, dtype, [], False)


@recipe("microsoft.DynamicQuantizeMatMul microsoft.MatMulIntegerToFloat microsoft.QGemm", 0.1)
def integer_products(g, op):
    rows, depth, columns = g.size(40, 1), g.size(70, 1, True), g.size(70, 1, True)
    # Unsigned weights: with AVX2, ONNX Runtime saturates sums of products with signed ones.
    (a, a_scale, a_zero), (b, b_scale, b_zero) = _coded(g, [rows, depth]), _coded(g, [depth, columns], fed=False)
    if "Dynamic" in op:
        _apply(
            g, op, g.fresh(F32, [rows, depth], "plain", True), b, b_scale, g.maybe(b_zero), g.maybe(_vector(g, columns))
        )
    elif "Float" in op:
        _apply(g, op, a, b, a_scale, b_scale, g.maybe(a_zero), g.maybe(b_zero), g.maybe(_vector(g, columns)))
    else:
        bias, result = g.integers([columns], -999, 999, I32), g.one((), (scales(g, [], size=0.3), a_zero))
        _apply(g, op, a, a_scale, a_zero, b, b_scale, b_zero, g.maybe(bias), *result, alpha=g.maybe(0.5))


@recipe("microsoft.QLinearAdd microsoft.QLinearMul microsoft.QLinearSigmoid microsoft.QLinearConcat", 0.1)
@recipe("microsoft.QLinearAveragePool microsoft.QLinearGlobalAveragePool", 0.1)
@recipe("microsoft.QuantizeLinear microsoft.DequantizeLinear", 0.1)
def linear(g, op):
    dtype, shape = g.one(U8, I8), [g.size(2, 1), g.size(20, 2), g.size(7, 2), g.size(7, 2)]
    a, b, (_, *result) = _coded(g, shape, dtype), _coded(g, shape, dtype, None), _coded(g, [], dtype, False)
    if op.endswith("Linear"):
        _apply(g, op, a[0] if "Dequantize" in op else g.fresh(F32, shape, "plain", True), *result)
    elif "Concat" in op:
        _apply(g, op, *result, *a, *b, axis=g.randrange(-4, 4))
    elif "Pool" in op:
        window = (
            {}
            if "Global" in op
            else {"kernel_shape": [2, 2], "pads": g.maybe([1, 0, 0, 1]), "strides": g.maybe([2, 1])}
        )
        _apply(g, op, *a, *result, channels_last=g.one(0, 1), **window)
    else:
        _apply(g, op, *a, *b * ("Sigmoid" not in op), *result)


@recipe("microsoft.RotaryEmbedding", 0.1)
def rotary(g, op):
    half = g.one(2, 4, 9)
    x, tables = _tokens(g, g.one(1, 3) * 2 * half), [g.fresh(F32, [30, half], "plain") for _ in "cs"]
    _apply(g, op, x, g.integers(g.one(x.shape[:2], [1]), 0, 9), *tables, interleaved=g.maybe(0, 1))


@recipe("microsoft.Attention microsoft.MultiHeadAttention microsoft.GroupQueryAttention", 0.2)
def attention(g, op):
    heads, size = g.one(1, 2, 4), g.one(8, 16)
    q = _tokens(g, heads * size)
    batch, length, hidden = q.shape
    lengths = g.maybe(g.integers([batch], 1, g.each(lambda n: n + 1, length), I32))
    if "Group" in op:
        shared, before = g.one(1, heads), g.size(9, 1) if batch == 1 else 0
        k, v = (g.fresh(F32, [batch, length, shared * size], "plain", True) for _ in "kv")
        past = [g.fresh(F32, [batch, shared, before, size], "plain", True) if before else None for _ in "kv"]
        total = g.each(int.__add__, before, length)
        last = g.given(lambda feed: np.full(in_feed(batch, feed), in_feed(total, feed) - 1, I32), True)
        whole = g.given(lambda feed: np.array(in_feed(total, feed), I32), True)
        attributes = {"kv_num_heads": shared, "local_window_size": g.maybe(3), "softcap": g.maybe(2.0)}
        _apply(g, op, q, k, v, *past, last, whole, num_heads=heads, outputs=3, **attributes)
        return
    if "Multi" in op:
        operands = [g.fresh(F32, q.shape, "plain", True) for _ in "kv"]
    else:
        operands = [weights(g, F32, [hidden, 3 * hidden], hidden)]
    _apply(
        g,
        op,
        q,
        *operands,
        _vector(g, 3 * hidden),
        lengths,
        num_heads=heads,
        unidirectional=g.maybe(0, 1),
        scale=g.maybe(0.25),
    )


@recipe(
    " ".join(sorted({name.removeprefix("com.") for name in CASES} - set(RECIPES) - {"MeanVarianceNormalization"})), 0.02
)
def listed(g, op):
    """The rest are too particular about their operands to be drawn at random, so they come from a list."""
    domain, _, name = (f"com.{op}" if "." in op else op).rpartition(".")
    require(domain or g.opset < 10, "ONNX Runtime has dropped it")
    operands, outputs, attributes = g.choice(CASES[f"{domain}.{name}".lstrip(".")])
    require(operands[-1] is not None, "ONNX Runtime needs the last input to be there, even if it has no name")
    inputs = [x if x is None else g.given(lambda _, x=x: getattr(x, "array", x), isinstance(x, Fed)) for x in operands]
    g.op(name, *inputs, outputs=outputs, domain=domain, **attributes)
