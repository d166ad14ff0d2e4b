"""The faults that random graphs have found, each in its smallest form."""

import numpy as np
import onnx

import graphkiln as gk


def run(text, *feed, opset=21, **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    return list(gk.compile(model, **options).run(list(feed)).values())


def test_a_default_attribute_means_what_stating_it_does():
    x = np.array([-3.0, 0.7])
    leaky, hard = run("g (double[2] x) => (double[2] a, double[2] b) { a = LeakyRelu(x)  b = HardSigmoid(x) }", x)
    assert leaky[0] == x[0] * float(np.float32(0.01))
    assert hard[1] == x[1] * float(np.float32(0.2)) + 0.5


def test_erf_takes_integers_in_the_opsets_that_allow_them():
    (y,) = run("g (int32[4] x) => (int32[4] y) { y = Erf(x) }", np.array([-9, 0, 1, 9], np.int32), opset=12)
    assert y.tolist() == [-1, 0, 0, 1]


def test_symbols_of_0_and_1_broadcast_in_a_tensor_that_is_always_empty():
    text = "g (float[n, 0] a, float[m, 1] b) => (float[?, ?] y) { y = Div(a, b) }"
    for n, m in ((0, 1), (1, 0), (3, 1)):
        (y,) = run(text, np.ones((n, 0), np.float32), np.ones((m, 1), np.float32))
        assert y.shape == np.broadcast_shapes((n, 0), (m, 1))


def test_a_row_of_several_passes_may_repeat_along_its_last_axis():
    text = """g (float[n, 1, m, 1, 1] x) => (float[?, ?, ?, ?, ?] y) <int64[5] repeats = {1, 2, 1, 2, 1}> {
        tiled = Tile(x, repeats)  positive = Relu(tiled)  y = Hardmax<axis = 2>(positive) }"""
    x = np.random.default_rng(0).standard_normal((2, 1, 37, 1, 1), np.float32)
    (y,) = run(text, x, opset=8)
    rows = np.tile(x, (1, 2, 1, 2, 1)).reshape(4, -1)
    np.testing.assert_array_equal(y.reshape(4, -1), np.eye(74)[rows.argmax(1)])
