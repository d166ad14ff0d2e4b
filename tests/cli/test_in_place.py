import onnx
from small_models import floats, pair

import graphkiln as gk


def test_in_place_declares_a_pair(cli):
    onnx.save(pair(), "pair.onnx")
    cli("compile pair.onnx -o paired.kiln --in-place a=total")
    a, b = floats(5), floats(5, seed=1)
    expected = a + b
    gk.Executor(gk.load("paired.kiln")).run([a, b], out={"total": a})
    assert (a == expected).all()
    assert "INPUT=OUTPUT" in cli("compile pair.onnx -o paired.kiln --in-place a").error()
