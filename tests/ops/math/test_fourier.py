"""Transforms of symbolic and of prime length, against NumPy."""

import numpy as np
import onnx.parser
import pytest
from oracle import NARROW, WIDE, graph_of, normal, steps

import graphkiln as gk
from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.ops.math import fourier

PARTS = np.array([1, 1j])


def assert_near(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual @ PARTS, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    ("dtype", "target", "tolerance"),
    [(np.float32, NARROW, 1e-6), (np.float32, WIDE, 1e-6), (np.float64, NARROW, 1e-14)],
)
def test_any_length(dtype, target, tolerance):
    graph = graph_of(lambda x: fourier.dft(x, x.shape[1]), [np.zeros((1, 1, 2), dtype)], [("b", "n", 2)])
    model = gk.compile(graph, target=target, checked=True)
    for batch, n in ((1, 1), (3, 2), (0, 5), (21, 8), (2, 9), (2, 16), (300, 17), (2, 1000), (1, 65537)):
        x = normal(batch, n, 2).astype(dtype)
        for actual in (model.run([x])["y0"], *ops.evaluate(graph, [x])):
            assert_near(actual, np.fft.fft(x @ PARTS), tolerance)


def test_memory_is_linear_in_a_symbolic_length():
    text = """<ir_version: 10, opset_import: ["": 17]> g(float[1, n, 1] x) => (float[1, k, 2] y, float[1, n, 2] z) {
        y = DFT<onesided = 1>(x)
        z = DFT<inverse = 1>(x)
    }"""
    model, x = gk.compile(onnx.parser.parse_model(text)), normal(1, 16000, 1)
    sizes = (sym.evaluate(sym.product(result.shape), {"n": 16000}) for step in steps(model) for result in step.outputs)
    assert max(sizes) <= 4 * 16000
    y, z = model.run([x]).values()
    assert_near(y, np.fft.rfft(x[..., 0].astype(np.float64)))
    assert_near(z, np.fft.ifft(x[..., 0].astype(np.float64)))


@pytest.mark.parametrize("n", [100_003, 2 * 10_007])
def test_a_large_prime_factor(n):
    x = normal(2, n, 2)
    model = gk.compile(graph_of(lambda x: fourier.dft(x, n), [x]))
    assert model.memory.weight_bytes + model.memory.arena_bytes < 100 * n
    assert_near(model.run([x])["y0"], np.fft.fft(x @ PARTS))
