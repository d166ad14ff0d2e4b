"""Long chains of crops on a free length, and limits that stand for none, against ONNX Runtime."""

import os

import numpy as np
import pytest
from extreme_models import Net, declare
from onnx import helper
from single_node import close, compiled, evaluated, noise

import graphkiln as gk
from graphkiln import symbolic as sym
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.onnx import import_model

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")
END = 2**63 - 1


def finish(net, shapes, *outputs):
    graph = net.graph([declare(name, shape) for name, shape in shapes.items()], *outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def expected(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def conv(net, x, taps=2, **attributes):
    return net.Conv(x, noise(2, 2, taps, seed=len(net.nodes)) / 10, **attributes)


def crop(net, x, start, end=END, step=1):
    return net.Slice(x, *([n] if isinstance(n, int) else n for n in (start, end)), [2], [step])


def length(net, x):
    return net.Shape(x, start=2)


def wavenet(net, x, i):
    return net.Add(conv(net, x, dilations=[2 ** (i % 10)]), crop(net, x, 2 ** (i % 10)))


def keep_the_tail(net, x, i):
    y = conv(net, x, dilations=[2 ** (i % 5)])
    return net.Add(crop(net, x, net.Neg(length(net, y))), y)


def keep_the_head(net, x, i):
    y = conv(net, x, 4)
    return net.Add(y, crop(net, x, 0, length(net, y)))


def strided(net, x, i):
    if i % 8:
        return net.Add(conv(net, x, 3), crop(net, x, 1, -1))
    return net.Add(conv(net, x, 1, strides=[2]), crop(net, x, 0, END, 2))


def conditioned(net, x, i):
    y = wavenet(net, x, i % 4)
    return net.Add(y, crop(net, "c", net.Neg(length(net, y))))


def resampled(net, x, i):
    return net.Concat(*(crop(net, x, start, END, step) for start, step in enumerate((2, 3, 6))), axis=2)


# These keep to one variable, so their formulas simplify.
LAYERS = {
    "wavenet": wavenet,
    "tail": keep_the_tail,
    "head": keep_the_head,
    "strided": strided,
    "negative pads": lambda net, x, i: net.Add(conv(net, x, 3), net.Pad(x, [0, 0, -1, 0, 0, -1])),
    "pads and crops": lambda net, x, i: crop(net, net.Pad(x, [0, 0, i % 3, 0, 0, 1]), i % 4, -1),
    "differences": lambda net, x, i: net.Max(crop(net, x, 1), crop(net, x, 0, -1)),
    "capped": lambda net, x, i: conv(net, crop(net, x, 1, 4500 - 5 * i)),
    "reversals": lambda net, x, i: crop(net, x, -2, -END, -1),
}


def chain(layer, count):
    net, x = Net(), "x"
    for i in range(count):
        x = layer(net, x, i)
    return finish(net, {"x": (1, 2, "n"), "c": (1, 2, "m")}, x)


def signals(n):
    return {"x": noise(1, 2, n), "c": noise(1, 2, n + 3)}


@pytest.mark.parametrize("name", LAYERS)
def test_the_formula_of_a_length_stays_small(name):
    model = chain(LAYERS[name], 40)
    graph = import_model(model, Signature())
    assert not graph.measures and sym.complexity(graph.outputs[0].shape[2])[0] <= 12
    close(evaluated(model, signals(4600)), expected(model, signals(4600)))


@pytest.mark.parametrize("layer", [conditioned, resampled])
def test_a_formula_that_does_not_simplify_gets_a_name(layer):
    model = chain(layer, 40)
    close(evaluated(model, signals(300)), expected(model, signals(300)))


def test_a_compiled_wavenet_takes_any_length_that_fits():
    model = chain(lambda net, x, i: (wavenet, keep_the_tail)[i % 2](net, x, i), 4)
    program = gk.compile(model)
    for n in (16, 17, 333):
        close(list(program.run(signals(n)).values()), expected(model, signals(n)))
    with pytest.raises(gk.InputError, match="n is 15"):
        program.run(signals(15))


def test_a_compiled_model_with_a_named_formula():
    model = chain(resampled, 5)
    assert import_model(model, Signature()).measures
    program = gk.compile(model)
    for n in (0, 1, 50):
        close(list(program.run(signals(n)).values()), expected(model, signals(n)))


@pytest.mark.parametrize("limit", [END, 2**31 - 1, 10**12])
def test_a_huge_limit_is_no_limit(limit):
    net = Net()
    chosen = net.NonMaxSuppression("boxes", "scores", [limit], np.float32([0.5]))
    best, _ = net.TopK("scores", net.Min(length(net, "scores"), [limit]), results=2)
    sums = net.CumSum(crop(net, "scores", 1, limit), 2)
    model = finish(net, {"boxes": (1, "n", 4), "scores": (1, 3, "n")}, chosen, net.Neg(best), net.Neg(sums))
    corners = noise(1, 60, 2)
    feed = {"boxes": np.concatenate([corners, corners + 1], 2), "scores": noise(1, 3, 60)}
    close(compiled(model, feed), expected(model, feed))
