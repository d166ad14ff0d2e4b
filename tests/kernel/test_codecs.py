"""The coded types: generated code and the folder agree bit for bit."""

import subprocess
import sys

import numpy as np
import pytest
from oracle import graph_of, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.base.dtypes import BF16, BOOL, CODED, F8E4M3FN, F8E5M2, F16, F32, F64, I4, I8, I64, U8
from graphkiln.tools.arrays import read_arrays, write_arrays

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_coded_type = pytest.mark.parametrize("dtype", CODED, ids=repr)


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def both_ways(function, *arrays):
    graph = graph_of(function, arrays)
    return zip(gk.compile(graph, checked=True).run(arrays).values(), ops.evaluate(graph, arrays), strict=True)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{got.itemsize}"))


def boundaries(dtype):
    """Every value of the type, every tie between two, and the neighbours of both."""
    values = every_value(dtype).astype(np.float64)
    values = np.unique(np.append(values[np.isfinite(values)], 0))
    values = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2], 2 * values[-1]]])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [np.inf, np.nan, 1e300]])
    near = [points * (1 + step) for step in (0, 2.0**-23, -(2.0**-23), 2.0**-50, -(2.0**-50))]
    return np.concatenate([*near, -near[0]])


@every_coded_type
def test_every_value_decodes(dtype):
    others = F32, F64, F16, I8, I64, BOOL, BF16, F8E4M3FN, I4
    for got, want in both_ways(lambda x: [ops.convert(x, to) for to in others], every_value(dtype)):
        # A NaN's payload is not promised.
        number = ~np.isnan(want.astype(np.float32))
        assert_same_bits(got[number], want[number])
        assert np.isnan(got[~number].astype(np.float32)).all()


@every_coded_type
def test_every_boundary_encodes(dtype):
    points = boundaries(dtype)
    integers = np.concatenate([np.arange(-600, 600), [2**24 + 2**16 + 1, 2**62, -(2**63)]])
    arrays = points, points.astype(np.float32), every_value(F16), integers, every_value(U8), np.array([False, True])
    for got, want in both_ways(lambda *xs: [ops.convert(x, dtype) for x in xs], *arrays):
        assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", [F8E4M3FN, I4], ids=repr)
def test_arithmetic_rounds_after_each_step(dtype):
    a, b = every_value(dtype)[:, None], every_value(dtype)
    for got, want in both_ways(lambda a, b: [a * b + a, a < b, ops.where(a < b, a, b), ops.maximum(a, b)], a, b):
        np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))
    got, _ = next(both_ways(lambda a, b: a * b + a, a, b))
    np.testing.assert_array_equal(got.astype(np.float32), (a * b + a).astype(np.float32))


def test_moving_keeps_every_bit():
    x = every_value(BF16).reshape(256, 256)
    for got, want in both_ways(lambda x: [ops.transpose(x, [1, 0]), ops.pad(x, [(1, 0), (2, 3)], fill=1.5)], x):
        assert_same_bits(got, want)


def test_layers_in_bfloat16(tmp_path):
    weights, filters = normal(24, 16).astype(BF16.numpy), normal(8, 3, 16).astype(BF16.numpy)

    def layers(x):
        y = ops.layer_norm(ops.matmul(x, ops.constant(weights)), [-1], 1e-5)
        y = ops.conv(y, ops.constant(filters), [ops.Window(3)])
        return ops.softmax(ops.pool("max", y, [ops.Window(2)])) + ops.reduce("add", y, [1])

    x = normal(2, 9, 24).astype(BF16.numpy)
    graph = graph_of(layers, [x])
    gk.compile(graph).save(tmp_path / "model.kiln")
    (got,), (want,) = gk.load(tmp_path / "model.kiln").run([x]).values(), ops.evaluate(graph, [x])
    assert got.dtype == BF16.numpy
    np.testing.assert_allclose(got.astype(np.float32), want.astype(np.float32), rtol=2**-6, atol=0.1)


@pytest.mark.parametrize(("dtype", "too_large"), [(I4, 8), (F8E4M3FN, 1000.0)], ids=repr)
def test_python_numbers_are_fed_only_within_range(dtype, too_large):
    model = gk.compile(graph_of(lambda x: ops.convert(x, F32), [np.zeros(2, dtype.numpy)]))
    assert model.run([[-3, 7]])["y0"].tolist() == [-3, 7]
    with pytest.raises(gk.InputError, match="outside the range"):
        model.run([[0, too_large]])


@pytest.mark.parametrize("dtype", [BF16, F8E5M2], ids=repr)
def test_an_array_can_be_fed_from_a_file(dtype, tmp_path):
    x = normal(5).astype(dtype.numpy)
    write_arrays(path := tmp_path / "x.npz", {"x0": x})
    assert_same_bits(gk.compile(graph_of(lambda x: -x, [x])).run(read_arrays(path))["y0"], -x)


def test_an_ordinary_model_runs_without_ml_dtypes(tmp_path):
    gk.compile(graph_of(lambda x: x + 1, [normal(2)])).save(path := tmp_path / "model.kiln")
    script = "import sys, graphkiln; graphkiln.load(sys.argv[1]).run([[1, 2]]); sys.exit('ml_dtypes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 0
