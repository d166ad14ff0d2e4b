"""The standard's back-end interface."""

import unittest
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test import BackendTest

import graphkiln as gk
from graphkiln import onnx_backend
from graphkiln.compiler import specialiser

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')


@pytest.fixture
def compiles(monkeypatch):
    """The models that have been compiled."""
    made, real = [], specialiser.compile_with
    monkeypatch.setattr(specialiser, "compile_with", lambda *args: made.append(real(*args)) or made[-1])
    return made


def test_one_compile_serves_every_size_and_form_of_feed(compiles):
    prepared = onnx_backend.prepare(parse("(float[n, 2] x) => (y, x, y) { y = Neg(x) }"))
    assert len(compiles) == 1
    for feed in (X, [X], {"x": X}, [X.tolist()]):
        results = prepared.run(feed)
        assert len(results) == 3 and results["y"].tolist() == results[2].tolist() == (-X).tolist()
    assert prepared.run(X[:1]).x.shape == (1, 2) and len(compiles) == 1


def test_it_specialises_only_on_what_decides_axes(compiles):
    prepared = onnx_backend.prepare(parse("(float[n, 2] x, int64[1] a) => (y) { y = Unsqueeze(x, a) }"))
    shapes = [prepared.run([x, np.array([axis])])[0].shape for x, axis in [(X, 0), (X, 2), (X[:1], 0)]]
    assert shapes == [(1, 3, 2), (3, 2, 1), (1, 1, 2)] and len(compiles) == 2


def test_it_specialises_on_ranks_and_on_sizes_that_decide_one(compiles):
    prepared = onnx_backend.prepare(parse("(float[] x) => (y) { y = Neg(x) }"))
    assert [prepared.run(x)[0].shape for x in (X, X[0], X.T)] == [(3, 2), (2,), (2, 3)] and len(compiles) == 2
    prepared = onnx_backend.prepare(parse("(float[n, 2] x) => (y) { y = Squeeze(x) }"))
    assert [prepared.run(x)[0].shape for x in (X, X[:1])] == [(3, 2), (2,)]


def test_defaults_may_be_overridden():
    model = parse("(float[1] w = {10}, float[1] x) => (y) { y = Sub(x, w) }")
    prepared, one, two = onnx_backend.prepare(model), np.float32([1]), np.float32([2])
    model.graph.node[0].op_type = "Add"
    assert [prepared.run(feed)[0].item() for feed in (one, {"x": one, "w": two}, [one, two])] == [-9, -1, 1]


def test_sequences_and_optionals_cross_the_border():
    text = """(seq(float[n]) s, int64 k, optional(float[2]) o) => (t, o) { t = SequenceErase(s, k) }"""
    prepared, parts = onnx_backend.prepare(parse(text)), [X[0], X[1, :1], X.ravel()]
    rest, nothing = prepared.run([parts, np.array(0), None])
    assert [x.tolist() for x in rest] == [x.tolist() for x in parts[1:]] and nothing is None
    assert prepared.run([parts, np.array(0), X[2]]).o.tolist() == [4, 5]
    with pytest.raises(gk.RunError, match="out of range"):
        prepared.run([parts[:1], np.array(1), None])


@pytest.mark.parametrize("feed", [[], [X, X], {"z": X}, [None], ["text"], X.ravel(), X.astype(np.int8).T])
def test_bad_feeds(feed):
    with pytest.raises(gk.InputError):
        onnx_backend.run_model(parse("(float[n, 2] x) => (y) { y = Neg(x) }"), feed)


def test_run_node():
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [X, np.float32(2)])
    assert y.tolist() == np.minimum(X, 2).tolist()
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0]), X, opset_version=11)
    assert y.shape == (1, 3, 2)


def test_run_node_takes_either_byte_order_and_refuses_what_is_no_array():
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert onnx_backend.run_node(node, [np.array([1, 2], ">i4")])[0].tolist() == [-1, -2]
    with pytest.raises(gk.InputError, match="'x' is not an array"):
        onnx_backend.run_node(node, [[[1], [2, 3]]])


def test_a_list_of_fractions_does_not_become_integers():
    prepared = onnx_backend.prepare(parse("(int32[2] x) => (int32[2] y) { y = Neg(x) }"))
    assert prepared.run({"x": [1, 2]})[0].tolist() == [-1, -2]
    with pytest.raises(gk.InputError, match="must be int32"):
        prepared.run({"x": [1.5, 2]})


def test_devices_and_compatibility():
    good, bad = (parse(f"(float[2] x) => (y) {{ y = {name}(x) }}") for name in ("Neg", "Odd"))
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA:0")
    assert onnx_backend.is_compatible(good) and not onnx_backend.is_compatible(bad)
    with pytest.raises(gk.OptionError, match="CUDA"):
        onnx_backend.prepare(good, "CUDA")


@pytest.mark.slow
def test_the_standard_runner_drives_it():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = BackendTest(onnx_backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(map(cases, ["test_add_cpu", "test_if_seq_cpu", "test_unsqueeze_axis_1_cpu"])).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (3, [], [], [])
