"""Small graphs, each written after a kind of fault that has been reported against an ONNX compiler or optimiser.

In pitfalls.jsonl, `"outputs": "error"` asks for a KilnError, and `error_allowed` accepts one in place of the result.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln as gk

CASES = [json.loads(line) for line in Path(__file__).with_name("pitfalls.jsonl").read_text().splitlines()]


def array(spec):
    values = [float(x) if isinstance(x, str) else x for x in spec["values"]]
    return np.array(values, spec["dtype"]).reshape(spec["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_pitfall(case):
    model, feed = onnx.parser.parse_model(case["model"]), {name: array(x) for name, x in case["inputs"].items()}
    try:
        results = gk.compile(model).run(feed)
    except gk.KilnError:
        if case["outputs"] == "error" or case.get("error_allowed"):
            return
        raise
    assert case["outputs"] != "error"
    for got, want in zip(results.values(), case["outputs"], strict=True):
        np.testing.assert_allclose(got, array(want), rtol=1e-6, strict=True)
