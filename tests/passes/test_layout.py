"""`propagate_layouts` moves a transposing view past the operators that follow it."""

import numpy as np
import pytest
from oracle import normal
from passes.structure import leaves_alone, nodes, run

from graphkiln import ops, passes
from graphkiln.base.dtypes import F64

LAYOUTS = [passes.propagate_layouts]
X = normal(2, 4, 5, 6)


def convolve(x, channels):
    """With channels first, as front ends give them."""
    weights = ops.constant(normal(channels, 1, 1, x.shape[1]))
    return ops.move_axis(ops.conv(ops.move_axis(x, 1, -1), weights, [ops.Window(1)] * 2), -1, 1)


@pytest.mark.parametrize(
    "between",
    [
        lambda y: ops.maximum(y + ops.constant(normal(3, 1, 1)), 0),
        lambda y: ops.cast(ops.exp(ops.cast(y, F64)), y.dtype),
        lambda y: ops.concat([y, ops.tanh(y)], 1),
        lambda y: y * ops.mean(y, [2, 3]),
    ],
)
def test_the_transposes_between_two_convolutions_cancel(between):
    graph = run(LAYOUTS, lambda x: convolve(between(convolve(x, 3)), 7), X)
    assert not isinstance(nodes(graph, ops.Conv)[1].inputs[0].op, ops.View)


def test_axes_are_renumbered():
    graph = run(LAYOUTS, lambda x: ops.reduce("max", ops.concat([y := convolve(x, 3), -y], 1), [2]), X)
    assert [node.op for node in nodes(graph, ops.Concat | ops.Reduce)] == [ops.Concat(3), ops.Reduce("max", (1,))]


def test_symbolic_sizes_keep_their_order():
    graph = run(LAYOUTS, lambda x: ops.exp(convolve(x, 3)), X, shapes=[("n", 4, "h", "w")])
    assert isinstance(ops.source_of(graph.outputs[0]).node.inputs[0].op, ops.Conv)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: ops.exp(ops.transpose(x, [1, 0])), id="an input"),
        pytest.param(lambda x: ops.exp(ops.narrow(ops.sin(x), 1, 1, 2)), id="a slice"),
        pytest.param(lambda x: ops.copy(ops.transpose(ops.sin(x), [1, 0])), id="a copy"),
        pytest.param(lambda x: x + ops.transpose(ops.constant(np.ones((4, 3), np.float32)), [1, 0]), id="a constant"),
    ],
)
def test_other_views_stay(function):
    assert leaves_alone(passes.propagate_layouts, function, normal(3, 4))
