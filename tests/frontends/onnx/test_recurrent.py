"""RNN, GRU and LSTM with what the standard's cases leave out: lengths, activations, clipping and symbolic sizes."""

import numpy as np
import pytest
from single_node import Fed, close, compiled, evaluated, model_of, noise

import graphkiln as gk

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SIZE, FEATURES = 5, 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(kind, x, h, c, w, r, b, p, functions, clip=np.inf, input_forget=0, linear_before_reset=0):
    f, g = (lambda v, function=function: function(np.clip(v, -clip, clip)) for function in (functions * 2)[:2])
    outer, inner = np.split(b, 2)
    a, m = np.split(w @ x + outer, GATES[kind]), np.split(r @ h + inner, GATES[kind])
    if kind == "RNN":
        return f(a[0] + m[0]), c
    if kind == "GRU":
        z, reset = f(a[0] + m[0]), f(a[1] + m[1])
        recalled = reset * m[2] if linear_before_reset else r[-SIZE:] @ (reset * h) + inner[-SIZE:]
        return (1 - z) * g(a[2] + recalled) + z * h, c
    i = f(a[0] + m[0] + p[0] * c)
    c = (1 - i if input_forget else f(a[2] + m[2] + p[2] * c)) * c + i * g(a[3] + m[3])
    return f(a[1] + m[1] + p[1] * c) * functions[2](c), c


def case(kind, steps, lengths, direction="forward", layout=0, functions=None, **attributes):
    """A model, its feed, and what a loop over each sequence by itself gives."""
    count, batch, rows = 1 + (direction == "bidirectional"), len(lengths), GATES[kind] * SIZE
    x, h, c = noise(steps, batch, FEATURES), noise(count, batch, SIZE), noise(count, batch, SIZE, seed=1)
    w, r, b, p = (noise(count, *shape) / 2 for shape in [(rows, FEATURES), (rows, SIZE), (2 * rows,), (3, SIZE)])
    functions = functions or [[np.tanh] if kind == "RNN" else [sigmoid, np.tanh, np.tanh]] * 2
    options = {key: value for key, value in attributes.items() if not key.startswith("activation")}
    y, last_h, last_c = np.zeros((steps, count, batch, SIZE)), h.copy(), c.copy()
    for d, n in np.ndindex(count, batch):
        for t in range(lengths[n])[:: -1 if d or direction == "reverse" else 1]:
            new = step(kind, x[t, n], last_h[d, n], last_c[d, n], w[d], r[d], b[d], p[d], functions[d], **options)
            y[t, d, n] = new[0]
            last_h[d, n], last_c[d, n] = new

    def arranged(array):
        return np.ascontiguousarray(np.moveaxis(array, -2, 0)) if layout else array

    state = "b" if layout else ".b"
    operands = [
        Fed(arranged(x), "bt" if layout else "tb"),
        w,
        r,
        b,
        Fed(np.int32(lengths), "b"),
        Fed(arranged(h), state),
    ]
    operands += [Fed(arranged(c), state), p.reshape(count, -1)] * (kind == "LSTM")
    want = [arranged(v) for v in (y, last_h, last_c)][: 2 + (kind == "LSTM")]
    attributes |= {"direction": direction, "layout": layout, "hidden_size": SIZE}
    return *model_of(kind, operands, len(want), 22, **attributes), want


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_each_sequence_stops_at_its_length(kind, direction, layout):
    model, feed, want = case(kind, 4, [4, 1, 3], direction, layout)
    close(evaluated(model, feed), want)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_attributes(kind, attributes):
    model, feed, want = case(kind, 3, [3, 2], **attributes)
    close(evaluated(model, feed), want)


def test_only_activations_that_take_a_parameter_use_one_up():
    functions = [
        [sigmoid, lambda x: np.where(x < 0, x / 4, x)],
        [lambda x: np.clip(x * 0.3 + 0.4, 0, 1), lambda x: 2 * np.tanh(x / 2)],
    ]
    attributes = {
        "activations": ["Sigmoid", "LeakyRelu", "HardSigmoid", "ScaledTanh"],
        "activation_alpha": [0.25, 0.3, 2.0],
        "activation_beta": [0.4, 0.5],
    }
    model, feed, want = case("GRU", 3, [3, 2], "bidirectional", 0, functions, **attributes)
    close(evaluated(model, feed), want)


def test_one_compile_serves_every_length_and_survives_a_bad_one():
    program = gk.compile(case("LSTM", 1, [1], "bidirectional")[0])
    for steps, lengths in [(7, [7, 0, 2]), (0, [0, 0]), (1, [1]), (2, [])]:
        _, feed, want = case("LSTM", steps, lengths, "bidirectional")
        close(list(program.run(feed).values()), want)
        for bad in (-1, steps + 1) if steps and lengths else ():
            with pytest.raises(gk.KilnError, match="out of range"):
                program.run(feed | {"x4": np.full_like(feed["x4"], bad)})


def test_a_gru_compiles():
    model, feed, want = case("GRU", 5, [5, 2], "reverse", 1)
    close(compiled(model, feed), want)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"hidden_size": 4}, "`W` must have the shape"),
        ({"direction": "bidirectional"}, "`W` must have the shape"),
        ({"activations": ["Swirl"]}, "'Swirl' is not supported"),
        ({"activations": ["Tanh"] * 3}, "needs 1 activations"),
    ],
)
def test_bad_attributes_are_named(attributes, message):
    with pytest.raises(gk.KilnError, match=message):
        evaluated(*model_of("RNN", [Fed(noise(2, 1, 3)), noise(1, 5, 3), noise(1, 5, 5)], **attributes))
