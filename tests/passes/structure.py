"""Running a pass on a small graph, and reading what it made. Nothing is compiled."""

from collections import Counter

import numpy as np
from oracle import assert_close, graph_of

from graphkiln import ops, passes
from graphkiln.graph import Parameter, verify


def run(steps, function, *arrays, shapes=None, tolerance=2e-5):
    """The graph of a function after these passes. It is valid, and gives on the NumPy evaluator what it gave before."""
    before = after = graph_of(function, arrays, shapes)
    for step in steps:
        verify(after := step(after))
    for actual, expected in zip(ops.evaluate(after, arrays), ops.evaluate(before, arrays), strict=True):
        assert_close(np.asarray(actual), np.asarray(expected), tolerance)
    return after


def nodes(graph, kind=object):
    """Those of a graph and of its regions whose operator is of this class."""
    inner = [node for outer in graph.nodes for region in outer.op.regions for node in nodes(region, kind)]
    return [node for node in graph.nodes if isinstance(node.op, kind)] + inner


def work(graph):
    """How often each operator stands in a graph, but for inputs, constants and views."""
    return Counter(
        node.op.label for node in nodes(graph) if not isinstance(node.op, Parameter | ops.Constant | ops.View)
    )


def leaves_alone(step, function, *arrays, shapes=None):
    """Whether a pass changes nothing in the simplified graph of a function."""
    before = passes.simplify(graph_of(function, arrays, shapes))
    return [(node.op, node.inputs) for node in step(before).nodes] == [(node.op, node.inputs) for node in before.nodes]
