"""What joins a group, what stays out and why, and how each group is tiled."""

import numpy as np
import pytest
from oracle import both_widths, check, graph_of, kinds, normal, steps

import graphkiln as gk
from graphkiln import ops


def reasons(model):
    return " ".join(refusal.reason for step in steps(model) for refusal in step.refusals)


def rotary(x, cos):
    low, high = ops.split(x, -1, [20, 20])
    return x * cos + ops.concat([-high, low], -1) * (1 - cos)


def adam(weight, grad, mean):
    mean = 0.9 * mean + 0.1 * grad
    return weight - mean / (ops.sqrt(grad * grad) + 1), mean


def group_norm(x, gain):
    return ops.reshape(ops.layer_norm(ops.reshape(x, [2, 4, -1]), [2], 1e-5), x.shape) * gain


ONE_KERNEL = {
    "rotary": (rotary, [(3, 9, 40), (9, 40)]),
    "several outputs": (adam, [(1001,)] * 3),
    "group norm": (group_norm, [(2, 12, 5, 7), (12, 1, 1)]),
    "norm and its input": (lambda x, r: (y := x + r, ops.layer_norm(y, [1], 1e-5)), [(9, 37)] * 2),
    "siblings": (lambda x: (ops.exp(x), ops.tanh(x) + 1), [(9, 37)]),
    "sibling reductions": (lambda x: (ops.mean(x, [0]), ops.mean(x * x, [0])), [(37, 19)]),
    "gather": (lambda x, y: ops.take(x, ops.constant([3, 0, 0]), 0) + y, [(5, 19), (19,)]),
    "epilogue": (
        lambda a, b, c: (y := ops.matmul(a, ops.constant(normal(7, 9))) + b) * ops.sigmoid(y) * ops.exp(c),
        [(5, 7), (9,), (5, 1)],
    ),
}


@both_widths
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(target, name):
    function, shapes = ONE_KERNEL[name]
    model = check(function, *(normal(*shape, seed=n) for n, shape in enumerate(shapes)), target=target)
    assert len(steps(model)) == 1
    assert model.memory.arena_bytes == 0


def test_unfused_is_a_kernel_for_each_operator():
    assert kinds(check(lambda x: ops.exp(x) + 1, normal(9), fuse=False)) == ["exp", "add"]


def test_a_group_never_closes_a_cycle():
    def function(x):
        y = ops.exp(x)
        return y + ops.reduce("max", ops.matmul(y, ops.constant(normal(9, 9))), [1]) * x

    model = check(function, normal(9, 9))
    assert [kind.split()[0] for kind in kinds(model)] == ["exp", "matmul", "reduce_max"]
    assert "an earlier kernel needs it too" in reasons(model)


def test_a_product_is_not_said_to_be_an_epilogue():
    def function(x):
        a, b = (ops.matmul(x, ops.constant(normal(9, 9, seed=n))) for n in range(2))
        return ops.matmul(a + b, ops.constant(normal(9, 9)))

    assert [[refusal.reason for refusal in step.refusals] for step in steps(check(function, normal(9, 9)))] == [
        ["it is another kernel's epilogue"],
        ["it is a kernel with loops of its own"],
        [],
    ]


def test_costly_work_is_not_repeated():
    def function(x):
        y = ops.sin(x)
        return ops.narrow(y, 0, 0, 99_998) + ops.narrow(y, 0, 1, 99_998) + ops.narrow(y, 0, 2, 99_998)

    assert "recomputing it would cost" in reasons(check(function, normal(100_000)))


def test_a_row_too_long_for_the_cache_takes_two_kernels():
    assert "leave the cache" in reasons(check(lambda x: x - ops.mean(x), normal(1 << 20)))


@both_widths
@pytest.mark.parametrize(
    ("function", "shapes", "strategy"),
    [
        (lambda a, b: a + b, [(5, 7, 9), (5, 7, 9)], "flat"),
        (lambda a, b: a + b, [(41, 3), (3,)], "across short rows"),
        (lambda a, b: ops.tanh(a + b), [(4, 1, 35, 7), (1, 3, 1, 7)], "across short rows"),
        (lambda a, b: a * ops.sigmoid(b), [(19, 67), (19, 1)], "broadcast in the load"),
        (lambda a, b: a * ops.sigmoid(b), [(37, 67), (67,)], "expanded into a local tile"),
        (lambda a, b: ops.transpose(a, [1, 0]) + b, [(67, 131), (131, 67)], "transposed in registers"),
    ],
)
def test_strategy(target, function, shapes, strategy):
    (step,) = steps(check(function, *(normal(*shape) for shape in shapes), target=target))
    assert strategy in step.strategy


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axes"), [((10_000_000,), [0]), ((2_500_000, 4), [0]), ((2, 5_000_000), [1])])
@pytest.mark.parametrize("uniform", [True, False])
def test_a_mean_of_ten_million_values_is_accurate(shape, axes, uniform):
    x = np.full(shape, 0.1, np.float32) if uniform else np.random.default_rng(0).random(shape, np.float32)
    model = gk.compile(graph_of(lambda x: ops.mean(x, axes), [x]))
    one, many = (gk.Executor(model, threads).run([x])["y0"] for threads in (1, 3))
    np.testing.assert_allclose(one, x.mean(tuple(axes), np.float64, keepdims=True), rtol=1e-6)
    np.testing.assert_array_equal(one, many)
