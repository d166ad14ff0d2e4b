"""Functions, control flow, sequences and optionals, beyond what the standard's node cases cover."""

import numpy as np
import onnx
import pytest

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.onnx import import_model

X = np.arange(6, dtype=np.float32).reshape(3, 2)
F = '<domain: "my", opset_import: ["": 18, "my": 1]>'


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> g {text}')


def compiled(text, opset=18, **options):
    """A function from the inputs, in order, to a list of the outputs as nested lists."""
    model = gk.compile(parse(text, opset), checked=True, **options)

    def run(*inputs):
        feed = {spec.name: np.asarray(x, spec.dtype) for spec, x in zip(model.inputs, inputs)}
        return [y.tolist() for y in model.run(feed).values()]

    run.model = model
    return run


def test_functions_nest_and_pass_attributes_on():
    run = compiled(f"""(float[n] x) => (a, b) {{ a = my.Outer<k=0.5>(x)  "", b = my.Outer(x, x) }}
        {F} Outer <k: float = 0.25> (p, q) => (r, s) {{ r = my.Inner<slope: float = @k>(p)  s = Add(r, q) }}
        {F} Inner <slope> (p) => (r) {{ r = LeakyRelu<alpha: float = @slope>(p) }}""")
    assert run([-4, 2]) == [[-2, 2], [-5, 4]]


def test_functions_have_overloads_and_opsets_of_their_own():
    run = compiled(f"""(float[3, 2] x) => (a, b) {{ a = my.F(x)  b = my.F:old(x) }}
        {F} F (p) => (r) {{ r = Neg(p) }}
        <domain: "my", overload: "old", opset_import: ["": 11]>
        F (p) => (r) {{ r = ReduceSum<axes=[0], keepdims=0>(p) }}""")
    assert run(X) == [(-X).tolist(), [6, 9]]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (f"{F} A (p) => (r) {{ r = my.B(p) }} {F} B (p) => (r) {{ r = my.A(p) }}", "my.A calls my.B calls my.A"),
        (f"{F} A (p) => (r) {{ t = Odd(p) r = my.B(t) }} {F} B (p) => (r) {{ r = Even(p) }}", "Odd: .*\n  Even: "),
        (f"{F} A (p) => (r) {{ r = Neg(x) }}", "nothing defines its input 'x'"),
    ],
)
def test_bad_functions(functions, message):
    with pytest.raises(gk.ModelError, match=message):
        gk.compile(parse(f"(float[2] x) => (y) {{ y = my.A(x) }} {functions}"))


def test_only_the_axes_in_which_arms_differ_are_measured():
    run = compiled("""(bool c, float[n, 2] x) => (y, z) {
        y, z = If(c) <then_branch = t () => (a, x) { a = Concat<axis=0>(x, x) },
                      else_branch = e () => (a, b) { a = Neg(x) b = Abs(a) }> }""")
    assert run.model.outputs[0].shape[1] == 2 and run.model.outputs[1].shape == ("n", 2)
    assert run(True, X) == [X.tolist() * 2, X.tolist()]
    assert run(False, X) == [(-X).tolist(), X.tolist()]
    assert run(True, X[:0]) == [[], []]


def test_arms_may_compute_what_the_graph_does_too():
    run = compiled("""(bool c, float[n] x) => (y, z) <int64 zero = {0}, int64 one = {1}> {
        n = Size(x)  r = Range(zero, n, one)
        y = If(c) <then_branch = t () => (a) { a = Range(zero, n, one) },
                   else_branch = e () => (b) { a = Range(zero, n, one) b = Neg(a) }>
        z = Add(r, y) }""")
    assert run(True, [0, 0, 0]) == [[0, 1, 2], [0, 2, 4]]
    assert run(False, [0, 0, 0]) == [[0, -1, -2], [0, 0, 0]]


@pytest.mark.parametrize("size", [3, "n"])
def test_an_invalid_arm_fails_only_if_it_runs(size):
    run = compiled(f"""(bool c, float[{size}] x) => (y) <int64[1] s = {{2}}> {{
        y = If(c) <then_branch = t () => (a) {{ a = Reshape(x, s) }}, else_branch = e () => (a) {{ a = Neg(x) }}> }}""")
    with pytest.raises(gk.KilnError, match="Reshape_0"):
        run(True, [1, 2, 3])
    assert run(False, [1, 2, 3]) == [[-1, -2, -3]]


def test_a_known_condition_picks_its_arm_and_a_rank_asks_for_one():
    model = parse("""(bool c, float[1, 2] x) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Squeeze(x) }, else_branch = e () => (x) { }> }""")
    with pytest.raises(gk.UnsupportedError, match="rank 2 or 1") as error:
        gk.compile(model)
    assert error.value.inputs == ("c",)
    graph = import_model(model, Signature(constants={"c": True}))
    assert graph.outputs[0].shape == (2,) and not any(isinstance(node.op, ops.Branch) for node in graph.nodes)


def test_an_input_that_decides_axes_is_traced_out_of_an_arm():
    model = parse("""(bool c, float[2] x, int64[1] k) => (y) { m = Abs(k)
        y = If(c) <then_branch = t () => (a) { a = Unsqueeze(x, m) }, else_branch = e () => (x) { }> }""")
    with pytest.raises(gk.UnsupportedError, match=r"constants=\{'k': \.\.\.\}"):
        gk.compile(model)


def test_carried_values_grow_and_swap():
    run = compiled("""(int64 m, float[n] x, float[1] w) => (a, b, sums) {
        a, b, sums = Loop(m, "", x, w) <body = l (i, c, p, q) => (c, q, r, s) {
            r = Concat<axis=0>(p, w)  s = ReduceSum<keepdims=0>(r) }> }""")
    assert run(3, [1, 2], [5]) == [[5, 5], [1, 2, 5, 5], [8, 10, 13]]
    assert run(0, [1, 2], [5]) == run(-1, [1, 2], [5]) == [[1, 2], [5], []]


def test_nested_loops_capture_from_every_level():
    run = compiled("""(int64 m, int64 k) => (y, rows) <int64 zero = {0}, bool yes = {1}> {
        y, rows = Loop("", yes, zero) <body = outer (i, c, total) => (more, next, next) {
            next = Loop(i, "", total) <body = inner (j, d, t) => (d, u) { v = Mul(j, k)  u = Add(t, v) }>
            more = Less(i, m) }> }""")
    assert run(3, 10) == [40, [0, 0, 10, 40]]


def test_a_known_trip_count_needs_no_measure():
    model = parse("""(float[n, 2] x) => (y) <bool yes = {1}> { m = Size(x)
        y = Loop(m, yes) <body = l (i, c) => (d, r) { d = Identity(c)  r = Neg(x) }> }""")
    graph = import_model(model, Signature())
    assert not graph.measures and str(graph.outputs[0].type) == "float32[2*n, n, 2]"


def test_a_scan_output_must_keep_its_shape():
    run = compiled("""(int64 m) => (y) <int64 zero = {0}, int64 two = {2}, int64 one = {1}> {
        y = Loop(m, "") <body = l (i, c) => (c, r) { n = Max(i, two)  r = Range(zero, n, one) }> }""")
    with pytest.raises(gk.RunError, match="changes shape"):
        run(4)
    assert run(3) == [[[0, 1]] * 3]


def test_an_invalid_body_fails_only_if_it_runs():
    run = compiled("""(int64 m, float[3] x) => (y) <int64[1] s = {2}> {
        y = Loop(m, "") <body = l (i, c) => (c, float[2] r) { r = Reshape(x, s) }> }""")
    with pytest.raises(gk.RunError, match="cannot reshape"):
        run(1, [1, 2, 3])
    assert run(0, [1, 2, 3]) == [[]]


@pytest.mark.parametrize("length", [0, 3])
def test_scan_axes_and_directions(length):
    run = compiled("""(float[2] s, float[2, n] x) => (t, y, z) {
        t, y, z = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
            scan_output_axes=[1, 0], scan_output_directions=[1, 0],
            body = b (p, q) => (r, r, q) { r = Add(p, q) }> }""")
    x = X[:length]
    assert run([0, 0], x.T) == [x.sum(0).tolist(), x[::-1].cumsum(0)[::-1].T.tolist(), x[::-1].tolist()]


def test_scan_of_opset_8_has_batches_and_lengths():
    text = """(int64[b] n, float[b] s, float[b, m] x) => (t, y) {
        t, y = Scan(n, s, x) <num_scan_inputs=1, directions=[1], body = f (p, q) => (r, r) { r = Add(p, q) }> }"""
    run = compiled(text, opset=8)
    assert run([2, 1, 0], [0, 0, 7], X) == [[1, 2, 7], [[1, 1], [2, 0], [0, 0]]]
    with pytest.raises(gk.RunError):
        run([2, 3, 0], [0, 0, 7], X)


def test_a_sequence_grows_in_a_loop():
    run = compiled("""(int64 m, int64 k) => (y, z, n) <int64 zero = {0}, int64 one = {1}> {
        e = SequenceEmpty<dtype=7>()
        s = Loop(m, "", e) <body = l (i, c, p) => (c, q) { r = Range(zero, i, one)  q = SequenceInsert(p, r, zero) }>
        y = ConcatFromSequence<axis=0>(s)  t = SequenceErase(s, zero)  z = SequenceAt(t, k)  n = SequenceLength(t) }""")
    for inputs in [(4, 3), (4, -4), (0, 0)]:
        with pytest.raises(gk.RunError):
            run(*inputs)
    assert run(4, -3) == [[0, 1, 2, 0, 1, 0], [0, 1], 3]


@pytest.mark.parametrize("rows", [3, "n"])
def test_split_map_and_stack(rows):
    run = compiled(f"""(float[{rows}, 2] x, int64 k) => (y, z) {{
        s = SplitToSequence<keepdims=0>(x)
        t = SequenceMap(s, s) <body = f (p, q) => (r) {{ r = Mul(p, q) }}>
        y = ConcatFromSequence<axis=-1, new_axis=1>(t)  z = SequenceAt(s, k) }}""")
    assert run(X, -2) == [(X * X).T.tolist(), [2, 3]]


@pytest.mark.parametrize(("declared", "split", "last"), [("int64", 2, [[4], [5]]), ("int64[k]", [3, 0], [[], []])])
def test_splits_from_data(declared, split, last):
    run = compiled(f"""(float[2, n] x, {declared} k) => (y, z) <int64 back = {{-1}}> {{
        s = SplitToSequence<axis=1>(x, k)  y = ConcatFromSequence<axis=1>(s)  z = SequenceAt(s, back) }}""")
    assert run(X.T, split) == [X.T.tolist(), last]
    with pytest.raises(gk.RunError):
        run(X.T, np.multiply(split, 0))


def test_an_optional_from_a_branch():
    run = compiled("""(bool c, bool d, float[n] x) => (has, y) {
        o = If(c) <then_branch = t () => (a) { a = Optional(x) },
                   else_branch = e () => (a) { a = Optional<type = float[n]>() }>
        has = OptionalHasElement(o)
        y = If(d) <then_branch = t () => (a) { a = OptionalGetElement(o) }, else_branch = e () => (x) { }> }""")
    assert run(True, True, [1]) == [True, [1]]
    assert run(False, False, [1]) == [False, [1]]
    with pytest.raises(gk.RunError, match="optional is empty"):
        run(False, True, [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (y) { s = SequenceConstruct(x)  y = Neg(s) }", "must be a tensor"),
        ("(float[2] x) => (y) { y = SequenceLength(x) }", "cannot be float32"),
        ("(float[2] x) => (y) <int64 k = {1}> { s = SequenceConstruct(x)  y = SequenceAt(s, k) }", "out of range"),
        ('(int64 m) => (y) { y = Loop(m, "") <body = l (i) => (i, i) { }> }', "takes 1 inputs"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(gk.ModelError, match=message):
        gk.compile(parse(text))


@pytest.mark.parametrize(("arm", "want"), [("Neg(x)", [-1, 0, -3]), ("Compress(x, some)", [1, 3])])
def test_a_condition_that_only_the_passes_find_constant(arm, want):
    """Dequantisation is folded late. The second arm measures a size, so its branch stays, with a weight for control."""
    run = compiled(f"""(float[n] x) => (float[?] y) <int8[1, 1] codes = {{3}}, float scale = {{0.5}}> {{
        real = DequantizeLinear(codes, scale)  go = Cast<to=9>(real)  some = Cast<to=9>(x)
        y = If(go) <then_branch = a () => (float[?] p) {{ p = {arm} }},
                    else_branch = b () => (float[?] q) {{ q = Exp(x) }}>
    }}""")
    assert run([1, 0, 3]) == [want]
