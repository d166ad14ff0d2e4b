"""`set_input_layouts` marks inputs, and reads a strided one through symbols for its strides."""

import pytest
from oracle import graph_of, normal
from passes.structure import nodes, run

import graphkiln as gk
from graphkiln import ops, passes
from graphkiln import symbolic as sym
from graphkiln.format import abi

ARRAYS = normal(3, 4), normal(3, 4, seed=1)


def test_a_strided_input_is_a_view_with_symbolic_strides():
    graph = passes.set_input_layouts(graph_of(lambda x, y: x - y, ARRAYS), ["x0"], [])
    (view,), (_, origin, strides) = nodes(graph, ops.View), abi.stride_symbols("x0", 2)
    assert graph.inputs[0].op.layout == "strided" != graph.inputs[1].op.layout
    assert view.inputs == graph.inputs[:1] and graph.outputs[0].node.inputs == (view.outputs[0], graph.inputs[1])
    row, column = (axis.name for axis in ops.axes_of((3, 4)))
    sizes = {origin.name: 100, strides[0].name: -1, strides[1].name: 7, row: 2, column: 3}
    assert sym.evaluate(view.op.offset, sizes) == 100 - 2 + 21


def test_a_mapped_input_is_only_marked():
    graph = run([lambda graph: passes.set_input_layouts(graph, [], ["x1"])], lambda x, y: x - y, *ARRAYS)
    assert graph.inputs[1].op.layout == "mapped" and graph.outputs[0].node.inputs == graph.inputs


@pytest.mark.parametrize(
    ("strided", "mapped", "words"), [(["x"], [], "not an input"), (["x0"], ["x0"], "both"), ("x0", [], "a list")]
)
def test_wrong_names_are_refused(strided, mapped, words):
    with pytest.raises(gk.OptionError, match=words):
        passes.set_input_layouts(graph_of(lambda x, y: x - y, ARRAYS), strided, mapped)
