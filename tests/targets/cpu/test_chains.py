"""Kernels that run band by band, and depths that are cut into pieces. A small L2 brings both on at small sizes."""

from dataclasses import replace

import numpy as np
import pytest
from oracle import NARROW, both_widths, check, normal, steps

import graphkiln as gk
from graphkiln import ops
from graphkiln.ops import Window


def cramped(target):
    return replace(target, l2_bytes=96 << 10, cores=4)


def pointwise(x, outputs):
    return ops.conv(x, ops.constant(normal(outputs, 1, 1, x.shape[-1]) / 4), [Window(1)] * 2)


@both_widths
@pytest.mark.parametrize(
    "window", [Window(3, 1, 1, 1, 1), Window(3, 2, 1, 0, 1), Window(5, 1, 1, 2, 2), Window(2, 3), Window(3, 1, 2, 3, 0)]
)
def test_an_inverted_residual_block_is_one_kernel(window, target):
    def function(x):
        wide = ops.clip(pointwise(x, 44), 0, 6)
        mixed = ops.conv(wide, ops.constant(normal(44, window.size, window.size, 1)), [window] * 2, 44)
        y = pointwise(ops.maximum(mixed, 0), 10)
        return y + x if y.shape == x.shape else y

    model = check(function, normal(3, 37, 38, 10), target=cramped(target))
    assert steps(model)[0].strategy.startswith(f"a chain of {2 if window.stride == 3 else 3} kernels")


def test_what_is_read_twice_ends_a_chain():
    def function(x):
        wide = pointwise(x, 40)
        return pointwise(ops.pool("max", wide, [Window(3, 1, 1, 1, 1)] * 2), 40) + wide

    check(function, normal(2, 30, 30, 8), target=cramped(NARROW))


def test_a_failure_in_a_link_names_its_cause():
    def function(x, divisor):
        hidden = ops.cast(ops.matmul(x, ops.constant(normal(8, 64))), divisor.dtype) / divisor
        return ops.matmul(ops.cast(hidden, x.dtype), ops.constant(normal(64, 8)))

    x = np.zeros((960, 8), np.float32)
    model = check(function, x, np.ones((960, 64), np.int32), target=cramped(NARROW))
    assert "chain" in steps(model)[-1].strategy
    with pytest.raises(gk.RunError, match="division by zero"):
        model.run([x, np.zeros((960, 64), np.int32)])


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("depth", [1024, 1009])
def test_a_long_depth_goes_in_pieces(depth, target):
    def function(x):
        return ops.maximum(ops.matmul(x, ops.constant(normal(depth, 70))), 0)

    for shapes, also in ((None, []), ([("rows", depth)], [[normal(1, depth)], [normal(75, depth)]])):
        model = check(function, normal(31, depth), shapes=shapes, also=also, target=cramped(target))
        assert "in pieces" in steps(model)[0].strategy
