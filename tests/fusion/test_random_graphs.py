"""Fused, unfused and NumPy results agree on random graphs. GRAPHKILN_SEEDS=first:last runs other seeds."""

import os

import numpy as np
import pytest
from oracle import NARROW, WIDE, graph_of
from random_graphs import random_graph, random_inputs, random_view

import graphkiln as gk

SEEDS = range(*map(int, os.environ.get("GRAPHKILN_SEEDS", "0:60").split(":")))


def build(seed, arrays, shapes=None):
    expected = []

    def function(*values):
        outputs, results = random_graph(seed, values, arrays)
        expected.extend(results)
        return outputs

    return graph_of(function, arrays, shapes), expected


def assert_gives(model, feed, expected):
    for actual, wanted in zip(model.run(feed).values(), expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    rng = np.random.default_rng(seed)
    arrays = random_inputs(rng)
    graph, expected = build(seed, arrays)
    layouts = rng.choice(["plain", "plain", "strided", "mapped"], len(arrays))
    options = {kind: [f"x{n}" for n, chosen in enumerate(layouts) if chosen == kind] for kind in ("strided", "mapped")}
    feed = [array if layout == "mapped" else random_view(rng, array) for array, layout in zip(arrays, layouts)]
    assert_gives(gk.compile(graph, checked=True, target=[NARROW, WIDE][seed % 2], **options), feed, expected)
    assert_gives(gk.compile(graph, fuse=False), feed, expected)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_random_graph_with_symbolic_sizes(seed):
    rng = np.random.default_rng(seed)
    arrays = random_inputs(rng)
    # Equal sizes are mostly one symbol, sometimes two, and sometimes a symbol and a number.
    shapes = [[[n, f"n{n}", f"n{n}", f"n{n}", f"m{n}"][rng.integers(5)] for n in array.shape] for array in arrays]
    graph, expected = build(seed, arrays, shapes)
    assert_gives(gk.compile(graph, checked=True), arrays, expected)
