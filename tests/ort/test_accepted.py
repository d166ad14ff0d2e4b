"""Models that the standard leaves in doubt, or whose ranks a feed decides, and that ONNX Runtime runs.

accepted.jsonl has one of each kind, in the format of pitfalls.jsonl.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from beside_ort import check_compiled, check_session, parse

import graphkiln as gk
from graphkiln import ort
from graphkiln.compiler import specialiser

CASES = [json.loads(line) for line in Path(__file__).with_name("accepted.jsonl").read_text().splitlines()]
NEED_A_FEED = ("runtime_axis", "unknown_rank")
SQUEEZE = """s = Shape<start=-1>(x) one = Constant<value_ints=[1]>() axes = Constant<value_ints=[-1]>()
    c = Equal(s, one)
    t = If(c) <then_branch = a () => (p) { p = Squeeze(x, axes) }, else_branch = b () => (q) { q = Identity(x) }>"""


def array(spec):
    return np.array(spec["values"], spec["dtype"]).reshape(spec["shape"])


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 2


@pytest.fixture
def compiles(monkeypatch):
    made, real = [], specialiser.compile_with
    monkeypatch.setattr(specialiser, "compile_with", lambda *args: made.append(real(*args)) or made[-1])
    return made


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_kind(case):
    model, feed = onnx.parser.parse_model(case["model"]), {name: array(x) for name, x in case["inputs"].items()}
    results = [ort.InferenceSession(model.SerializeToString()).run(None, feed)]
    if case["name"] not in NEED_A_FEED:
        assert gk.check(model)
        results.append(list(gk.compile(model).run(feed).values()))
    for each in results:
        for got, want in zip(each, case["outputs"], strict=True):
            np.testing.assert_allclose(got, array(want), rtol=1e-6, strict=True)


def test_a_version_is_compiled_for_each_rank_and_not_for_each_size(compiles):
    shapes = [(2, 3), (4, 1), (1, 1), (5, 2), (1, 7), (3, 1), (0, 2), (1, 9)]
    check_session(parse("(float[a, b] x) => (y) { y = Squeeze(x) }"), *({"x": ramp(*shape)} for shape in shapes))
    assert len(compiles) == 4


def test_arms_of_different_rank_may_hang_on_data(compiles):
    model = parse("""(float[n] x) => (y) { zero = Constant<value_float=0.0>() total = ReduceSum<keepdims=0>(x)
        c = Greater(total, zero)
        t = If(c) <then_branch = a () => (p) { p = Neg(total) }, else_branch = b () => (q) { q = Abs(x) }>
        y = Add(t, t) }""")
    check_session(model, *({"x": ramp(n)} for n in (2, 9, 3, 8, 1)))
    assert len(compiles) == 2
    with pytest.raises(gk.UnsupportedError, match=r"choice of arm must be known.*constants="):
        gk.compile(model)
    assert not gk.check(model)


def test_the_only_arm_that_suits_the_rest_is_found():
    """Here that is the second, since the squeezed tensor could not be transposed."""
    model = parse(f"(float[a, b, c] x) => (y) {{ {SQUEEZE} y = Transpose<perm=[2, 0, 1]>(t) }}")
    compiled = check_compiled(model, {"x": ramp(2, 3, 4)})
    assert gk.check(model)
    with pytest.raises(gk.InputError, match="another rank"):
        compiled.run({"x": ramp(2, 3, 1)})
    with pytest.raises(ort.Fail):
        check_session(model, {"x": ramp(2, 3, 4)}).run(None, {"x": ramp(2, 3, 1)})


def test_arms_of_different_rank_inside_another_arm():
    inner = f"{SQUEEZE} r = Transpose<perm=[2, 0, 1]>(t)"
    model = parse(f"""(float[a, b, c] x, bool go) => (y) {{
        y = If(go) <then_branch = outer () => (r) {{ {inner} }}, else_branch = other () => (u) {{ u = Neg(x) }}> }}""")
    feeds = [{"x": ramp(2, 3, n), "go": np.array(go)} for n, go in [(4, True), (4, False), (1, False)]]
    check_compiled(model, *feeds)
    check_session(model, *feeds)


def test_a_carried_value_may_gain_rank(compiles):
    model = parse("""(int64 n, float[m] x) => (y, trips) {
        go = Constant<value=bool {1}>() z = Constant<value_float=1.0>()
        y, trips = Loop(n, go, z) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w, int64 j) {
            d = Identity(c) w = Add(v, x) j = Identity(i) }> }""")
    check_session(model, *({"n": np.array(n), "x": ramp(m)} for n, m in [(3, 2), (1, 4), (0, 2), (7, 3)]))
    assert len(compiles) == 2


def test_one_name_for_unrelated_axes_of_two_inputs():
    model = parse("(float[n, 2] a, float[n, 2] b) => (y) { y = Concat<axis=0>(a, b) }")
    check_session(model, *({"a": ramp(m, 2), "b": ramp(n, 2)} for m, n in [(2, 2), (1, 3), (3, 3), (4, 0)]))
    with pytest.raises(gk.InputError, match="n is 1 in input 'a' but 3"):
        gk.compile(model).run({"a": ramp(1, 2), "b": ramp(3, 2)})


def test_an_input_that_is_declared_a_scalar_may_have_any_shape():
    model = parse("(float[n] x, float gain) => (y) { y = Mul(x, gain) }")
    check_session(model, *({"x": ramp(3), "gain": ramp(*shape).astype(np.float32)} for shape in [(1,), (2, 1)]))


def test_a_repeated_name_stays_one_symbol_if_an_option_names_it():
    model = parse("(float[n, n] x) => (y) { y = Neg(x) }")
    assert gk.compile(model, dims={"n": 3}).inputs[0].shape == (3, 3)
    assert gk.compile(model, gears=[{"n": 3}]).inputs[0].shape == ("n", "n")


@pytest.mark.parametrize("opset", [17, 19])
@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "LpPool<", "AveragePool<count_include_pad=1, "])
def test_a_window_may_be_larger_than_its_input(pool, opset):
    window = "kernel_shape=[3, 5], strides=[3, 4], pads=[0, 1, 0, 1]>"
    model = parse(f"(float[1, 2, h, w] x) => (y) {{ y = {pool}{window}(x) }}", f'"": {opset}')
    compiled = check_compiled(model, *({"x": ramp(1, 2, *size)} for size in [(2, 9), (7, 2), (1, 1), (6, 12)]))
    with pytest.raises(gk.InputError, match="does not fit"):
        compiled.run({"x": ramp(1, 2, 0, 9)})


def test_all_that_is_missing_is_in_one_error():
    model = parse("""(float[2] x, complex64[2] z) => (a, b, c, z) {
        a = Odd(x) b = com.microsoft.Stranger(x) c = Relu<colour=1>(x) }""")
    with pytest.raises(ort.NotImplemented) as raised:
        ort.InferenceSession(model.SerializeToString())
    assert all(word in str(raised.value) for word in ("Odd", "Stranger", "colour", "complex64"))
