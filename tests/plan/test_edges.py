"""Measures, collectives and the commit keep their places in every order and on any streams."""

from dataclasses import replace
from itertools import pairwise

import pytest
from random_programs import buffers, ends, launch

from graphkiln.kernel import Builder
from graphkiln.plan import Buffer, Kernel, Options, Program, make_plan, prepare
from graphkiln.plan.checker import UnsafePlanError, check_plan
from graphkiln.plan.variables import when_written

X, Y = ends()
A, B, C, D = buffers("a b c d")


def task(reads, writes, role="compute", fails=False):
    k = Builder("kernel")
    if fails:
        k.require(k.value(False), "bad data")
    return replace(launch(reads, writes), kernel=Kernel(k.finish(), 1, 0, "none"), role=role)


def planned(*tasks):
    commit = replace(task([], buffers("commit"), "commit"), writes=())
    return make_plan(prepare(Program(tasks), None, lambda: commit), Options(streams=4, priority="memory"))


def assert_in_order(plan, *names):
    numbers = {each.work.group: n for n, each in enumerate(plan.program.tasks)}
    assert all(plan.streams.precedes(numbers[a], numbers[b]) for a, b in pairwise(names))


def towers(*roles):
    """Four launches that share no buffer but the input, and one that reads all their results."""
    return planned(*(task([X], [b], role) for b, role in zip((A, B, C, D), roles)), task([A, B, C, D], [Y]))


def test_nothing_crosses_a_measure():
    plan = towers("compute", "measure", "compute", "compute")
    assert_in_order(plan, "a", "b", "c")
    assert_in_order(plan, "b", "d")
    assert plan.streams.count == 2


def test_collectives_keep_their_order_and_hold_up_nothing_else():
    plan = towers("collective", "compute", "collective", "collective")
    assert_in_order(plan, "a", "c", "d")
    assert plan.streams.count == 2


def test_variables_are_written_after_a_commit_that_follows_all_that_can_fail():
    variable = Buffer("v", 64, "variable")
    plan = planned(task([X], [A]), task([A], [variable]), task([X], [B], fails=True), task([X], [Y]))
    assert_in_order(plan, "b", "commit", "a")
    assert_in_order(plan, "y", "commit")
    assert when_written(plan.program) == "committed"
    assert when_written(replace(plan.program, edges=frozenset())) == "freely"


def test_the_checker_rejects_an_edge_that_no_wait_keeps():
    plan = towers(*["compute"] * 4)
    for edge in ((0, 1), (4, 0)):
        with pytest.raises(UnsafePlanError, match="does not wait"):
            check_plan(replace(plan, program=replace(plan.program, edges=frozenset([edge]))))
