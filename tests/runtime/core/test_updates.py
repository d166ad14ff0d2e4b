"""Outputs at the address of an input, and inputs that are read where they lie."""

import array

import numpy as np
import pytest
from oracle import assert_close, graph_of, normal
from serving_models import PATIENCE
from small_models import compiled, pair

import graphkiln as gk
from graphkiln import ops


def _turn(x):
    return ops.transpose(x, (1, 0))


def _rows(x):
    return ops.reduce("add", x, [1], keepdims=True)


CASES = {
    "elementwise": lambda a, b: (a + b, a * b),
    "swapped": lambda a, b: (b, a),
    "crossed": lambda a, b: (b + 1, a * 2),
    "unchanged": lambda a, b: (a, b),
    "repeated": lambda a, b: (a + b, a + b),
    "transposed": lambda a, b: (_turn(a) + 1, _turn(b) + a),
    "reduced": lambda a, b: (a - _rows(a), b - _turn(_rows(b + a))),
    "chained": lambda a, b: (y := a + b, ops.matmul(y, b) + a),
    "long": lambda a, b: (ops.matmul(ops.matmul(ops.matmul(b, b), b), b) + a, ops.matmul(ops.matmul(a, a), b)),
    "read later": lambda a, b: (a + 1, b + 1, ops.matmul(a, b)),
    "looped": lambda a, b: ops.loop(
        ops.full((), True, (a > 0).dtype), lambda x, y: (ops.full((), False, (x > 0).dtype), y + 1, _turn(x)), [a, b]
    ),
}
PAIRS = {"x0": "y0", "x1": "y1"}


@pytest.mark.parametrize("options", [{"streams": 3}, {"borrow_outputs": True}], ids=["streams", "borrow"])
@pytest.mark.parametrize("name", CASES)
def test_pairs_give_the_same_results_in_place_and_apart(name, options):
    feed = [normal(150, 150), normal(150, 150, seed=1)]
    graph = graph_of(CASES[name], feed)
    expected = ops.evaluate(graph, feed)
    with gk.Executor(gk.compile(graph, in_place=PAIRS, **options), 3) as executor:
        a, b = (x.copy() for x in feed)
        apart = executor.run([a, b])
        assert np.array_equal([a, b], feed)
        together = executor.run([a, b], out={"y0": a, "y1": b})
    assert together["y0"] is a and together["y1"] is b
    for results in (apart, together):
        for actual, wanted in zip(results.values(), expected, strict=True):
            assert_close(actual, np.asarray(wanted))


def test_an_elementwise_update_needs_no_arena():
    model = gk.compile(graph_of(lambda a, b: a + b, [normal(999)] * 2), in_place={"x0": "y0"})
    assert model.memory.arena_bytes == 0


def test_any_other_overlap_is_refused():
    executor = gk.Executor(gk.compile(pair(), in_place={"a": "total"}))
    memory, spare = np.zeros(17, np.float32), np.zeros(8, np.float32)
    a, b = memory[:8], memory[9:]
    for feed, out in [
        ([a, b], {"total": b}),
        ([a, b], {"gap": a}),
        ([a, a], {"total": a}),
        ([a, b], {"total": memory[1:9]}),
        ([a, b], {"total": a, "gap": a}),
        ([a, b], {"total": spare, "gap": spare}),
    ]:
        with pytest.raises(gk.InputError, match="overlaps"):
            executor.run(feed, out=out)
    with pytest.raises(gk.InputError, match="too small"):
        executor.run([a, b], out={"gap": spare[:7]})


@pytest.mark.parametrize("pairs", [{"c": "total"}, {"a": "sum"}, {"a": "gap", "b": "gap"}, ["a"]])
def test_a_bad_pair_is_refused(pairs):
    with pytest.raises(gk.OptionError, match="in_place="):
        gk.compile(pair(), in_place=pairs)


class Tensor:
    """Offers DLPack and nothing else."""

    def __init__(self, memory):
        self.__dlpack__, self.__dlpack_device__ = memory.__dlpack__, memory.__dlpack_device__


@pytest.mark.parametrize(
    "wrap", [lambda m: Tensor(np.asarray(m)), memoryview, lambda m: m], ids=["dlpack", "view", "array"]
)
def test_foreign_inputs_are_read_without_a_copy(wrap):
    memory, gate = array.array("f", [0] * 4), gk.Event()
    executor = gk.Executor(compiled(pair))
    executor.stream.wait(gate)
    future = executor.submit([wrap(memory), [1, 1, 1, 1]])
    memory[2] = 5
    gate.set()
    assert future.result(PATIENCE)["total"].tolist() == [1, 1, 6, 1]
