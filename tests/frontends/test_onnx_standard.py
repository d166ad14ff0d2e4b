"""Reading a file does not import the onnx package, and leaves it whole for whoever does so later."""

import subprocess
import sys

import onnx
import pytest

from graphkiln.frontends.onnx.standard import attribute_value

SCRIPT = """
import sys
import numpy as np
import graphkiln as gk

first = gk.compile(sys.argv[1])
assert not {"onnx", "ml_dtypes"} & set(sys.modules)
import onnx

onnx.checker.check_model(proto := onnx.load(sys.argv[1]))
for model in (first, gk.compile(proto)):
    assert gk.Executor(model).run([np.float32([1, -2])])["y"].tolist() == [3, -8]
"""


def test_a_file_compiles_without_the_onnx_package(tmp_path):
    text = (
        '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> {y = Mul(x, w)}'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "model.onnx"], check=True)


TENSOR = onnx.helper.make_tensor("t", onnx.TensorProto.INT64, [1], [0])
PARTS = [TENSOR, onnx.helper.make_sparse_tensor(TENSOR, TENSOR, [2]), onnx.GraphProto(name="g"), onnx.TypeProto()]


@pytest.mark.parametrize("value", [1.5, 2, b"text", *PARTS], ids=lambda x: type(x).__name__)
def test_attributes_have_the_values_that_onnx_gives(value):
    for attribute in (onnx.helper.make_attribute("a", x) for x in (value, [value, value])):
        assert attribute_value(attribute) == onnx.helper.get_attribute_value(attribute)
