"""Small models with variables, for the tests of checkpoints and ranks."""

from functools import cache

import numpy as np
from oracle import graph_of, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.graph import label_new_nodes
from graphkiln.ops.control.variables import State

FIRST = {"w": normal(6, 20), "b": normal(20), "table": normal(5, 20)}


@cache
def regression(rows, parallel=False, **options):
    """One step of gradient descent with momentum on y = x w + b + table[index]. It gives the loss."""
    state = State()

    def step(x, index, y):
        w, b, table = (state.declare(name, first) for name, first in FIRST.items())
        rate = state.declare("optimizer.lr", np.array(0.1, np.float32), auxiliary=True)
        error = ops.matmul(x, w) + b + ops.take(table, index, 0) - y
        loss = ops.mean(ops.reshape(error * error, (-1,)), [0])
        label_new_nodes([loss], "loss")
        slope = error * (2 / (rows * 20))
        # The gradient of w is a transposing view.
        dw = ops.transpose(ops.matmul(ops.transpose(slope, (1, 0)), x), (1, 0))
        gradients = [ops.reshape(loss, ()), ops.reshape(ops.mean(slope, [0]) * rows, (20,)), dw]
        label_new_nodes(gradients, "gradient")
        loss, *gradients = ops.all_reduce(gradients, bucket_bytes=parallel) if parallel else gradients
        for name, gradient in zip("bw", gradients):
            zeros = np.broadcast_to(np.float32(0), FIRST[name].shape)
            velocity = state.declare(f"optimizer.momentum.{name}", zeros, auxiliary=True) * 0.9 + gradient
            state[f"optimizer.momentum.{name}"], state[name] = velocity, state[name] - rate * velocity
        return loss

    return gk.compile(state.close(graph_of(step, batch(0, rows))), checked=True, **options)


def batch(seed, rows=8):
    return [normal(rows, 6, seed=seed), (np.arange(rows) * 3 + seed) % 5, normal(rows, 20, seed=seed)]


def holding(variables):
    """A model that just keeps these variables."""
    state = State()
    for name, first in variables.items():
        state.declare(name, first)
    return gk.compile(state.close(graph_of(lambda x: x + 1, [np.zeros(1, np.float32)])))


def assert_same(actual, expected):
    def bits(variables):
        return {name: (x.dtype, x.shape, x.tobytes()) for name, x in variables.items()}

    assert bits(actual) == bits(expected)
