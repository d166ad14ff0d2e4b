"""gk.Graph."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracle import assert_close, normal

import graphkiln as gk


def test_one_graph_compiles_under_different_options():
    def f(x, bias):
        rows = x.shape[0]
        return np.roll(x + bias, 1, 0)[1:].reshape(rows - 1, 2, 2) / rows + rows * x[-1, 0]

    g = gk.Graph()
    g.output("y", f(g.input("x", "float32", ("n", 4)), g.input("bias", np.float32, (4,))))
    x, bias, text = normal(5, 4), normal(4), str(g)
    for options, shape in [({}, ("n", 4)), ({"dims": {"n": 5}}, (5, 4)), ({"shapes": {"x": ("m", 4)}}, ("m", 4))]:
        model = gk.compile(g, checked=True, **options)
        assert model.inputs[0].shape == shape
        assert_close(model.run([x, bias])["y"], f(x, bias))
    assert_close(gk.compile(g, constants={"bias": bias}).run([x])["y"], f(x, bias))
    assert str(g) == text
    assert "'add_0'" in text


def test_layers():
    x, weights, bias = normal(2, 3, 6, 6), normal(4, 3, 3, 3), normal(4)
    g = gk.Graph()
    image = g.input("x", "float32", x.shape)
    g.output("conv", g.relu(g.conv(image, g.constant(weights), bias, stride=2, padding=1)))
    g.output("pool", g.max_pool(image, 2))
    g.output("softmax", g.softmax(image, 1))
    g.output("norm", g.layer_norm(image, 2.0, x[0, 0, 0]))
    g.output("sigmoid", g.sigmoid(image))
    g.output("zero", 1 + g.gelu(image) - image / 2 * (1 + g.erf(image / 2**0.5)))
    g.output("rows", g.arange(image.shape[0]))
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[:, :, ::2, ::2]
    expected = [
        np.maximum(np.einsum("nchwij,ocij->nohw", windows, weights) + bias[:, None, None], 0),
        x.reshape(2, 3, 3, 2, 3, 2).max((3, 5)),
        np.exp(x) / np.exp(x).sum(1, keepdims=True),
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * 2 + x[0, 0, 0],
        1 / (1 + np.exp(-x)),
        np.ones_like(x),
        np.arange(2),
    ]
    for actual, wanted in zip(gk.compile(g).run([x]).values(), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dims", [{}, {"n": 3}])
def test_control_flow_captures_outer_values(dims):
    g = gk.Graph()
    x, count, two = g.input("x", "float32", ("n",)), g.input("count", "int64", ()), g.constant(2, "float32")

    def body(i, total):
        return i + 1, g.cond(i % 2 == 0, lambda t: t + x / x.shape[0], lambda t: t * two, total)

    g.output("y", g.while_loop(lambda i, total: i < count, body, 0, np.zeros_like(x))[1])
    model, data = gk.compile(g, dims=dims, checked=True), normal(3)
    assert_close(model.run([data, 3])["y"], data)
    assert_close(model.run([data, 0])["y"], data * 0)


def test_sizes_that_options_make_clash_name_the_node():
    g = gk.Graph()
    g.output("y", g.input("a", "float32", ("n",)) * g.input("b", "float32", ("m",)))
    with pytest.raises(gk.ModelError, match=r"'multiply_0'.*\[3\] with \[4\]"):
        gk.compile(g, dims={"n": 3, "m": 4})


def leak(g, x):
    kept = []
    g.cond(True, lambda: kept.append(x + 1) or x, lambda: x)
    return kept[0] * 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: g.input("x", "float32", ()), "already has an input named 'x'"),
        (lambda g, x: [g.output("y", x), g.output("y", x)], "already has an output named 'y'"),
        (lambda g, x: x + gk.Graph().input("x", "float32", ()), "another graph"),
        (lambda g, x: gk.Graph().output("y", x), "another graph"),
        (lambda g, x: g.input("z", "real", ()), "not an element type"),
        (lambda g, x: g.input("z", "float32", (-1,)), "sizes and symbol names"),
        (lambda g, x: len(x), "no fixed length"),
        (lambda g, x: gk.compile(g), "no outputs"),
        (lambda g, x: g.cond(x > 0, lambda: x, lambda: x), "one element"),
        (lambda g, x: g.cond(True, lambda: x, lambda: x > 0), "different types"),
        (lambda g, x: g.while_loop(lambda v: True, lambda v: v.sum(), x), "body turns"),
        (leak, "used outside"),
    ],
)
def test_misuse(misuse, message):
    g = gk.Graph()
    with pytest.raises(gk.KilnError, match=message):
        misuse(g, g.input("x", "float32", ("n",)))
