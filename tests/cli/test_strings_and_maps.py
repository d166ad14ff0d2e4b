"""The commands on a classifier that takes a category and gives labels with a map of scores."""

import numpy as np
import onnx
import pytest
from beside_ort import parse

CLASSIFIER = """(string[n] c, float[n, 2] v) => (label, scores) <string[2] names = {"no", "yes"}, int64[1] one = {1}> {
    code = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_floats=[1.0, -1.0], default_float=0.0>(c)
    sign = Unsqueeze(code, one) s = Mul(sign, v) best = ArgMax<axis=1, keepdims=0>(s) label = Gather(names, best)
    scores = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(s) }"""


@pytest.fixture
def command(cli):
    onnx.save(parse(CLASSIFIER), "labels.onnx")
    np.savez("rows.npz", c=np.array(["a", "b"]), v=np.float32([[1, 2], [1, 2]]))
    return cli


def test_run_writes_arrays_that_need_no_pickle(command):
    assert command("run labels.onnx -i rows.npz -o out.npz").status == 0
    with np.load("out.npz") as saved:
        found = {name: x.tolist() for name, x in saved.items()}
    assert found == {"label": ["yes", "no"], "scores[keys]": ["no", "yes"], "scores[values]": [[1, 2], [-1, -2]]}
    command("compile labels.onnx -o labels.kiln")
    outputs = command("inspect labels.kiln --json").json()["outputs"]
    assert [x["dtype"] for x in outputs] == [
        "string",
        "sequence of maps",
    ]


@pytest.mark.slow
def test_bench_and_verify_compare_it_with_onnx_runtime(command):
    assert command("bench labels.onnx --seconds 0.01 --against onnxruntime --json").json()["against"]["error"] == 0
    for inputs in ("", "-i rows.npz"):
        verdict = command(f"verify labels.onnx {inputs} --json").json()
        assert verdict["matches"] and len(verdict["outputs"]) == 3
