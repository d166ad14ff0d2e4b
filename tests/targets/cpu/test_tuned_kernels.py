"""GEMM, convolution, pooling and attention against the evaluator, on awkward sizes."""

import numpy as np
import pytest
from oracle import both_widths, check, graph_of, kinds, normal, steps

import graphkiln as gk
from graphkiln import ops
from graphkiln.ops import Window


@both_widths
@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(0, 3, 5), (3, 0, 5), (3, 5, 0), (1, 1, 1), (1, 67, 131), (7, 13, 17), (13, 5, 65), (97, 31, 25)]
)
def test_matmul_with_an_epilogue(target, checked, m, k, n):
    weights, bias = ops.constant(normal(k, n)), ops.constant(normal(n))

    def layer(x, residual):
        return ops.maximum(ops.matmul(x, weights) + bias, 0) + residual

    assert len(steps(check(layer, normal(m, k), normal(m, n, seed=1), target=target, checked=checked))) <= 1


@both_widths
@pytest.mark.parametrize(
    ("a", "b"), [((2, 3, 5, 7), (2, 3, 7, 9)), ((2, 1, 5, 7), (3, 7, 33)), ((3, 4, 11), (11,)), ((11,), (2, 11, 3))]
)
def test_batched_matmul(target, a, b):
    check(ops.matmul, normal(*a), normal(*b), target=target)


def test_matmul_larger_than_the_cache():
    check(lambda x: ops.matmul(x, ops.constant(normal(1100, 250))), normal(301, 1100))


def test_matmul_of_transposed_operands():
    check(lambda a, b: ops.matmul(ops.transpose(a, [1, 0]), ops.transpose(b, [1, 0])), normal(19, 23), normal(29, 19))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32])
def test_matmul_and_windows_of_other_types(dtype):
    def network(x, w):
        pooled = ops.pool("max", ops.conv(x, w, [Window(3, before=1)], 2), [Window(2, 2, after=1)])
        return ops.matmul(pooled, ops.move_axis(pooled, 1, 2))

    check(network, (2 * normal(2, 9, 4)).astype(dtype), (2 * normal(6, 3, 2)).astype(dtype), tolerance=2e-3)


@both_widths
def test_matmul_of_any_size(target):
    feeds = [(normal(m, k), normal(k, n)) for m, k, n in [(5, 3, 2), (1, 1, 1), (0, 4, 3), (4, 0, 3), (59, 37, 101)]]
    check(ops.matmul, *feeds[0], shapes=[("m", "k"), ("k", "n")], also=feeds[1:], target=target)


CONVOLUTIONS = {
    "pointwise": ((2, 5, 7, 9), 19, [Window(1), Window(1)], 1),
    "strided": ((1, 11, 13, 5), 33, [Window(3, 2, 1, 1, 1), Window(3, 2, 1, 0, 1)], 1),
    "dilated": ((1, 9, 9, 6), 7, [Window(2, 1, 3, 2, 0), Window(3, 1, 2, 2, 2)], 1),
    "grouped": ((2, 6, 7, 12), 15, [Window(3, 1, 1, 1, 1), Window(2)], 3),
    "1-D": ((2, 37, 5), 9, [Window(5, 2, 1, 2, 2)], 1),
    "3-D": ((1, 4, 5, 6, 3), 5, [Window(2), Window(3, 1, 1, 1, 1), Window(3, 2)], 1),
    "depthwise": ((2, 9, 35, 19), 19, [Window(3, 1, 1, 1, 1), Window(3, 1, 1, 1, 1)], 19),
    "depthwise strided": ((1, 7, 18, 33), 33, [Window(5, 2, 2, 4, 3), Window(5, 2, 1, 2, 1)], 33),
    "depthwise doubled": ((1, 5, 5, 3), 6, [Window(3), Window(3, 1, 1, 4, 4)], 3),
    "depthwise long": ((1, 601, 9), 9, [Window(7, 1, 1, 3, 3)], 9),
    "winograd 4": ((2, 13, 18, 67), 73, [Window(3, 1, 1, 1, 1), Window(3, 1, 1, 0, 2)], 1),
    "winograd 2": ((1, 7, 8, 200), 136, [Window(3, 1, 1, 1, 1), Window(3, 1, 1, 1, 1)], 1),
}


@both_widths
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(target, name):
    shape, outputs, windows, groups = CONVOLUTIONS[name]
    weights = ops.constant(normal(outputs, *(w.size for w in windows), shape[-1] // groups))

    def layer(x):
        return ops.maximum(ops.conv(x, weights, windows, groups) + ops.constant(normal(outputs)), 0)

    model = check(layer, normal(*shape), target=target)
    assert kinds(model)[-1].endswith("add max")
    assert ("winograd_product" in kinds(model)) == name.startswith("winograd")


@pytest.mark.parametrize("name", ["strided", "depthwise", "depthwise strided", "winograd 4"])
def test_convolution_of_any_size(name):
    shape, outputs, windows, groups = CONVOLUTIONS[name]
    weights, channels = ops.constant(normal(outputs, *(w.size for w in windows), shape[-1] // groups)), shape[-1]
    others = [(normal(*sizes, channels),) for sizes in [(0, 5, 5), (1, 3, 3), (3, 4, 21)]]
    check(
        lambda x: ops.conv(x, weights, windows, groups), normal(*shape), shapes=[("n", "h", "w", channels)], also=others
    )


@both_widths
@pytest.mark.parametrize("channels", [3, 21])
def test_convolution_of_planes_with_weights_given_at_run_time(target, channels):
    def layer(x, w):
        windows = [Window(3, 2, 1, 1, 1)] * 2
        return ops.move_axis(ops.conv(ops.move_axis(x, 1, -1), ops.move_axis(w, 1, -1), windows), -1, 1)

    check(layer, normal(2, channels, 17, 19), normal(10, channels, 3, 3), target=target)


@both_widths
@pytest.mark.parametrize("combiner", ["max", "add"])
@pytest.mark.parametrize("windows", [[Window(3, 2, 1, 1, 1)] * 2, [Window(2, 1, 2), Window(70, 3, 1, 2, 0)]])
def test_pooling(target, combiner, windows):
    x = normal(2, 7, 73, 11) - 3
    x[0, 3, 4, 5] = np.nan
    check(lambda x: ops.pool(combiner, x, windows), x, target=target)


def attend(q, k, v, *bias):
    scores = ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.25
    return ops.matmul(ops.softmax(sum(bias, scores)), v)


@both_widths
@pytest.mark.parametrize(("s", "t", "d", "e"), [(1, 2, 1, 2), (17, 97, 13, 7), (65, 5, 32, 33), (131, 211, 8, 16)])
def test_attention_never_stores_its_scores(target, s, t, d, e):
    model = check(attend, normal(2, 3, s, d), normal(2, 3, t, d, seed=1), normal(2, 3, t, e, seed=2), target=target)
    assert kinds(model) == ["attention"]
    assert model.memory.arena_bytes == 0


@both_widths
@pytest.mark.parametrize("shape", [(2, 1, 1, 101), (19, 101), (2, 3, 19, 1)])
def test_attention_keeps_masks_and_nan(target, shape):
    bias = np.where(normal(*shape) > -0.5, normal(*shape, seed=3), -np.inf).astype(np.float32)
    bias.reshape(-1, shape[-1])[0, :99] = -np.inf
    q = normal(2, 3, 19, 8)
    q[1, 1, 1, 1] = np.nan
    model = check(attend, q, normal(2, 3, 101, 8), normal(2, 3, 101, 8, seed=2), bias, target=target)
    assert kinds(model)[-1] == "attention"


def test_attention_with_a_constant_boolean_mask_and_a_guard_for_empty_rows():
    def causal(q, k, v):
        scores = ops.where(ops.constant(np.tri(21, 21, -1, bool)), ops.matmul(q, ops.move_axis(k, -1, -2)), -np.inf)
        weights = ops.softmax(scores)
        return ops.matmul(ops.where(ops.is_nan(weights), 0, weights), v)

    assert kinds(check(causal, *(normal(2, 21, 8, seed=n) for n in range(3)))) == ["attention"]


@both_widths
def test_attention_of_any_size(target):
    sizes = [(2, 7, 9), (1, 1, 1), (1, 3, 0), (3, 70, 200)]
    feeds = [(normal(b, s, 12), normal(b, t, 12, seed=1), normal(b, t, 5), normal(b, s, t)) for b, s, t in sizes]
    shapes = [("b", "s", 12), ("b", "t", 12), ("b", "t", 5), ("b", "s", "t")]
    check(attend, *feeds[0], shapes=shapes, also=feeds[1:], target=target)


def test_equal_layers_are_compiled_once():
    def layers(count):
        def network(x):
            for n in range(count):
                x = ops.tanh(ops.matmul(x, ops.constant(normal(48, 48, seed=n))))
            return x

        return len(gk.compile(graph_of(network, [normal(20, 48)]))._package.images[0].code)

    assert layers(11) - layers(1) < 10 * 200


def test_the_wide_target_assembles_on_any_host():
    def network(x):
        y = ops.conv(x, ops.constant(normal(64, 3, 3, 64)), [Window(3)] * 2)
        return ops.layer_norm(attend(y, y, y), [-1], 1e-5)

    model = gk.compile(graph_of(network, [normal(1, 14, 14, 64)]), target="x86-64-v4")
    assert "avx512f" in model._package.description.variants[0].features
    assert any("x 64 register tiles" in step.strategy for step in steps(model))


@pytest.mark.parametrize("window", [Window(1280, 1280, 1, 0, 1273), Window(41, 2, 3, 60, 70), Window(9, 1, 1, 20, 0)])
def test_a_pool_far_larger_than_its_input(window):
    x = normal(2, 7, 3)
    model = check(lambda x: ops.pool("add", x, [window]), x)
    expected = ops.Pool("add", (window,)).evaluate({}, x)
    np.testing.assert_allclose(model.run([x])["y0"], expected, atol=1e-6)
    assert kinds(model) == ["pool"]
