"""`fold_scales` moves a scale for each channel into the weights before it, and joins the shifts."""

import numpy as np
import pytest
from oracle import normal
from passes.structure import leaves_alone, run, work

from graphkiln import ops, passes

FOLD = [passes.decompose, passes.simplify, passes.fold_scales]


def weights(*shape, seed=0):
    return ops.constant(normal(*shape, seed=seed))


@pytest.mark.parametrize(
    ("product", "x", "label"),
    [
        (lambda x: ops.matmul(x, weights(4, 6)), normal(2, 3, 4), "matmul"),
        (lambda x: ops.conv(x, weights(6, 3, 4), [ops.Window(3)]), normal(1, 8, 4), "conv"),
        (lambda x: ops.conv(x, weights(6, 3, 1), [ops.Window(3)], 6), normal(1, 8, 6), "conv"),
    ],
)
def test_a_bias_and_a_batch_norm_become_one_bias(product, x, label):
    def function(x):
        statistics = (ops.constant(np.abs(normal(6, seed=n)) + 0.1) for n in range(4))
        return ops.batch_norm(product(x) + weights(6), *statistics, 1e-5)

    assert work(run(FOLD, function, x)) == {label: 1, "add": 1}


def test_a_scale_alone_vanishes():
    assert work(run(FOLD, lambda x: weights(6) * ops.matmul(x, weights(4, 6)), normal(3, 4))) == {"matmul": 1}


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(lambda y, x: y * weights(4, 1), id="a scale for each row"),
        pytest.param(lambda y, x: y * ops.constant(np.float32([1, 0, 2, 3])), id="zero would hide an infinity"),
        pytest.param(lambda y, x: y * ops.constant(np.float32([1, np.inf, 2, 3])), id="an infinite scale"),
        pytest.param(lambda y, x: y * x, id="no constant"),
        pytest.param(lambda y, x: [y * weights(4), y], id="the product is needed too"),
        pytest.param(lambda y, x: ops.maximum(y, 0) * weights(4), id="an activation between"),
    ],
)
def test_near_misses(after):
    assert leaves_alone(passes.fold_scales, lambda x: after(ops.matmul(x, weights(4, 4)), x), normal(4, 4))


def test_weights_that_are_an_input_are_left():
    assert leaves_alone(passes.fold_scales, lambda x, w: ops.matmul(x, w) * weights(6), normal(3, 4), normal(4, 6))
