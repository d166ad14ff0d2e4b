import os

import onnx
from small_models import floats, parse

from graphkiln.runtime.platform.processor import ARCHITECTURE


def test_several_targets_and_a_weight_folder(cli):
    text = "g (float[3, 8] x) => (float[3, 4096] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=floats(8, 4096)), "wide.onnx")
    done = cli("compile wide.onnx -o out.kiln --target aarch64 --target x86-64-v3 --weight-folder weights")
    assert "aarch64, x86-64-v3" in done.out
    assert os.listdir("weights")
    assert cli("inspect out.kiln --json").json()["target"] == {"x86_64": "x86-64-v3"}.get(ARCHITECTURE, "aarch64")
    assert cli("run out.kiln -i x.npz").status == 0
