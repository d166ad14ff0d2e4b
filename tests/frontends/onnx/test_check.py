"""gk.check of ONNX models. Its oracle is the import that `compile` makes."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from node_cases import load_cases
from small_models import dense, floats, parse

import graphkiln as gk
from graphkiln.compiler.sources import read_source
from graphkiln.frontends.common.signature import Signature


def imports(source):
    try:
        read_source(source, Signature())
    except gk.KilnError:
        return False
    return True


def problems(source):
    """The names that have each problem, given that the import fails too."""
    verdict = gk.check(source)
    assert not verdict.supported and not imports(source)
    return {(problem.kind, problem.what): problem.names for problem in verdict.problems}


@pytest.mark.slow
def test_the_verdict_agrees_with_the_import_of_node_cases():
    verdicts = {case.name: (gk.check(case.model).supported, imports(case.model)) for case in load_cases()[::8]}
    assert set(verdicts.values()) == {(True, True), (False, False)}


def test_all_problems_are_found_at_any_depth():
    text = """g (float[4] x, bool c, seq(float[]) list, seq(map(int64, float[])) table) => (float[4] y) {
        [odd] a = my.Odd(x)
        [relu] b = Relu<one=1, two=2>(a)
        [cast] s = Cast<to=15>(b)
        [pad] p = Pad<mode="mirror">(b, b)
        [norm] n = MeanVarianceNormalization<three=3>(b)
        [call] d = my.Twice(b) e = my.Twice(d)
        [branch] y = If(c) <
            then_branch = t () => (float[4] u) { [inner] u = my.Odd(e) },
            else_branch = f () => (float[4] v) { [add] v = Add<four=4>(e, waves) }>
    }
    <domain: "my", opset_import: ["" : 18]> Twice (p) => (q) { [deep] q = Rare(p) }"""
    found = problems(parse(text, waves=np.ones(4, np.complex64), unused=np.ones(4, np.complex128)))
    kinds = {what: names for (kind, what), names in found.items() if kind in ("operator", "type")}
    operators = {"my.Odd": ("odd", "branch/inner"), "Rare": ("my.Twice/deep",)}
    assert kinds == operators | {"complex128": ("cast",), "complex64": ("waves",)}
    attributes = sorted(names for (kind, _), names in found.items() if kind == "attribute")
    assert attributes == [("branch/add",), ("norm",), ("pad",), ("relu",), ("relu",)]
    assert [names for (kind, _), names in found.items() if kind == "other"] == [("list",), ("table",)]


def test_translation_goes_on_where_the_model_declares_the_types():
    body = """{ [odd] a = Odd(x) [gru] y = GRU<hidden_size=1, activations=["Bent", "Tanh"]>(a, w, w) }"""
    blind = parse(f"g (float[1, 1, 1] x) => (float[] y) {body}", w=floats(1, 3, 1))
    assert len(problems(blind)) == gk.check(blind).untried == 1
    told = parse(f"g (float[1, 1, 1] x) => (float[] y) <float[1, 1, 1] a> {body}", w=floats(1, 3, 1))
    assert problems(told)["other", "GRU: the activation 'Bent' is not supported"] == ("gru",)


def test_a_fault_that_compile_never_meets_is_none():
    arms = "then_branch = t () => (float u) { u = Relu(x) }, else_branch = f () => (float v) { v = Relu<odd=1>(x) }"
    model = parse(f"g (float x) => (float y) {{ y = If<{arms}>(c) }}", c=np.array(True))
    assert gk.check(model).supported and imports(model)


def test_a_later_opset_hides_nothing_else():
    model = parse("g (float x) => (float y) { a = Relu(x) y = Odd(a) }")
    model.opset_import[0].version = 1000
    assert [kind for kind, _ in problems(model)] == ["opset", "operator"]
    assert model.opset_import[0].version == 1000


def test_registered_operators_count():
    model = parse("g (float[2] x) => (float[2] y) { a = Odd(x) [extra] y = Odd<more=1>(a) }")
    gk.register_op("onnx", "Odd")(lambda x: x + 1)
    try:
        assert list(problems(model).values()) == [("extra",)]
    finally:
        gk.unregister_op("onnx", "Odd")


@pytest.mark.parametrize("threshold", [0, 1024])
def test_external_data_may_be_missing(tmp_path, threshold):
    text = "g (float[8] x) => (float[] y) { m = Unsqueeze(x, axes) y = MatMul(m, w) }"
    model, path = parse(text, w=floats(8, 300), axes=np.array([0])), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=threshold)
    verdict = gk.check(path)
    assert verdict.supported and not verdict.notes and not verdict.untried
    (tmp_path / "data").unlink()
    verdict = gk.check(path)
    assert verdict.supported and "'data'" in verdict.notes[0] and bool(verdict.untried) == (threshold == 0)


def test_an_embedded_weight_of_the_wrong_length_is_named(tmp_path):
    model = dense()
    model.graph.initializer[0].raw_data += b"more"
    onnx.save(model, tmp_path / "m.onnx")
    assert list(problems(tmp_path / "m.onnx").values()) == [("w",)]


@pytest.mark.slow
def test_embedded_weights_are_not_read(tmp_path):
    weight = np.zeros((4096, 4096), np.float32)
    model = parse("g (float[4096] x) => (float[] y) { s = Add(w, v) y = MatMul(x, s) }", w=weight)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["v"], value=model.graph.initializer[0]))
    onnx.save(model, tmp_path / "large.onnx")
    onnx.save(dense(), tmp_path / "small.onnx")
    program = """import graphkiln as gk
for name in ("small.onnx", "large.onnx"):
    assert gk.check(name).supported
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    small, large = map(int, done.stdout.split())
    assert (large - small) * 1024 < weight.nbytes / 4
