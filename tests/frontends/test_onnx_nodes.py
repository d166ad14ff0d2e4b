"""The standard's own node tests, for every operator that has a translation."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from graphkiln import ops
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.onnx import import_model
from graphkiln.frontends.onnx.registry import OPERATORS
from graphkiln.frontends.signature import Signature
from graphkiln.graph import verify

# The only reasons for which a case of a supported operator may be refused.
REFUSALS = r"the (element type \w+|sequence type|optional type|attribute 'value_strings?') is not|dropout in training"
# Its expected values count the cells that ceil_mode adds as padding. ONNX Runtime does not count them, and nor do we.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


def run(model, feed, constants):
    graph = import_model(model, Signature(constants=constants))
    verify(graph)
    return ops.evaluate(graph, [feed[x.op.name] for x in graph.inputs])


def run_with_advice(model, feed):
    """Run a model, fixing just the inputs that its errors ask for."""
    constants = {}
    while True:
        try:
            return run(model, {name: x for name, x in feed.items() if name not in constants}, constants)
        except UnsupportedError as error:
            if not (names := re.findall(r"'([^']+)': \.\.\.", str(error))):
                raise
            constants |= {name: feed[name] for name in names}


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = [case for case in load_model_tests(kind="node") if case.name not in DISPUTED]
    return [c for c in everything if all((n.domain, n.op_type) in OPERATORS for n in c.model.graph.node)]


def check(case):
    for inputs, expected in case.data_sets:
        feed = {x.name: as_array(value) for x, value in zip(case.model.graph.input, inputs)}
        feed = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in feed.items()}
        for got, want in zip(run_with_advice(case.model, feed), map(as_array, expected), strict=True):
            if got.dtype.kind == "f":
                # The expected float16 values round at every step, where the composites round once.
                rtol, atol = (4e-3, 1e-3) if got.dtype == np.float16 else (case.rtol, max(case.atol, 1e-6))
                np.testing.assert_allclose(got, want, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)


def test_node_cases(cases):
    """One test for all, since generating the cases takes seconds, which every other test would pay at collection."""
    passed, failures = 0, []
    for case in cases:
        try:
            check(case)
            passed += 1
        except Exception as error:
            if not (isinstance(error, UnsupportedError) and re.search(REFUSALS, str(error))):
                failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert passed >= 1216


def test_every_operator_has_a_case(cases):
    assert set(OPERATORS) == {(n.domain, n.op_type) for case in cases for n in case.model.graph.node}
