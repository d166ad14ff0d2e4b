"""What the passes do together, seen in the kernels of compiled models. tests/passes has each pass by itself."""

import numpy as np
import pytest
from oracle import check, graph_of, kinds, normal, steps
from small_models import parse

import graphkiln as gk
from graphkiln import ops, passes
from graphkiln.graph import print_graph
from graphkiln.ops import Window


def test_constants_shape_arithmetic_and_duplicates_vanish():
    def function(x):
        rows = ops.take(ops.sizes(x.shape), ops.constant([0]), 0) * 2
        shape = ops.sizes_of(ops.concat([rows, ops.constant([-1])], 0))
        return ops.reshape(ops.exp(x) * ops.sqrt(ops.lift(1.0)) + ops.exp(x), shape)

    assert kinds(check(function, normal(3, 4), shapes=[("n", 4)])) == ["exp add"]
    assert print_graph(passes.simplify(graph_of(function, [normal(3, 4)]))).count("= exp(") == 1


def block(x, seed):
    """Convolution, bias and batch norm, with channels first as front ends give them."""
    y = ops.conv(ops.move_axis(x, 1, -1), ops.constant(normal(9, 1, 1, x.shape[1], seed=seed)), [Window(1)] * 2)
    bias, *statistics = (ops.constant(np.abs(normal(9, 1, 1, seed=seed + n)) + 0.1) for n in range(5))
    return ops.batch_norm(ops.move_axis(y, -1, 1) + bias, *statistics, 1e-5)


def test_batch_norm_folds_and_no_layout_changes_inside_a_network():
    def network(x):
        y = ops.maximum(block(x, 0), 0)
        return ops.mean(block(ops.concat([block(y, 10) + y, y], 1), 20), [2, 3])

    assert kinds(check(network, normal(1, 3, 5, 6))) == ["conv add max", "conv add", "concat", "conv add", "sum div"]


def test_heads_are_split_and_merged_in_the_addressing_of_attention():
    def layer(x):
        joined = ops.split(ops.matmul(x, ops.constant(normal(24, 72) / 5)), 2, [24] * 3)
        q, k, v = (ops.reshape(ops.move_axis(ops.reshape(y, [2, 7, 3, 8]), 2, 1), [6, 7, 8]) for y in joined)
        scores = ops.reshape(ops.matmul(q, ops.move_axis(k, 1, 2)) / 3, [2, 3, 7, 7]) + ops.constant(normal(2, 1, 1, 7))
        mixed = ops.reshape(ops.matmul(ops.softmax(ops.reshape(scores, [6, 7, 7])), v), [2, 3, 7, 8])
        return ops.matmul(ops.reshape(ops.move_axis(mixed, 1, 2), [2, 7, 24]), ops.constant(normal(24, 24)))

    assert kinds(check(layer, normal(2, 7, 24))) == ["matmul", "attention", "matmul"]


@pytest.mark.slow
def test_a_chain_of_scales_longer_than_pythons_stack():
    def function(x):
        for _ in range(1200):
            x = x * 1.0001
        return x

    check(function, normal(5), checked=False)


def test_every_source_node_that_works_is_named_by_its_kernel():
    text = """g (float[8, 16] x) => (float[8, 16] y) {
        [query] q = MatMul(x, a) [key] k = MatMul(x, b) [value] v = MatMul(x, c)
        [turn] t = Transpose(k) [scores] s = MatMul(q, t) [soft] p = Softmax(s) [mix] y = MatMul(p, v)
    }"""
    model = gk.compile(parse(text, **{name: normal(16, 16, seed=n) for n, name in enumerate("abc")}))
    named = [{*step.nodes, *step.absorbed} for step in steps(model)]
    assert named == [{"query", "key", "value"}, {"scores", "soft", "mix"}]


def test_a_node_with_a_kernel_is_not_named_by_the_kernel_before_it():
    text = "g (float[1, 8, 5, 5] x) => (float[1, 8, 5, 5] y) { [one] a = Conv(x, w) [two] y = Conv(a, w) }"
    assert not any(step.absorbed for step in steps(gk.compile(parse(text, w=normal(8, 8, 1, 1)))))
