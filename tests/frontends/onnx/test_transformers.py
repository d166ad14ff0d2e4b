"""Attention, losses and ONNX Runtime's fused operators, with symbolic sizes."""

import math

import numpy as np
import pytest
from single_node import Fed, close, compiled, evaluated, model_of, noise

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.onnx import import_model


def heads(x, count):
    return x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)


def attend(q, k, v, bias=0, softcap=0, sinks=-np.inf):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.float64(q) @ k.swapaxes(2, 3) / math.sqrt(q.shape[3])
    weights = np.exp((np.tanh(scores / softcap) * softcap if softcap else scores) + bias)
    y = weights / np.maximum(weights.sum(3, keepdims=True) + np.exp(sinks), 1e-300) @ v
    return y.swapaxes(1, 2).reshape(len(y), q.shape[2], -1)


def hiding(kept):
    return np.where(kept, 0, -np.inf)


def normal(x, gain, shift=0, centred=True):
    x = x - x.mean(-1, keepdims=True) * centred
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-12) * gain + shift


def rotated(x, angles, interleaved=0):
    """For x [batch, heads, sequence, features] and angles [batch, sequence, pairs]."""
    n, y = angles.shape[-1], x.copy()
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    z = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, None])
    y[..., first], y[..., second] = z.real, z.imag
    return y


def decoder_step(batch, length, past):
    q, k, v = noise(batch, length, 32), noise(batch, length, 16), noise(batch, length, 16, seed=1)
    cache, kept = noise(2, batch, 2, past, 8), noise(batch, 1, 1, past + length) > -0.5
    operands = [*(Fed(x, "bs") for x in (q, k, v)), Fed(kept, "b..t"), *(Fed(x, "b.p") for x in cache)]
    keys, values = (np.concatenate([old, heads(new, 2)], 2) for old, new in zip(cache, (k, v)))
    y = attend(heads(q, 4), keys, values, hiding(kept & np.tri(length, past + length, past, bool)))
    return *model_of("Attention", operands, 3, is_causal=1, q_num_heads=4, kv_num_heads=2), [y, keys, values]


def test_grouped_heads_reach_one_attention_unrepeated():
    graph = import_model(decoder_step(1, 1, 1)[0], Signature())
    program = gk.compile(decoder_step(1, 1, 1)[0])
    for sizes in [(2, 5, 0), (1, 1, 9), (3, 20, 100)]:
        _, feed, want = decoder_step(*sizes)
        close(list(program.run(feed).values()), want)
    (attention,) = (node for node in graph.nodes if isinstance(node.op, ops.Attention))
    assert all(x.shape[1] == 2 for x in attention.inputs[1:3])


def test_a_nan_is_not_taken_for_a_masked_row():
    q, kept = noise(1, 1, 3, 4), np.tri(3, 3, -1, bool)
    q[0, 0, 2, 0] = np.nan
    (y,) = compiled(*model_of("Attention", [Fed(q), noise(1, 1, 3, 4), noise(1, 1, 3, 4), Fed(kept)]))
    assert not y[0, 0, 0].any() and np.isfinite(y[0, 0, 1]).all() and np.isnan(y[0, 0, 2]).all()


def test_a_mask_small_enough_to_fold_keeps_its_orientation():
    (q, k, v), kept = noise(3, 1, 1, 5, 4), np.triu(np.tri(5, 5, 2, bool), -1)
    close(compiled(*model_of("Attention", [Fed(q), Fed(k), Fed(v), kept])), [attend(q, k, v, hiding(kept))[None]])


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_outside_the_classes_is_an_error_unless_ignored(label):
    operands = [Fed(noise(2, 3), "n"), Fed(np.int64([1, label]), "n")]
    close(evaluated(*model_of("NegativeLogLikelihoodLoss", operands, ignore_index=label)), [-noise(2, 3)[0, 1]])
    with pytest.raises(gk.KilnError, match="out of range"):
        evaluated(*model_of("NegativeLogLikelihoodLoss", operands))


KEPT = np.array([[0, 1, 1, 1, 0], [1, 1, 1, 0, 0]], bool)
MASKS = {
    "none": (None, np.ones((1, 1, 1, 5), bool)),
    "ends": (Fed(np.int32([4, 3]), "b"), (np.arange(5) < [[4], [3]])[:, None, None]),
    "ends and starts": (Fed(np.int32([4, 3, 1, 0]), "m"), KEPT[:, None, None]),
    "keys": (Fed(np.int32(KEPT), "bt"), KEPT[:, None, None]),
    "queries and keys": (Fed(np.int32(noise(2, 3, 5) > -1), "bst"), (noise(2, 3, 5) > -1)[:, None]),
}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("form", MASKS)
def test_attention_with_its_projection(form, causal):
    mask, kept = MASKS[form]
    x, w, b, past = noise(2, 3, 6), noise(6, 24) / 2, noise(24), noise(2, 2, 2, 2, 4)
    q, *new = (heads(part, 2) for part in np.split(x @ w + b, 3, 2))
    present = np.concatenate([past, new], 3)
    y = attend(q, *present, hiding(kept & np.tri(3, 5, 2 if causal else 5, bool)))
    operands = [Fed(x, "bs"), w, b, mask, Fed(past, ".b.p")]
    got = evaluated(*model_of("com.microsoft.Attention", operands, 2, num_heads=2, unidirectional=causal))
    close(got, [y, present])


@pytest.mark.parametrize("form", ["none", "ends", "keys", "queries and keys"])
def test_multi_head_attention(form):
    (mask, kept), b, extra = MASKS[form], noise(24), noise(1, 2, 3, 5)
    (q, k, v), (past_k, past_v) = noise(3, 2, 3, 8), noise(2, 2, 2, 2, 4)
    keys, values = (np.concatenate([old, heads(x, 2)], 2) for old, x in [(past_k, k + b[8:16]), (past_v, v + b[16:])])
    y = attend(heads(q + b[:8], 2), keys, values, extra + hiding(kept & np.tri(3, 5, 2, bool)))
    operands = [*(Fed(x, "bs") for x in (q, k, v)), b, mask, extra, Fed(past_k, "b.p"), Fed(past_v, "b.p")]
    got = evaluated(*model_of("com.microsoft.MultiHeadAttention", operands, 3, num_heads=2, unidirectional=1))
    close(got, [y, keys, values])


def test_keys_from_an_earlier_call_take_no_bias():
    q, k, v, b = noise(2, 1, 8), noise(2, 2, 5, 4), noise(2, 2, 5, 4, seed=1), noise(24)
    operands = [Fed(q, "bs"), Fed(k, "b.t"), Fed(v, "b.t"), b]
    got = evaluated(*model_of("com.microsoft.MultiHeadAttention", operands, num_heads=2))
    close(got, [attend(heads(q + b[:8], 2), k, v)])


@pytest.mark.parametrize(
    "attributes",
    [{}, {"local_window_size": 2}, {"softcap": 1.5}, {"smooth_softmax": 1}, {"do_rotary": 1, "rotary_interleaved": 1}],
)
@pytest.mark.parametrize(("length", "held", "totals"), [(4, 0, [4, 4]), (1, 6, [3, 5]), (2, 3, [5])])
def test_group_query_attention(length, held, totals, attributes):
    batch, total, angles = len(totals), max(totals), noise(8, 8)
    packed, past = noise(batch, length, 128), noise(2, batch, 2, held, 16)
    q, k, v = np.split(heads(packed, 8), [4, 6], 1)
    positions = np.array(totals)[:, None] - length + np.arange(length)
    q, k = (rotated(x, angles[positions], 1) if "do_rotary" in attributes else x for x in (q, k))
    present = np.zeros((2, batch, 2, max(total, held), 16))
    for n, end in enumerate(totals):
        present[:, n, :, :end] = np.concatenate([past[:, n, :, : end - length], [k[n], v[n]]], 2)
    behind = positions[:, None, :, None] - np.arange(present.shape[3])
    bias = hiding((behind >= 0) & (behind < attributes.get("local_window_size", total)))
    y = attend(q, *present, bias, attributes.get("softcap", 0), 0 if "smooth_softmax" in attributes else -np.inf)
    operands = [Fed(packed, "bs"), None, None, *(Fed(x, "b.p") for x in past), Fed(np.int32(totals) - 1, "b")]
    operands += [Fed(np.array(total, np.int32)), *[np.cos(angles), np.sin(angles)] * ("do_rotary" in attributes)]
    model, feed = model_of("com.microsoft.GroupQueryAttention", operands, 3, num_heads=4, kv_num_heads=2, **attributes)
    close(evaluated(model, feed), [y, *present])


@pytest.mark.parametrize("attributes", [{}, {"interleaved": 1}, {"num_heads": 2, "rotary_embedding_dim": 4}])
@pytest.mark.parametrize("positions", [[2], [[5, 0, 1], [1, 1, 3]]])
def test_rotary_embedding(positions, attributes):
    x, angles = noise(2, 3, 16), noise(6, attributes.get("rotary_embedding_dim", 8) // 2)
    at = np.array([[2, 3, 4]] if positions == [2] else positions)
    want = rotated(heads(x, 2), angles[at], attributes.get("interleaved")).swapaxes(1, 2).reshape(x.shape)
    operands = [Fed(x, "bs"), Fed(np.int64(positions)), np.cos(angles), np.sin(angles)]
    close(evaluated(*model_of("com.microsoft.RotaryEmbedding", operands, **attributes)), [want])


X, SKIP, (GAIN, SHIFT, BIAS) = noise(2, 3, 8), noise(1, 3, 8), noise(3, 8)
SUM, BIASED = X + SKIP + BIAS, X + BIAS
erf = np.vectorize(math.erf)
LAYERS = [
    ("Gelu", [], {}, [X / 2 * (1 + erf(X / 2**0.5))]),
    ("BiasGelu", [BIAS], {}, [BIASED / 2 * (1 + erf(BIASED / 2**0.5))]),
    ("FastGelu", [BIAS], {}, [BIASED / 2 * (1 + np.tanh(0.797885 * BIASED + 0.035677 * BIASED**3))]),
    ("QuickGelu", [], {}, [X / (1 + np.exp(-1.702 * X))]),
    ("FusedMatMul", [SKIP], {"alpha": 0.5, "transA": 1}, [X.swapaxes(1, 2) @ SKIP / 2]),
    ("FusedMatMul", [noise(3, 4, 8)], {"transBatchA": 1, "transB": 1}, [np.einsum("mbk,bnk->bmn", X, noise(3, 4, 8))]),
    ("SkipLayerNormalization", [SKIP, GAIN, SHIFT, BIAS], {}, [normal(SUM, GAIN, SHIFT), None, None, SUM]),
    ("SkipSimplifiedLayerNormalization", [SKIP, GAIN, BIAS], {}, [normal(SUM, GAIN, 0, False), None, None, SUM]),
]


@pytest.mark.parametrize(("op_type", "constants", "attributes", "want"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layers(op_type, constants, attributes, want):
    names = ["" if y is None else f"y{number}" for number, y in enumerate(want)]
    got = evaluated(*model_of(f"com.microsoft.{op_type}", [Fed(X, "b"), *constants], names, **attributes))
    close(got, [y for y in want if y is not None])


def test_simplified_layer_normalization():
    got = evaluated(*model_of("SimplifiedLayerNormalization", [Fed(X, "bs"), GAIN], epsilon=1e-12))
    close(got, [normal(X, GAIN, 0, False)])


def test_embed_layer_normalization():
    ids, segments, mask = np.int32([[[3, 0, 4], [1, 1, 2]], [[0, 0, 1], [0, 1, 1]], [[1, 1, 1], [1, 0, 0]]])
    words, places, kinds = noise(5, 8), noise(7, 8), noise(2, 8)
    operands = [Fed(ids, "bs"), Fed(segments, "bs"), words, places, kinds, GAIN, SHIFT, Fed(mask, "bs")]
    total = words[ids] + places[:3] + kinds[segments]
    got = evaluated(*model_of("com.microsoft.EmbedLayerNormalization", operands, 3))
    close(got, [normal(total, GAIN, SHIFT), np.int32([3, 1]), total])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "message"),
    [
        ("Attention", [Fed(X)] * 3, {}, "into 0 heads"),
        ("Attention", [Fed(X)] * 3, {"q_num_heads": 3, "kv_num_heads": 3}, "cannot reshape"),
        ("Attention", [Fed(noise(1, 3, 2, 4)), *[noise(1, 2, 2, 4)] * 2], {}, "cannot share 2 heads among 3"),
        ("Attention", [*[Fed(noise(1, 2, 2, 4))] * 3, None, noise(1, 2, 2, 4)], {}, "must be given together"),
        ("RotaryEmbedding", [Fed(X), *[noise(2, 3, 3)] * 2], {"num_heads": 2}, "one angle for each two"),
        ("com.microsoft.Attention", [Fed(X), noise(8, 24)], {"num_heads": 2, "do_rotary": 1}, "`do_rotary` is not"),
        ("com.microsoft.EmbedLayerNormalization", [Fed(np.int32([[0]]))], {}, "`word_embedding` is missing"),
        ("com.microsoft.FusedMatMul", [Fed(np.int32([[1]]))] * 2, {"alpha": 0.5}, "cannot be int32"),
    ],
)
def test_bad_nodes_are_explained(op_type, operands, attributes, message):
    with pytest.raises(gk.KilnError, match=message):
        evaluated(*model_of(op_type, operands, **attributes))
