"""Running a model in ONNX Runtime and in graphkiln, and comparing results of any type."""

import numpy as np
import onnx
import onnxruntime

import graphkiln as gk
from graphkiln import ort

OPSETS = '"": 20, "ai.onnx.ml": 3, "com.microsoft": 1'


def parse(text, opsets=OPSETS):
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> g {text}")


def strings(*items):
    return np.array(*items, dtype=object)


def real_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair)
    elif isinstance(want, dict):
        assert got.keys() == want.keys()
        np.testing.assert_allclose([got[key] for key in want], list(want.values()), rtol=1e-6)
    elif want is not None and want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    elif want is not None:
        np.testing.assert_array_equal(got, want, strict=True)


def check_session(model, *feeds):
    ours, theirs = ort.InferenceSession(model.SerializeToString()), real_session(model)
    for feed in feeds:
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    return ours


def check_compiled(model, *feeds, **options):
    ours, theirs = gk.compile(model, **options), real_session(model)
    for feed in feeds:
        assert_same(list(ours.run(feed).values()), theirs.run(None, feed))
    return ours
