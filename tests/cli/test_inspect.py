import onnx
import pytest
from small_models import WEIGHT, dense


@pytest.mark.parametrize("model", ["dense.kiln", "dense.onnx"])
def test_inspect_as_json(cli, model):
    summary = cli(f"inspect {model} --json").json()
    assert summary["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 8]}]
    assert summary["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 300]}]
    assert any("batch" in str(kernel["flops"]) for kernel in summary["kernels"])
    assert summary["memory"]["weight_bytes"] >= WEIGHT.nbytes


def test_inspect_as_text(cli):
    text = cli("inspect dense.onnx --dim batch=1:16").out
    assert all(part in text for part in ("[batch, 8]", "[batch, 300]", "1 to 16", "Kernels", "arena", "weights"))


def test_names_are_printed_as_they_are_and_never_obeyed(cli):
    model = dense()
    model.graph.input[0].name = model.graph.node[0].input[0] = "[/bold]:smile:"
    model.graph.node[0].name = "[red]node\x1b[2J"
    onnx.save(model, "marked.onnx")
    text = cli("inspect marked.onnx").out
    assert "[/bold]:smile:" in text and r"[red]node\x1b[2J" in text
    assert "'[/bold]:smile:'" in cli("run marked.onnx").error()
