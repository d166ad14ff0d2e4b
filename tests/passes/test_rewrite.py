"""`rewrite`, the traversal that every pass is written on."""

import numpy as np
import pytest
from oracle import graph_of, normal
from passes.structure import leaves_alone, work

from graphkiln import ops, passes
from graphkiln.graph import label_new_nodes


def sine_to_cosine(node, old):
    return ops.cos(node.inputs[0]) if node.op.label == "sin" else None


def test_a_rule_that_gives_nothing_changes_nothing():
    assert leaves_alone(lambda graph: passes.rewrite(graph, lambda node, old: None), ops.sin, normal(3))
    assert not leaves_alone(lambda graph: passes.rewrite(graph, sine_to_cosine), ops.sin, normal(3))


def test_a_rule_sees_each_node_once_with_its_operands_rewritten():
    seen = []

    def rule(node, old):
        if node.inputs:
            seen.append((node.op.label, node.inputs[0].op.label, old.inputs[0].op.label))
        return sine_to_cosine(node, old)

    passes.rewrite(graph_of(lambda x: (y := ops.sin(-x)) * y, [normal(3)]), rule)
    assert seen[1:] == [("sin", "neg", "neg"), ("mul", "cos", "sin")]


def test_it_reaches_into_regions():
    def function(index, x):
        return ops.branch(index, [lambda y: [ops.sin(y)], lambda y: [-y]], [ops.sin(x)])

    graph = passes.rewrite(graph_of(function, arrays := [np.array(0), normal(3)]), sine_to_cosine)
    assert work(graph) == {"cos": 2, "neg": 1, "branch": 1}
    np.testing.assert_allclose(ops.evaluate(graph, arrays)[0], np.cos(np.cos(arrays[1])), rtol=1e-6)


def test_constants_fold_on_the_way():
    def rule(node, old):
        return ops.constant(np.float32([0, 0, 0])) if node.op.label == "sin" else None

    graph = passes.rewrite(graph_of(lambda x: ops.exp(ops.sin(x)) + 2, [normal(3)]), rule)
    assert not work(graph) and ops.array_of(graph.outputs[0]).tolist() == [3, 3, 3]


def test_a_replacement_takes_the_name_of_its_node():
    graph = graph_of(ops.sin, [normal(3)])
    label_new_nodes(graph.outputs, "wave")
    assert passes.rewrite(graph, sine_to_cosine).outputs[0].node.origin == "wave"


def test_a_replacement_of_another_type_is_caught():
    with pytest.raises(AssertionError, match="changed the type"):
        passes.rewrite(graph_of(ops.sin, [normal(3)]), lambda node, old: ops.lift(1.0) if node.inputs else None)
