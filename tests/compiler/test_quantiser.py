"""The quantiser, against rounding each block by its largest weight."""

import numpy as np
import pytest
from oracle import normal

import graphkiln as gk
from graphkiln.compiler.options import Options
from graphkiln.compiler.quantiser import Quantiser


@pytest.mark.parametrize(("bits", "depth"), [(4, 512), (4, 96), (6, 256), (8, 256)])
def test_searching_beats_plain_rounding(bits, depth):
    weights = normal(200, depth) * np.exp(normal(200, 1, seed=1) - 3)
    weights[0], weights[1, :32] = 0, 0
    blocks = weights.reshape(-1, 32)
    scales = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -(1 << bits - 1)
    steps = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0))
    plain = (np.minimum(steps, (1 << bits - 1) - 1) * scales).reshape(weights.shape)
    matrix = Quantiser(Options())(weights, bits)
    assert np.square(matrix.dense() - weights).sum() < 0.95 * np.square(plain - weights).sum()
    assert matrix.words.nbytes <= 208 * depth * (bits + 0.5) / 8 and not matrix.dense()[0].any()


@pytest.mark.parametrize("depth", [256, 40])
@pytest.mark.parametrize("wrong", [np.nan, 1e12, -np.inf])
def test_a_weight_that_has_no_code_is_refused(wrong, depth):
    (weights := normal(3, depth))[1, 7] = wrong
    with pytest.raises(gk.ModelError, match="too large to be quantised"):
        Quantiser(Options())(weights, 4)
