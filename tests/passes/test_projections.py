"""`join_projections` makes one matmul of those that give attention its queries, keys and values."""

import pytest
from oracle import normal
from passes.structure import nodes, run

from graphkiln import ops, passes

JOIN = [passes.simplify, passes.recognise, passes.join_projections]
X, OTHER = normal(5, 8), normal(5, 8, seed=1)


def project(x, seed, columns=4, bias=True):
    y = ops.matmul(x, ops.constant(normal(8, columns, seed=seed) / 3))
    return y + ops.constant(normal(columns, seed=seed)) if bias else y


def attend(q, k, v):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2))), v)


def widths(function, *arrays):
    """The columns of each matmul that is left beside attention."""
    graph = run(JOIN, function, *arrays)
    assert nodes(graph, ops.Attention)
    return sorted(node.outputs[0].shape[-1] for node in nodes(graph, ops.MatMul))


@pytest.mark.parametrize("bias", [True, False])
def test_three_projections_of_one_value_join(bias):
    assert widths(lambda x: attend(project(x, 0), project(x, 1, bias=bias), project(x, 2, 6, bias)), X) == [14]


def test_they_join_through_the_views_that_split_heads():
    def function(x):
        return attend(*(ops.move_axis(ops.reshape(project(x, n), [5, 2, 2]), 1, 0) for n in range(3)))

    assert widths(function, X) == [12]


def test_cross_attention_joins_only_keys_and_values():
    assert widths(lambda x, y: attend(project(x, 0), project(y, 1), project(y, 2)), X, OTHER) == [4, 8]


def test_a_projection_with_another_reader_stays_apart():
    assert widths(lambda x: [attend(project(x, 0), project(x, 1), v := project(x, 2, 6)), -v], X) == [6, 8]


def test_weights_that_are_an_input_stay_apart():
    assert widths(lambda x, w: attend(project(x, 0), project(x, 1), ops.matmul(x, w)), X, normal(8, 6)) == [6, 8]
