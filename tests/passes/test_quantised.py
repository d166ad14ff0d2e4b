"""`fuse_quantised_products` multiplies the codes as integers wherever the scales can wait."""

import numpy as np
import pytest
from passes.structure import nodes, run

from graphkiln import ops, passes
from graphkiln.base.dtypes import F32, I32
from graphkiln.ops.nn.quantisation import dequantise


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def real(x, *scale_shape):
    scale = np.random.default_rng(0).uniform(0.01, 0.1, scale_shape).astype(np.float32)
    return dequantise(x, ops.constant(scale), ops.constant(3, x.dtype))


def weights(shape, *scale_shape):
    return real(ops.constant(codes(*shape, dtype=np.int8)), *scale_shape)


def product_type(function, x):
    (product,) = nodes(run([passes.fuse_quantised_products], function, x), ops.MatMul | ops.Conv)
    return product.outputs[0].dtype


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [((), (), I32), ((), (5,), I32), ((3, 1), (5,), I32), ((4,), (), F32), ((), (4, 1), F32)],
)
def test_a_matmul_needs_scales_that_are_constant_along_its_sum(left, right, dtype):
    assert product_type(lambda x: ops.matmul(real(x, *left), weights((4, 5), *right)), codes(3, 4)) is dtype


def test_a_transposed_operand_counts():
    def function(x):
        return ops.matmul(real(x), ops.transpose(weights((5, 4), 5, 1), [1, 0]))

    assert product_type(function, codes(3, 4)) is I32


@pytest.mark.parametrize(
    ("shape", "scales", "groups", "dtype"),
    [((6, 3, 4), (6, 1, 1), 1, I32), ((6, 3, 2), (), 2, I32), ((6, 3, 4), (4,), 1, F32), ((4, 3, 1), (), 4, F32)],
    ids=["by filter", "grouped", "by input channel", "depthwise"],
)
def test_convolutions(shape, scales, groups, dtype):
    def function(x):
        return ops.conv(real(x), weights(shape, *scales), [ops.Window(3, before=1, after=1)], groups)

    assert product_type(function, codes(1, 7, 4)) is dtype


def test_a_sum_that_could_leave_int32_stays_in_floats():
    assert product_type(lambda x: ops.matmul(real(x), weights((33100, 2))), codes(1, 33100)) is F32


def test_both_operands_must_be_quantised():
    assert product_type(lambda x: ops.matmul(x, weights((4, 5))), np.ones((3, 4), np.float32)) is F32
