"""Attention, as one operator and as exporters spell it out, and the recurrent layers."""

import numpy as np
from differential.arrays import BOOL, F32, I32, I64
from differential.builder import in_feed, least
from differential.recipes import recipe
from differential.recipes.patterns import either_way, nearly
from differential.recipes.reductions import weights
from differential.undefined import require


def _sizes(g):
    """Batch, heads, queries, keys and features. Keys go in blocks of 96."""
    queries = g.size(70)
    keys = g.one(queries if least(queries) else 5, g.size(low=1), g.one(64, 95, 96, 97, 200))
    return g.one(1, 1, g.size(2)), g.one(1, 2, 3), queries, keys, g.size(33, 1, fixed=True)


def _mask(g, dtype, shape):
    """True, or 0, where a key is seen: causal, padded or random."""
    style, hidden = g.one("causal", "padded", "random"), g.one(-np.inf, -1e4, float(np.finfo(F32).min))

    def make(feed):
        sizes = [in_feed(size, feed) for size in shape]
        keys, queries = np.arange(sizes[-1]), np.arange(sizes[-2])[:, None]
        last = queries if style == "causal" else g.numpy.integers(0, sizes[-1] + 1, (*sizes[:-2], 1, 1))
        seen = g.numpy.random(sizes) < 0.7 if style == "random" else np.broadcast_to(keys <= last, sizes)
        # A row of huge equal numbers has lost its scores to rounding.
        seen = seen | ((keys == 0) & (hidden > -np.inf))
        return seen if dtype == BOOL else np.where(seen, 0, hidden).astype(dtype)

    return g.given(make)


def _mask_shape(g, batch, heads, queries, keys):
    return g.one([queries, keys], [batch, 1, 1, keys], [batch, 1, queries, keys], [batch, heads, queries, keys])


@recipe("attention", 2)
def spelt_out(g, op):
    require(g.opset >= 9)
    dtype, (batch, heads, queries, keys, features) = g.dtype("Softmax"), _sizes(g)
    if g.chance(0.3) and least(batch) and least(queries):
        keys, x = queries, g.fresh(dtype, [batch, queries, g.size(33, 1, fixed=True)], "plain", True)

        def project():
            y = g.op("MatMul", x, weights(g, dtype, [x.shape[-1], heads * features], x.shape[-1]), hidden=True)
            y = g.op("Add", y, g.fresh(dtype, y.shape[-1:], "plain", False)) if g.chance() else y
            return g.op("Transpose", g.op("Reshape", y, g.known([0, 0, heads, features])), perm=[0, 2, 1, 3])

        q, k, v = project(), project(), project()
    else:
        shared = nearly(g, [batch, heads], [batch, 1], [1, 1])
        q = g.fresh(dtype, [batch, heads, queries, features], "plain", True)
        k, v = (
            g.fresh(dtype, [*shared, keys, n], "plain", g.chance(0.8)) for n in (features, g.one(features, g.size(33)))
        )
    scale, place = nearly(g, features**-0.5, -1.0, 0.0, 8.0), g.one("queries", "scores", "scores", "late", "")
    q = either_way(g, "Mul", q, scale) if place == "queries" else q
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = either_way(g, "Mul", scores, scale) if place == "scores" else scores
    for _ in range(g.one(0, 1, 1, 1, 2)):
        shape = _mask_shape(g, batch, heads, queries, keys)
        if g.chance():
            scores = either_way(g, "Add", scores, nearly(g, _mask(g, dtype, shape), g.fresh(dtype, shape)))
        else:
            choices = [scores, g.known(g.one(-np.inf, -1e9, -1e4, 0.0), dtype)]
            scores = g.op("Where", _mask(g, BOOL, shape), *choices[:: g.one(1, 1, -1)])
    scores = either_way(g, "Mul", scores, scale) if place == "late" else scores
    shares = g.op("Softmax", scores, axis=nearly(g, 3, 2))
    if g.chance(0.25):
        shares = g.op("Where", g.op("IsNaN", shares), g.known(nearly(g, 0, 1), dtype), shares)
    y = g.op("MatMul", shares, v)
    if g.chance(0.4):
        g.op("Transpose", y, perm=[0, 2, 1, 3])


@recipe("Attention", 1.5)
@recipe("FlexAttention", 0.1)
def attention(g, op):
    dtype, (batch, shared, queries, keys, features) = g.dtype("Attention"), _sizes(g)
    heads, flat, values = shared * g.one(1, 1, 2), op == "Attention" and g.chance(0.4), g.one(features, 8)

    def operand(count, length, size, flat=flat):
        return g.fresh(
            dtype, [batch, length, count * size] if flat else [batch, count, length, size], "plain", g.chance(0.85)
        )

    operands = operand(heads, queries, features), operand(shared, keys, features), operand(shared, keys, values)
    if op == "FlexAttention":
        g.op(op, *operands, scale=g.maybe(0.25), domain="ai.onnx.preview")
        return
    before = g.size(20) if g.chance(0.3) else None
    past = [None if before is None else operand(shared, before, size, False) for size in (features, values)]
    shape = _mask_shape(g, batch, heads, queries, g.each(int.__add__, keys, before or 0))
    lengths = before is None and g.chance(0.2)
    g.op(
        op,
        *operands,
        _mask(g, g.one(BOOL, dtype), shape) if g.chance(0.6) else None,
        *past,
        nonpad_kv_seqlen=g.integers([batch], 1, g.each(lambda n: n + 1, keys)) if lengths else None,
        is_causal=g.maybe(0, 1, 1),
        scale=g.maybe(0.25),
        softcap=nearly(g, None, 2.0),
        left_window_size=nearly(g, None, 0, 3),
        right_window_size=nearly(g, None, 0, 2),
        qk_matmul_output_mode=g.maybe(0, 1, 2, 3),
        outputs=1 if before is None else g.one(3, 3, 4),
        **{"q_num_heads": heads, "kv_num_heads": shared} if flat else {},
    )


@recipe("RotaryEmbedding", 0.7)
def rotary(g, op):
    dtype, (batch, heads, length, _, half) = g.dtype(op), _sizes(g)
    flat, turning = g.chance(), g.one(half, half, g.randint(1, half))
    x = g.fresh(dtype, [batch, length, heads * 2 * half] if flat else [batch, heads, length, 2 * half], fed=True)
    positions = g.maybe(g.integers([batch, length], 0, 11))
    tables = [g.fresh(dtype, [11, turning] if positions else [batch, length, turning]) for _ in "cs"]
    part = None if turning == half else 2 * turning
    g.op(
        op,
        x,
        *tables,
        positions,
        interleaved=g.maybe(0, 1),
        num_heads=heads if flat else None,
        rotary_embedding_dim=part,
    )


@recipe("LinearAttention", 0.1)
def linear_attention(g, op):
    dtype, batch, length, heads, size = g.dtype(op), g.size(2, 1), g.size(5, 1), g.one(1, 2), g.one(2, 4, 8)
    rule = g.one("linear", "gated", "delta", "gated_delta")
    q, k, v = (g.fresh(dtype, [batch, length, heads * size], "plain", True, 0.3) for _ in "qkv")
    past = g.maybe(g.fresh(dtype, [batch, heads, size, size], "plain"))
    decay = g.fresh(dtype, [batch, length, heads * g.one(1, size)], "positive", scale=-0.3) if "gated" in rule else None
    beta = g.fresh(dtype, [batch, length, g.one(1, heads)], "positive", scale=0.3) if "delta" in rule else None
    g.op(op, q, k, v, past, decay, beta, update_rule=rule, q_num_heads=heads, kv_num_heads=heads, outputs=2)


@recipe("GroupedMatMul", 0.3)
def grouped(g, op):
    x, groups, columns, turned = g.pick(op, [2], lambda x: x.size < 500), g.one(1, 3), g.size(20), g.maybe(0, 1)
    stack = weights(g, x.dtype, [groups, *[x.shape[1], columns][:: -1 if turned else 1]])
    chosen = g.integers([x.shape[0], g.one(1, 2)], 0, groups, g.one(I64, I32))
    g.op(op, x, stack, chosen, g.maybe(g.fresh(x.dtype, [groups, columns])), transB=turned)


@recipe("RNN GRU LSTM", 0.3)
def recurrent(g, op):
    dtype, gates = g.dtype(op), {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    steps, batch, size, hidden = g.size(6, 1), g.size(5, 1), g.size(17, 1, True), g.size(17, 1, True)
    direction, layout = g.maybe("forward", "reverse", "bidirectional"), g.one(0, 0, 0, 1) if g.opset >= 14 else 0
    ways, order = 1 + (direction == "bidirectional"), -1 if layout else 1
    x = g.fresh(dtype, [*[steps, batch][::order], size], "plain", True)
    w, r = (g.fresh(dtype, [ways, gates * hidden, n], "plain", g.chance(0.2), n**-0.5) for n in (size, hidden))
    bias = g.maybe(g.fresh(dtype, [ways, 2 * gates * hidden], "plain"))
    # Only ONNX Runtime knows lengths, clips and activations, and it does not know layouts.
    plain = layout or g.chance(0.4)
    lengths = None if plain else g.maybe(g.integers([batch], 1, g.each(lambda n: n + 1, steps), I32))
    states = [g.maybe(g.fresh(dtype, [*[ways, batch][::order], hidden], "plain")) for _ in range(1 + (op == "LSTM"))]
    peepholes = g.maybe(g.fresh(dtype, [ways, 3 * hidden], "plain")) if op == "LSTM" else None
    functions = [g.one("Tanh", "Sigmoid", "Relu", "Softsign") for _ in range(ways * max(gates - 1, 1))]
    rare = (
        {} if plain else {"clip": g.maybe(1.5), "activations": g.maybe(functions), "input_forget": nearly(g, None, 1)}
    )
    attributes = {"direction": direction, "layout": layout, "linear_before_reset": g.maybe(0, 1), **rare}
    g.op(op, x, w, r, bias, lengths, *states, peepholes, hidden_size=hidden, outputs=1 + len(states), **attributes)
