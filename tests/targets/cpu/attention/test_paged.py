"""Attention over a paged cache, against PyTorch's on whole sequences."""

import shutil

import numpy as np
import pytest
import torch
from emulator import emulate
from oracle import NARROW, WIDE, assert_close, graph_of, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.format.abi import PAGE
from graphkiln.ops.nn.paged_attention import Cache, PagedAttention, append, attend

LENGTHS = (300, 37, 1)


def whole(q, k, v, window, cap):
    q, k, v = (torch.from_numpy(x).double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scores, back = q @ k.mT * 0.3, torch.arange(k.shape[1])[:, None] - torch.arange(k.shape[1])
    scores = (scores / cap).tanh() * cap if cap else scores
    hidden = (back < 0) | (back >= (window or len(back)))
    return (scores.masked_fill(hidden, -np.inf).softmax(-1) @ v).transpose(0, 1).float().numpy()


@pytest.mark.parametrize(
    ("group", "features", "stored", "window", "cap", "target"),
    [
        (3, 64, "f2", None, None, NARROW),
        (1, 20, "f4", 50, None, NARROW),
        (7, 32, "f4", 1, 2.0, WIDE),
        (64, 6, "f2", None, None, NARROW),
        (2, 80, "f2", 270, 5.0, WIDE),
    ],
)
def test_any_way_of_feeding_the_tokens_gives_the_same_bits(group, features, stored, window, cap, target):
    def function(pages, tables, sequences, positions, q, k, v):
        cache = Cache(pages, tables, sequences, positions)
        return attend(cache, PagedAttention(1, 0.3, window, cap), q, append(cache, 1, k, v))

    total, random = sum(LENGTHS), np.random.default_rng(0)
    q, k, v = (normal(total, heads, features, seed=n) for n, heads in enumerate((2 * group, 2, 2)))
    k, v = (x.astype(stored).astype(np.float32) for x in (k, v))
    sequences, positions = np.repeat(range(3), LENGTHS), np.concatenate([np.arange(n) for n in LENGTHS])
    tables = random.permutation(30).reshape(3, 10)

    def arguments(tokens):
        return [tables, sequences[tokens], positions[tokens], q[tokens], k[tokens], v[tokens]]

    def dirty():
        return np.full((30, 2, 2, 2, PAGE * features), np.nan, stored)

    arrays = [dirty(), *arguments(slice(None))]
    graph = graph_of(function, arrays, [x.shape if n < 2 else ("n", *x.shape[1:]) for n, x in enumerate(arrays)])
    model = gk.compile(graph, checked=True, target=target)
    at_once = model.run(arrays)["y0"]
    for number in range(3):
        own = sequences == number
        assert_close(at_once[own], whole(q[own], k[own], v[own], window, cap))
    assert_close(ops.evaluate(graph, [dirty(), *arrays[1:]])[0], at_once)
    pages, order = dirty(), np.argsort(positions // 40, kind="stable")
    for tokens in np.split(order, np.unique([1, 2, 3, 8, *random.integers(9, total, 12)])):
        np.testing.assert_array_equal(model.run([pages, *arguments(tokens)])["y0"], at_once[tokens])
    for place, wrong in ((1, 30), (2, 3), (3, 320), (3, -1)):
        with pytest.raises(gk.RunError, match="out of range"):
            model.run([np.full_like(x, wrong) if n == place else x for n, x in enumerate(arrays)])


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64, from qemu-user")
@pytest.mark.parametrize(("features", "stored", "window", "cap"), [(64, "f2", None, None), (22, "f4", 50, 2.0)])
def test_on_arm(features, stored, window, cap, tmp_path):
    def function(pages, tables, sequences, positions, q, k, v):
        cache = Cache(pages, tables, sequences, positions)
        return attend(cache, PagedAttention(0, 0.3, window, cap), q, append(cache, 0, k, v))

    q, k, v = (normal(270, heads, features, seed=n).astype(stored).astype("f4") for n, heads in enumerate((3, 1, 1)))
    pages, tables = np.full((9, 1, 1, 2, PAGE * features), np.nan, stored), np.arange(9)[None, ::-1]
    arrays = [pages, tables, np.zeros(270, np.int64), np.arange(270), q, k, v]
    model = gk.compile(graph_of(function, arrays), target="aarch64")
    assert_close(emulate(model, arrays, tmp_path / "program")[0], whole(q, k, v, window, cap))
