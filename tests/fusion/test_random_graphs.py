"""Fused, unfused and NumPy results agree on random graphs. GRAPHKILN_SEEDS=first:last runs other seeds."""

import os

import numpy as np
import pytest
from oracle import NARROW, WIDE, graph_of
from random_graphs import random_graph, random_inputs, random_view

import graphkiln as gk


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("GRAPHKILN_SEEDS", "0:60").split(":"))))
def test_random_graph(seed):
    rng = np.random.default_rng(seed)
    arrays, expected = random_inputs(rng), []

    def function(*values):
        outputs, results = random_graph(seed, values, arrays)
        expected.extend(results)
        return outputs

    graph = graph_of(function, arrays)
    layouts = rng.choice(["plain", "plain", "strided", "mapped"], len(arrays))
    options = {kind: [f"x{n}" for n, chosen in enumerate(layouts) if chosen == kind] for kind in ("strided", "mapped")}
    feed = [array if layout == "mapped" else random_view(rng, array) for array, layout in zip(arrays, layouts)]
    fused = gk.compile(graph, checked=True, target=[NARROW, WIDE][seed % 2], **options)
    for model in (fused, gk.compile(graph, fuse=False)):
        for actual, wanted in zip(model.run(feed).values(), expected, strict=True):
            assert actual.shape == wanted.shape
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
