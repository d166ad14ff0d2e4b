"""Reading a file does not import the onnx package, and leaves it whole for whoever does so later."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln.frontends.onnx.standard import attribute_value

HEADER = '<ir_version: 9, opset_import: ["": 18]> '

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
    text = HEADER + "g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> {y = Mul(x, w)}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "model.onnx"], check=True)


TENSOR = onnx.helper.make_tensor("t", onnx.TensorProto.INT64, [1], [0])
PARTS = [TENSOR, onnx.helper.make_sparse_tensor(TENSOR, TENSOR, [2]), onnx.GraphProto(name="g"), onnx.TypeProto()]


@pytest.mark.parametrize("value", [1.5, 2, b"text", *PARTS], ids=lambda x: type(x).__name__)
def test_attributes_have_the_values_that_onnx_gives(value):
    for attribute in (onnx.helper.make_attribute("a", x) for x in (value, [value, value])):
        assert attribute_value(attribute) == onnx.helper.get_attribute_value(attribute)


def test_large_tensors_are_read_where_they_lie_in_the_file(tmp_path):
    arrays = np.random.default_rng(0).standard_normal((3, 40, 40), np.float32)
    a, b, c = (onnx.numpy_helper.from_array(x, name) for x, name in zip(arrays, "abc"))
    b.data_location = onnx.TensorProto.DEFAULT  # as `onnx.load` leaves a tensor that was external
    text = "g (float[40, 40] x) => (float[40, 40] y) {p = MatMul(x, a) q = Add(p, b) y = Mul(q, c)}"
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend([a, b])
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=c))
    onnx.save(model, tmp_path / "model.onnx")
    y = gk.Executor(gk.compile(tmp_path / "model.onnx")).run([x := arrays.sum(0)])["y"]
    np.testing.assert_allclose(y, (x @ arrays[0] + arrays[1]) * arrays[2], atol=1e-4)
    model.graph.initializer[0].raw_data += bytes(4)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(gk.ModelError, match="needs 6400 bytes, but the tensor has 6404"):
        gk.compile(tmp_path / "model.onnx")
