import json

import onnx
from small_models import parse

ODD = """odd (float[n] x, complex64[1] wave) => (float[n] y) {
    [first] a = Odd(x) [second] b = Odd(a) [last] y = Relu<slope=1.0>(b)
}"""


def test_a_supported_model(cli):
    outcome = cli("check dense.onnx")
    assert (outcome.status, outcome.out) == (0, "dense.onnx (3 nodes) uses nothing that is unsupported.\n")
    assert cli("check dense.onnx --json").json()["supported"]


def test_everything_is_listed_with_counts_and_names(cli):
    onnx.save(parse(ODD), "odd.onnx")
    text, report = cli("check odd.onnx"), cli("check odd.onnx --json")
    assert text.status == report.status == 1
    for line in (
        "Odd: 2 nodes ('first', 'second')",
        "complex64: 1 input ('wave')",
        "'slope' is not supported: 1 node",
    ):
        assert line in text.out
    first = {"kind": "operator", "what": "Odd", "where": "node", "count": 2, "names": ["first", "second"]}
    assert json.loads(report.out)["problems"][0] == first
    assert "Odd: 2 nodes ('first', 'second')" in cli("compile odd.onnx -o odd.kiln").error()


def test_options_that_would_let_it_compile_count(cli):
    onnx.save(parse("g (float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }"), "sum.onnx")
    assert "constants={'axes'" in cli("check sum.onnx").out
    assert cli("check sum.onnx --constant axes=[1]").status == 0
    assert "Did you mean 'axes'" in cli("check sum.onnx --constant axis=[1]").error()


def test_files_that_are_no_source_models(cli):
    assert "already compiled" in cli("check dense.kiln").error()
    assert "absent.onnx" in cli("check absent.onnx").error()
    assert "npz" in cli("check x.npz").error()
