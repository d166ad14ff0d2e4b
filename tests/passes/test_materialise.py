"""`materialise_views` copies a view only where memory is needed."""

import numpy as np
import pytest
from oracle import normal
from passes.structure import leaves_alone, nodes, run, work

from graphkiln import ops, passes

MATERIALISE = [passes.materialise_views]


def turned(x):
    return ops.transpose(x, [1, 0])


@pytest.mark.parametrize(
    ("function", "copies"),
    [
        pytest.param(lambda x: x, 1, id="an input"),
        pytest.param(lambda x: ops.constant(normal(3)), 1, id="a constant"),
        pytest.param(lambda x: turned(ops.exp(x)), 1, id="a transpose"),
        pytest.param(lambda x: [y := ops.exp(x), ops.reshape(y, [12])], 1, id="one value twice"),
        pytest.param(lambda x: ops.reshape(ops.exp(x), [12]), 0, id="a reshape"),
    ],
)
def test_each_output_has_storage_of_its_own(function, copies):
    assert work(run(MATERIALISE, function, normal(3, 4)))["copy"] == copies


def test_a_view_that_a_kernel_can_read_through_stays():
    assert leaves_alone(passes.materialise_views, lambda x: ops.exp(turned(ops.sin(x))), normal(3, 4))


def test_a_region_takes_and_gives_memory():
    def function(index, x):
        return ops.branch(index, [lambda y: [y], lambda y: [-y]], [turned(x)])

    (branch,) = nodes(run(MATERIALISE, function, np.array(0), normal(3, 4)), ops.Branch)
    assert branch.inputs[1].op.label == "copy"
    assert [work(arm) for arm in branch.op.regions] == [{"copy": 1}, {"neg": 1}]


def test_a_constant_gives_way_to_the_part_of_it_that_is_seen():
    graph = run(MATERIALISE, lambda x: x + ops.narrow(turned(ops.constant(normal(40, 30))), 0, 1, 3), normal(3, 40))
    assert [node.outputs[0].shape for node in nodes(graph, ops.Constant | ops.View)] == [(3, 40)]


def test_a_constant_that_is_seen_in_two_ways_is_stored_once():
    def function(x):
        return (x + (table := ops.constant(normal(40, 40)))) * turned(table)

    assert len(nodes(run(MATERIALISE, function, normal(40, 40)), ops.Constant)) == 1
