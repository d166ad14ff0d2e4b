"""`simplify` removes what does nothing, for every value, and only that."""

import numpy as np
import pytest
from oracle import normal
from passes.structure import nodes, run, work

from graphkiln import ops, passes
from graphkiln import symbolic as sym

SIMPLIFY = [passes.simplify]
SPECIAL = np.array([0.0, -0.0, 1.5, np.inf, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: x * 1,
        lambda x: 1 * x,
        lambda x: x / 1,
        lambda x: x + -0.0,
        lambda x: ops.where(ops.constant(True), x, ops.sin(x)),
        lambda x: ops.where(ops.constant(False), ops.sin(x), x),
    ],
)
def test_an_idle_operator_goes(idle):
    assert work(run(SIMPLIFY, lambda x: idle(ops.exp(x)), SPECIAL)) == {"exp": 1}


@pytest.mark.parametrize(
    ("function", "label"),
    [(lambda x: x + 0.0, "add"), (lambda x: x * 0, "mul"), (lambda x: x - x, "sub"), (lambda x: 1 / x, "div")],
)
def test_an_operator_that_changes_a_special_value_stays(function, label):
    assert work(run(SIMPLIFY, function, SPECIAL)) == {label: 1}


def test_adding_zero_to_an_integer_and_negating_twice_go():
    assert work(run(SIMPLIFY, lambda x: ~~(x + 0 < 2), np.arange(4))) == {"lt": 1}


def test_duplicates_merge_through_equal_constants():
    def function(x):
        return [ops.exp(x * ops.constant(normal(4, seed=seed))) for seed in (0, 0, 1)]

    graph = run(SIMPLIFY, function, normal(4))
    assert work(graph) == {"mul": 2, "exp": 2}
    assert graph.outputs[0] is graph.outputs[1] is not graph.outputs[2]


def test_operands_in_another_order_or_of_another_zero_are_no_duplicates():
    graph = run(SIMPLIFY, lambda x, y: [x - y, y - x, x * 0.0, x * -0.0], normal(4), normal(4, seed=1))
    assert work(graph) == {"sub": 2, "mul": 2}


def test_what_repeats_along_an_axis_is_computed_once():
    def function(row, column):
        return ops.exp(ops.broadcast_to(row, (5, 3))), ops.broadcast_to(row, (5, 3)) + column

    graph = run(SIMPLIFY, function, normal(1, 3), normal(5, 1))
    shapes = {node.op.label: node.outputs[0].shape for node in nodes(graph, ops.Elementwise)}
    assert shapes == {"exp": (1, 3), "add": (5, 3)}


def long_enough(x):
    return ops.exp(ops.require(x, sym.at_most(2, x.shape[0]), "it is too short"))


def test_a_condition_becomes_one_check_of_the_graph():
    graph = run(SIMPLIFY, lambda x: long_enough(long_enough(x)), normal(3), shapes=[("n",)])
    assert work(graph) == {"exp": 2} and [check.problem for check in graph.checks] == ["it is too short"]


def test_a_condition_in_an_arm_is_asked_only_of_that_arm():
    def function(index, x):
        return ops.branch(index, [lambda y: [long_enough(y) * 1], lambda y: [-y]], [x])

    graph = run(SIMPLIFY, function, np.array(0), normal(3), shapes=[(), ("n",)])
    (branch,) = nodes(graph, ops.Branch)
    assert not graph.checks and [len(arm.checks) for arm in branch.op.regions] == [1, 0]
    assert work(branch.op.regions[0]) == {"exp": 1}


@pytest.mark.parametrize(("index", "kept"), [(0, "exp"), (-1, "sin")])
def test_a_branch_with_a_constant_index_becomes_its_arm(index, kept):
    arms = [lambda x: [ops.exp(x)], lambda x: [ops.sin(x)]]
    assert work(run(SIMPLIFY, lambda x: ops.branch(ops.lift(index), arms, [x])[0], normal(5))) == {kept: 1}
