"""Models of one node of ai.onnx.ml, and their comparison with ONNX Runtime."""

import os

import numpy as np
from onnx import helper
from single_node import Fed, model_of

import graphkiln as gk

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.set_default_logger_severity(4)


def ml_node(op_type, *arrays, version=3, **attributes):
    """The model and its feed. The first size of each input is symbolic, and attributes that are None are left out."""
    operands, outputs = [Fed(x, "n" * (x.ndim > 1)) for x in arrays], 1 + op_type.endswith("Classifier")
    model, feed = model_of(f"ai.onnx.ml.{op_type}", operands, outputs, opset=21, **attributes)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model, feed


def by_runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_same(got, want, tolerance=1e-5):
    """Floats agree to a share of the largest, or of 1. A list of maps must have the same keys, in the same order."""
    for ours, theirs in zip(got, want, strict=True):
        if isinstance(theirs, list) and theirs and isinstance(theirs[0], dict):
            assert list(map(list, ours)) == list(map(list, theirs))
            ours, theirs = (np.array([list(row.values()) for row in rows]) for rows in (ours, theirs))
        if isinstance(theirs, list):
            assert_same(ours, theirs, tolerance)
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * float(scale))
        else:
            np.testing.assert_array_equal(ours, theirs)


def agrees(model, feed, rows=(None,), tolerance=1e-5, **options):
    """Compile once, and compare on so many of the feed's first rows."""
    with gk.Executor(gk.compile(model, checked=True, **options), threads=3) as executor:
        for count in rows:
            part = {name: x if count is None else x[:count] for name, x in feed.items()}
            assert_same(executor.run(part).values(), by_runtime(model, part), tolerance)
