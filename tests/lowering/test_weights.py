"""Weights are copies in row-major order, and equal ones are stored once, whichever thread copies them."""

import weakref

import numpy as np

from graphkiln.lowering.weights import Weights, filled


def test_large_and_small_arrays_are_copied_and_shared():
    large = np.random.default_rng(0).standard_normal((512, 300), np.float32)
    nearly = large.copy()
    nearly[7, 1] += 1
    arrays = [large.T, large, nearly, large[:3, :5], np.array(2.5), np.zeros((0, 4))]
    first = Weights()
    assert [first.add(x) for x in (*arrays, large.T.copy())] == [0, 1, 2, 3, 4, 5, 0]
    later = Weights(first.arrays)
    assert [later.add(x) for x in arrays] == [0, 1, 2, 3, 4, 5]
    for block, x in zip(filled(later.arrays), arrays, strict=True):
        assert block.tobytes() == x.tobytes() and not np.shares_memory(block, x)


def test_a_compilation_that_ends_early_frees_its_copies():
    weights = Weights()
    weights.add(np.ones(1 << 20))
    memory = weakref.ref(weights.arrays[0].base.base.obj)
    del weights
    assert memory() is None
