"""A jitted function gives what the plain one gives, whatever has become of the things that it captures."""

import functools
import types
from dataclasses import dataclass

import numpy as np
import pytest

import graphkiln as gk
from graphkiln.compiler import jit

X = np.arange(4, dtype=np.float32)
RATE, TABLE = 2.0, np.ones((3, 4), np.float32)


@pytest.fixture
def compilations(monkeypatch):
    seen = []
    monkeypatch.setattr(
        jit, "compile", functools.wraps(gk.compile)(lambda *a, **k: seen.append(1) or gk.compile(*a, **k))
    )
    return seen


def scaled(x):
    return x * RATE


@dataclass(eq=False, slots=True)
class Part:
    bias: np.ndarray

    def __call__(self, x):
        return x + self.bias


class Network:
    gain = 1.0

    def __init__(self):
        self.parts, self.unused = [Part(X.copy())], 0

    @property
    def doubled(self):
        return self.gain * 2

    def forward(self, x):
        return sum(part(x) for part in self.parts) * self.doubled


def test_every_way_to_a_value_is_watched(monkeypatch):
    large, settings, offset, default = (
        np.ones((4, 5000), np.float32),
        types.SimpleNamespace(shift={"by": 1.0}),
        1.0,
        X.copy(),
    )
    network = Network()

    def f(x, network, extra=default):
        return scaled(x) + TABLE[1] * 2 + large.sum(1) + settings.shift["by"] + offset + network.forward(x) + extra

    jitted = gk.jit(f, static=["network"])

    def rebind():
        nonlocal offset
        offset = 5.0

    for change in [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "RATE", 3.0),
        lambda: monkeypatch.setitem(globals(), "TABLE", TABLE * 2),
        lambda: TABLE.fill(7),
        lambda: large.put(12345, 9),
        lambda: settings.shift.update(by=4.0),
        rebind,
        lambda: default.fill(3),
        lambda: network.parts[0].bias.fill(2),
        lambda: setattr(network.parts[0], "bias", X * 5),
        lambda: network.parts.append(Part(X)),
        lambda: setattr(network, "gain", 4.0),
    ]:
        change()
        np.testing.assert_array_equal(jitted(X, network), f(X, network))


def test_a_value_that_keeps_changing_becomes_an_input(compilations):
    weights = np.eye(4, dtype=np.float32)
    f = gk.jit(lambda x: x @ weights.T * float(weights.max()))
    for step in range(5):
        weights[0] += step
        np.testing.assert_array_equal(f(X), X @ weights.T * weights.max())
    assert len(compilations) == 2
    np.testing.assert_array_equal(f.model(X).run([X])["result"], f(X))


def test_state_and_random_numbers_advance(compilations):
    def make():
        random, steps = np.random.default_rng(0), 0

        def f(x):
            nonlocal steps
            steps += 1
            return x * 0.5**steps

        return f, lambda x: x + random.integers(100, size=4)

    for ours, theirs in zip(map(gk.jit, make()), make()):
        np.testing.assert_array_equal([ours(X) for _ in range(4)], [theirs(X) for _ in range(4)])
    assert len(compilations) == 4


def test_what_is_not_read_causes_no_trace():
    network, traces = Network(), 0

    @gk.jit
    def f(x):
        nonlocal traces
        traces += 1
        return network.forward(x)

    for _ in range(3):
        network.unused += 1
        f(X)
    assert traces == 1
