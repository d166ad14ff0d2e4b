"""Variables are updated where they lie, and still mean what the graph says."""

import numpy as np
import pytest
from oracle import assert_close, graph_of, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.ops.control.variables import State


def compare(step, firsts, feeds, **options):
    state = State()
    for name, first in firsts.items():
        state.declare(name, first)
    graph = state.close(graph_of(lambda *inputs: step(state, *inputs), feeds[0]))
    model, variables = gk.compile(graph, checked=True, **options), dict(firsts)
    with gk.Executor(model, threads=2) as executor:
        for feed in feeds:
            for actual, expected in zip(executor.run(feed).values(), ops.evaluate(graph, feed, variables)):
                assert_close(actual, expected)
        for name, value in executor.variables.items():
            assert_close(value, variables[name])
    return model


def test_an_update_waits_for_the_readers_of_the_old_value_and_copies_nothing():
    def step(state, x):
        old = state["w"]
        state["m"] = 0.9 * state["m"] + x
        state["w"] = old - state["m"]
        state["y"] = ops.matmul(ops.tanh(ops.matmul(x, x)), old)
        return ops.exp(x)

    model = compare(step, {name: normal(40, 40, seed=n) for n, name in enumerate("wmy")}, [[normal(40, 40)]] * 3)
    assert model.memory.arena_bytes <= 3 * 40 * 48 * 4


def test_bad_input_changes_no_variable():
    state = State()
    total = state.declare("total", np.ones(4, np.float32))

    def step(x, index):
        state["total"] = total + x
        return ops.take(x * 2, index, 0)

    x = normal(4)
    with gk.Executor(gk.compile(state.close(graph_of(step, [x, np.array([0])])))) as executor:
        with pytest.raises(gk.RunError, match="out of range"):
            executor.run([x, [9]])
        assert executor.variables["total"].tolist() == [1] * 4


@pytest.mark.parametrize("seed", range(25))
def test_random_updates(seed):
    random, names = np.random.default_rng(seed), "abcd"
    functions = [
        lambda x, y: x,
        lambda x, y: ops.transpose(x, (1, 0)),
        lambda x, y: x * 0.5 + y,
        lambda x, y: ops.tanh(ops.transpose(x, (1, 0)) - y),
        lambda x, y: ops.matmul(x, y) * 0.1,
        lambda x, y: x - ops.mean(y, [0]),
        lambda x, y: ops.branch(ops.reduce("add", x) > 0, [lambda p, q: [p], lambda p, q: [p - q]], [x, y])[0],
    ]

    def step(state, x):
        values = [x, *(state[name] for name in names)]
        for _ in range(6):
            values.append(random.choice(functions)(*random.choice(values, 2)))
        for name in random.permutation(list(names))[:3]:
            state[name] = random.choice(values)
        return values[-1], random.choice(values)

    firsts = {name: normal(9, 9, seed=n) for n, name in enumerate(names, 1)}
    compare(step, firsts, [[normal(9, 9, seed=n)] for n in range(3)], streams=1 + seed % 3)
