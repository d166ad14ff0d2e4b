"""Random operators: their distributions, with fixed seeds, and when their numbers repeat."""

import math

import numpy as np
import onnx
import pytest

import graphkiln as gk

N = 40_000


def compiled(inputs, body, outputs="y"):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 22]> g ({inputs}) => () {{ {body} }}')
    for name in outputs.split():
        model.graph.output.add(name=name)
    return gk.compile(model)


def fits(fractions):
    """Kolmogorov and Smirnov's test, at the 0.1% level, that these are uniform in [0, 1]."""
    return np.abs(np.sort(fractions) - (np.arange(N) + 0.5) / N).max() < 1.95 / math.sqrt(N)


def near(frequency, p):
    return np.all(np.abs(frequency - p) <= 4 * np.sqrt(p * (1 - p) / N))


@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE])
def test_uniform_and_normal(dtype):
    body = f"""y = RandomUniformLike<dtype={dtype}, low=-1.0, high=3.0, seed=1.0>(x)
               z = RandomNormal<dtype={dtype}, shape=[{N}], mean=2.0, scale=0.5, seed=2.0>()"""
    model = compiled("int32[n] x", body, "y z")
    (y, z), (again, _) = (model.run({"x": np.zeros(N, "i4")}).values() for _ in range(2))
    assert fits((y + 1) / 4)
    assert fits([(1 + math.erf((n - 2) / 0.5 / math.sqrt(2))) / 2 for n in z])
    assert np.abs(np.corrcoef([y, z, again, np.roll(y, 1), np.roll(again, 1)]) - np.eye(5)).max() < 4 / math.sqrt(N)


@pytest.mark.parametrize("high", [1.0, 0.3])
def test_rounding_does_not_reach_the_upper_end(high):
    model = compiled("", f"y = RandomUniform<dtype=10, high={high}, shape=[{N}], seed=1.0>()")
    assert model.run({})["y"].max() < np.float16(high)


def test_only_a_seed_repeats_a_sequence():
    body = "y = RandomUniform<shape=[8], seed=3.0>() z = RandomUniform<shape=[8]>() w = RandomUniform<shape=[8]>()"
    a, b = ([model.run({}) for _ in range(2)] for model in (compiled("", body, "y z w") for _ in range(2)))
    assert [run["y"].tobytes() for run in a] == [run["y"].tobytes() for run in b]
    assert len({run[name].tobytes() for run in a + b for name in "yzw"}) == 2 + 8


def test_bernoulli_and_multinomial():
    body = f"y = Bernoulli<seed=1.0>(p) z = Multinomial<sample_size={N}, seed=1.0>(x)"
    p = np.array([0, 0.1, 0.6, 0.3, 0], "f4")
    with np.errstate(divide="ignore"):
        feed = {"p": np.tile(p, (N, 1)), "x": np.log([p, p[::-1]]) + 1000}
    y, z = compiled("float[n, 5] p, float[b, c] x", body, "y z").run(feed).values()
    assert near(y.mean(0), p)
    assert near(np.bincount(z[0], minlength=5) / N, p)
    assert near(np.bincount(z[1], minlength=5) / N, p[::-1])


def test_dropout_decides_at_run_time():
    model = compiled("float[n] x, float r, bool t", "[drop] y, m = Dropout<seed=5>(x, r, t)", "y m")
    x = np.ones(N, "f4")
    with pytest.raises(gk.KilnError, match="drop"):
        model.run({"x": x, "r": np.array(1, "f4"), "t": np.array(True)})
    for training, share in [(True, 0.25), (False, 1.0)]:
        y, kept = model.run({"x": x, "r": np.array(0.75, "f4"), "t": np.array(training)}).values()
        assert near(kept.mean(), share)
        np.testing.assert_array_equal(y, kept / share)
