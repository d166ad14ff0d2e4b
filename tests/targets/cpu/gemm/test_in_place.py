"""Products with weights that are inputs, against the evaluator."""

import ml_dtypes
import numpy as np
import pytest
from oracle import both_widths, check, kinds, normal

from graphkiln import ops
from graphkiln.base.dtypes import F32


def linear(x, weights, bias):
    return ops.maximum(ops.matmul(x, ops.move_axis(ops.cast(weights, F32), 0, 1)) + bias, 0)


@both_widths
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        ((1,), 1701, 43, np.float32),
        ((2, 5), 128, 512, np.float16),
        ((53,), 300, 221, np.float32),
        ((4,), 259, 263, ml_dtypes.bfloat16),
        ((61,), 1701, 43, ml_dtypes.bfloat16),
    ],
)
def test_a_linear_layer_packs_nothing(target, rows, depth, columns, dtype):
    model = check(linear, normal(*rows, depth), normal(columns, depth).astype(dtype), normal(columns), target=target)
    assert kinds(model) == ["matmul add max"]


@both_widths
@pytest.mark.slow
def test_any_number_of_rows(target):
    weights = normal(83, 835), normal(83)
    feeds = [(normal(*rows, 835), *weights) for rows in ((1, 1), (0, 4), (2, 1), (5, 7), (7, 7), (3, 257))]
    shapes = [("batch", "tokens", 835), (83, 835), (83,)]
    assert kinds(check(linear, *feeds[0], shapes=shapes, also=feeds[1:], target=target)) == ["matmul add max"]


@both_widths
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 131, 4133), (8, 1701, 43)])
def test_few_rows_with_weights_that_are_contiguous_along_the_columns(target, rows, depth, columns):
    assert kinds(check(ops.matmul, normal(rows, depth), normal(depth, columns), target=target)) == ["matmul"]
