"""Keys that masks hide are skipped, and the projections before attention are one matmul."""

import numpy as np
import onnx.parser
import pytest
import torch
from oracle import NARROW, WIDE, assert_close, both_widths, check, kinds, normal, steps

import graphkiln as gk
from graphkiln import ops
from graphkiln.ops.nn.attention import attend, band, merge_heads, split_heads

LOWEST = np.finfo(np.float32).min


def heads(length, seed):
    return normal(2, 3, length, 8, seed=seed)


@both_widths
def test_causal_attention_at_any_length(target):
    def function(q, k, v):
        return attend(q, k, v, [band(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], None, 0)]).output

    feeds = [[heads(s, 0), heads(t, 1), heads(t, 2)] for s, t in ((210, 210), (1, 100), (37, 230), (3, 3))]
    shapes = [(2, 3, n, 8) for n in "stt"]
    check(function, *feeds[0], also=feeds[1:], shapes=shapes, target=target)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -10_000])
def test_padding_and_rows_that_see_nothing(hidden):
    mask = np.zeros((2, 1, 150, 150), np.float32)
    mask[0, ..., 70:] = mask[1, ..., :20] = mask[1, ..., 101:] = mask[1, :, 40] = hidden
    mask[0, :, 7, 140] = np.nan
    check(
        lambda q, k, v, m: attend(q, k, v, [m]).output,
        heads(150, 0),
        heads(150, 1),
        heads(150, 2),
        mask,
        tolerance=1e-3,
    )


@pytest.mark.slow
@both_widths
def test_computed_masks_with_a_window_padding_a_cap_and_sinks(target):
    def function(q, k, v, kept, bias, sinks):
        (*_, s, _), t = q.shape, k.shape[2]
        causal, window = band(s, t, t - s, None, 0), band(s, t, t - s, 110, 3)
        slopes = ops.cast(ops.iota((s, t), lambda i, j: j - i), q.dtype) / 64
        return [
            attend(q, k, v, [kept & window], softcap=2.0).output,
            attend(q, k, v, [bias, ops.where(causal, slopes, LOWEST)], sinks=sinks).output,
        ]

    def feed(s, t):
        kept = np.ones((2, 1, 1, t), bool)
        kept[0, ..., : t // 2] = kept[1, ..., t // 3] = kept[1, ..., -2:] = False
        bias = np.where(kept, 0, -np.inf).astype(np.float32)
        return [normal(2, 4, s, 8), normal(2, 2, t, 8, seed=1), normal(2, 2, t, 8, seed=2), kept, bias, normal(4)]

    shapes = [(2, 4, "s", 8), *[(2, 2, "t", 8)] * 2, *[(2, 1, 1, "t")] * 2, (4,)]
    model = check(
        function, *feed(333, 333), also=[feed(1, 300), feed(37, 230), feed(3, 3)], shapes=shapes, target=target
    )
    assert kinds(model).count("attention") == kinds(model).count("key_ranges") == 2


def test_a_cap_with_a_stored_mask():
    q, k, v = (heads(50, seed) for seed in range(3))
    model = check(lambda q, k, v, m: attend(q, k, v, [m], softcap=1.5).output, q, k, v, normal(50, 50))
    assert kinds(model)[-1] == "attention"


LONG = 4096


def footprint(model):
    return model.memory.arena_bytes + model.memory.weight_bytes


@pytest.mark.slow
@pytest.mark.parametrize("length", [LONG, "n"])
def test_onnx_attention_stores_no_mask(length):
    text = f"""<ir_version: 10, opset_import: ["": 25]>
    g(float[2, 2, {length}, 8] q, float[2, 1, {length}, 8] k, bool[2, 1, 1, {length}] kept) => (float[?, ?, ?, ?] y) {{
        a = Attention<is_causal = 1, left_window_size = 200>(q, k, k)
        y = Attention<is_causal = 1, softcap = 4.0>(a, k, k, kept)
    }}"""
    model = gk.compile(onnx.parser.parse_model(text))
    buffers = [x for step in steps(model) for x in step.outputs]
    assert all(sum(size == LONG or not isinstance(size, int) for size in x.shape) <= 1 for x in buffers)
    q, k, kept = normal(2, 2, LONG, 8), normal(2, 1, LONG, 8, seed=1), np.ones((2, 1, 1, LONG), bool)
    kept[1, ..., 3000:] = False
    keys, back = torch.tensor(k), torch.arange(LONG)[:, None] - torch.arange(LONG)
    a = torch.nn.functional.scaled_dot_product_attention(torch.tensor(q), keys, keys, (back >= 0) & (back <= 200))
    scores = 4 * torch.tanh(a[:, :, ::97] @ keys.mT / 8**0.5 / 4)
    weights = scores.masked_fill((back[::97] < 0) | ~torch.tensor(kept), -torch.inf).softmax(-1)
    assert_close(model.run([q, k, kept])["y"][:, :, ::97], (weights @ keys).numpy())


@pytest.mark.slow
def test_pytorch_attention_stores_no_mask():
    class Causal(torch.nn.Module):
        def forward(self, q):
            y = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
            hidden = torch.ones(LONG, LONG, dtype=torch.bool).triu(1)
            return (y @ q.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ q

    q = torch.tensor(normal(1, 1, LONG, 8))
    model = gk.compile(torch.export.export(Causal(), (q,)))
    assert footprint(model) < LONG * LONG // 16
    assert_close(*model.run([q]).values(), Causal()(q).numpy())


def test_hidden_keys_are_not_read():
    q, k, v = (heads(200, seed) for seed in range(3))
    model = check(lambda q, k, v, m: attend(q, k, v, [m]).output, q, k, v, seen := np.arange(200) < 90)
    expected = model.run([q, k, v, seen])["y0"]
    v[:, :, 90:] = np.nan
    np.testing.assert_array_equal(model.run([q, k, v, seen])["y0"], expected)


@pytest.mark.parametrize("also_an_output", [False, True])
def test_projections_are_joined(also_an_output):
    def function(x):
        q, k, v = (ops.matmul(x, ops.constant(normal(24, n, seed=seed) / 5)) for seed, n in enumerate((32, 32, 48)))
        q, v = q + ops.constant(normal(32)), v + 0.5
        return [merge_heads(attend(*(split_heads(y, 4) for y in (q, k, v))).output), *[k] * also_an_output]

    model = check(function, normal(2, 11, 24), shapes=[(2, "s", 24)])
    assert sum("matmul" in kind for kind in kinds(model)) == 1 + also_an_output
    assert len(steps(model)) == 2 + also_an_output


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "features", "target"), [("s", 75, NARROW), (1, 64, NARROW), (3, "d", WIDE)])
def test_a_few_queries_go_one_at_a_time(queries, features, target):
    def function(q, k, v, bias, kept, sinks):
        return [
            attend(q, k, v, [bias], 0.2, sinks=sinks).output,
            attend(q, k, v, [kept], 0.2, softcap=3.0, zero_if_masked=True).output,
            attend(q, k, v, [], 0.2, window=(270, 0), offset=k.shape[2] - q.shape[2]).output,
        ]

    def feed(s, t):
        s, d = s if queries == "s" else queries, 21 if features == "d" else features
        bias, kept = normal(2, 4, s, t), normal(2, 1, s, t) > 0
        bias[0, 0, :, :300] = bias[0, 1] = -np.inf
        bias[1, 0, 0, -1:], kept[1, 0, 0], kept[0, ..., 290:] = np.nan, False, False
        return [normal(2, 4, s, d), normal(2, 2, t, d, seed=1), normal(2, 2, t, d, seed=2), bias, kept, normal(4)]

    shapes = [(2, 4, queries, features), *[(2, 2, "t", features)] * 2, (2, 4, queries, "t"), (2, 1, queries, "t"), (4,)]
    others = [feed(s, t) for s, t in ((2, 256), (4, 5), (5, 70), (8, 257), (9, 30), (1, 0))]
    model = check(function, *feed(1, 601), also=others, shapes=shapes, target=target)
    assert sum("one query at a time" in step.strategy for step in steps(model)) == 3
