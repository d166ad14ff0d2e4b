"""`widen_halves` computes in float32, and makes a 16-bit float only where one must be stored."""

import ml_dtypes
import numpy as np
import pytest
from oracle import normal
from passes.structure import leaves_alone, nodes, run, work

from graphkiln import ops, passes
from graphkiln.base.dtypes import F16, F32, U16

WIDEN = [passes.widen_halves, passes.simplify]
HALVES = normal(3, 4).astype(np.float16)


def narrow(graph):
    """The operators that give a 16-bit float."""
    computed = (node for node in nodes(graph) if node.inputs and not isinstance(node.op, ops.View))
    return [type(node.op) for node in computed if node.outputs[0].dtype.is_half]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_only_the_output_is_narrow(dtype):
    graph = run(WIDEN, lambda x: ops.reduce("add", ops.exp(ops.transpose(x * x, [1, 0])), [0]), HALVES.astype(dtype))
    assert narrow(graph) == [ops.Cast] and graph.outputs[0].dtype.numpy == dtype


def test_a_rounding_that_the_model_asks_for_stays():
    graph = run(WIDEN, lambda x: ops.cast(ops.convert(x * x, F16), F32) + 1, normal(3, 4))
    assert narrow(graph) == [ops.Round]


def test_bits_are_read_from_the_narrow_value():
    graph = run(WIDEN, lambda x: ops.bitcast(x * x, U16), HALVES)
    assert graph.outputs[0].node.inputs[0].dtype is F16 and narrow(graph) == [ops.Cast]


def test_a_loop_carries_float32():
    def function(x):
        return ops.loop(ops.constant(True), lambda n, y: [n < 2, n + 1, y * y], [ops.constant(0), x])[1]

    graph = run(WIDEN, function, HALVES)
    (loop,) = nodes(graph, ops.Loop)
    assert loop.outputs[1].dtype is F32 and narrow(graph) == [ops.Cast]


def test_elements_that_are_only_moved_stay_narrow():
    assert work(run(WIDEN, lambda x: ops.concat([x, x], 0), HALVES)) == {"concat": 1}


@pytest.mark.parametrize(("size", "stored"), [(8, F32), (5000, F16)])
def test_only_a_small_constant_is_stored_wide(size, stored):
    graph = run(WIDEN, lambda x: x * ops.constant(normal(size).astype(np.float16)), normal(size).astype(np.float16))
    assert [node.outputs[0].dtype for node in nodes(graph, ops.Constant)] == [stored]


def test_a_graph_without_halves_is_left():
    assert leaves_alone(passes.widen_halves, lambda x: ops.exp(x * x), normal(3))
