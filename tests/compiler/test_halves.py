"""float16 and bfloat16 graphs keep float32 between operators, and round only where they must."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import graphkiln as gk
from graphkiln import onnx_backend

# The squares are beyond float16, and their roots are exact.
X = np.array([[300, -400, 500, 600], [700, 800, -900, 1000]], np.float16)
K = np.array([300, 400, 500, 600], np.float16)
WIDE = X.astype(np.float32)


def parse(signature, body, stored="", **weights):
    text = f'<ir_version: 9, opset_import: ["": 20]> g {signature} {f"<{stored}>" if stored else ""} {{{body}}}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def assert_halves(results, expected):
    for (name, ours), theirs in zip(results.items(), expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs).astype(ours.dtype), rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("fuse", [True, False])
def test_nothing_overflows_between_operators(fuse):
    cases = {
        "norm": ("s = ReduceSum(p, one) d = Sqrt(s) norm = Div(x, d)", WIDE / np.linalg.norm(WIDE, axis=1)[:, None]),
        "product": ("t = Transpose(x) m = MatMul(x, t) a = Abs(m) product = Sqrt(a)", abs(WIDE @ WIDE.T) ** 0.5),
        "moved": ("c = Concat<axis=0>(p, p) g = Gather(c, rows) moved = Sqrt(g)", abs(WIDE[[1, 0, 0]])),
        "pooled": (
            "i = Unsqueeze(x, front) v = Conv(i, w) b = Abs(v) o = MaxPool<kernel_shape=[1, 2]>(b) q = Sqrt(o)"
            " pooled = Squeeze(q, front)",
            (400 * abs(WIDE[:, 1:])) ** 0.5,
        ),
        "running": ("u = CumSum(p, one) running = Sqrt(u)", np.cumsum(WIDE**2, 1) ** 0.5),
        "attended": ("e = Softmax(m) attended = MatMul(e, x)", WIDE),
        "folded": ("k2 = Mul(k, k) k3 = Transpose(k2) k4 = Sqrt(k3) folded = Add(x, k4)", WIDE + K),
        "scaled": ("scaled = Div(p, k2)", (WIDE / K) ** 2),
        "tiny": ("r = Reciprocal(p) r2 = Mul(r, r) r3 = Mul(r2, p) tiny = Mul(r3, p)", np.ones_like(WIDE)),
    }
    model = parse(
        f"(float16[n, 4] x) => ({', '.join(f'float16[?, ?] {name}' for name in cases)})",
        "p = Mul(x, x) " + " ".join(body for body, _ in cases.values()),
        "int64[1] one = {1}, int64[2] front = {0, 1}, int64[3] rows = {3, 0, 2}",
        w=np.full((1, 1, 1, 1), 400, np.float16),
        k=K,
    )
    results = gk.compile(model, fuse=fuse, checked=True).run([X])
    assert_halves(results, [expected for _, expected in cases.values()])


def test_nothing_overflows_across_control_flow():
    model = parse(
        "(float16[2, 4] x, bool c, int64 n) => (float16[2, 4] a, float16[2, 4] b, float16[?, 2, 4] s, float16[?, 4] j)",
        """p = Mul(x, x)
        chosen = If(c) <then_branch = t () => (float16[2, 4] y) {y = Add(p, p)},
                        else_branch = e () => (float16[2, 4] z) {z = Identity(x)}>
        a = Sqrt(chosen)
        empty = SequenceEmpty<dtype=10>()
        total, all, list = Loop(n, c, x, empty) <body = l (int64 i, bool go, float16[2, 4] v, seq(float16[2, 4]) items)
            => (bool on, float16[2, 4] w, seq(float16[2, 4]) more, float16[2, 4] each) {
            on = Identity(go) w = Add(v, p) more = SequenceInsert(items, w) each = Identity(w)}>
        b = Sqrt(total) s = Sqrt(list) joined = ConcatFromSequence<axis=0>(all) j = Sqrt(joined)""",
    )
    results = gk.compile(model, checked=True).run([X, np.array(True), np.array(2)])
    totals = np.stack([WIDE + WIDE**2, WIDE + 2 * WIDE**2]) ** 0.5
    assert_halves(results, [abs(WIDE) * 2**0.5, totals[1], totals, totals.reshape(4, 4)])


def test_a_sequence_of_halves_is_an_output():
    model = parse(
        "(float16[2, 4] x, int64 n) => (seq(float16[2, 4]) all)",
        """empty = SequenceEmpty<dtype=10>()
        all = Loop(n, , empty) <body = l (int64 i, bool go, seq(float16[2, 4]) items)
            => (bool on, seq(float16[2, 4]) more) {on = Identity(go) w = Neg(x) more = SequenceInsert(items, w)}>""",
    )
    (items,) = onnx_backend.prepare(model).run([X, np.array(2)])
    np.testing.assert_array_equal(items, [-X, -X], strict=True)


def test_casts_round_as_in_onnx_runtime():
    model = parse(
        "(float16[2, 4] x, float[3] f) => (float[3] asked, float[3] brain, float[2, 4] up, float16[2, 4] blocked,"
        " float[2, 4] again, float16[2, 4] p, float16[2, 4] root, float[3] folded)",
        """h = Cast<to=10>(f) asked = Cast<to=1>(h) b = Cast<to=16>(f) brain = Cast<to=1>(b)
        p2 = Mul(x, x) up = Cast<to=1>(p2)
        p3 = Mul(x, x) opened = Cast<to=1>(p3) m = Max(opened, opened) closed = Cast<to=10>(m) blocked = Sqrt(closed)
        w = Cast<to=1>(x) square = Mul(w, w) down = Cast<to=10>(square) again = Cast<to=1>(down)
        p = Mul(x, x) root = Sqrt(p)
        kh = Cast<to=10>(k) folded = Cast<to=1>(kh)""",
        "float[3] k = {100000, 1.0001, 2049}",
    )
    feed, options = {"x": X, "f": np.array([1e5, 1.0001, 2049], np.float32)}, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    for ours, theirs in zip(gk.compile(model).run(feed).values(), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_numpy_code_rounds_where_it_asks():
    def function(x, f):
        square = x * x
        guarded = np.isinf(square), np.nan_to_num(square)
        return np.sqrt(square), f.astype(np.float16) - np.float16(2048), *guarded

    f = np.array([2049, 1e5], np.float32)
    with np.errstate(over="ignore"):
        expected = abs(X), f.astype(np.float16) - np.float16(2048), np.isinf(X * X), np.nan_to_num(X * X)
    results = gk.jit(function)(X, f)
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pytorch_rounds_conversions_buffers_and_bits(dtype):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kept", torch.zeros(4, dtype=dtype))

        def forward(self, x, f):
            asked = f.to(dtype).float(), self.kept - 4096, (x / 3).view(torch.int16), x == 0.1
            self.kept.copy_(x + 4096)
            return (x + 4096) - 4096, *asked

    x, f = torch.tensor([1, 0.1, 3, 5], dtype=dtype), torch.tensor([2049.0, 1e5])
    half = np.float16 if dtype is torch.float16 else ml_dtypes.bfloat16
    module = Module()
    with gk.Executor(gk.compile(torch.export.export(Module(), (x, f)))) as executor:
        for _ in range(2):
            results = executor.run([x.float().numpy().astype(half), f.numpy()])
            expected = [((x.float() + 4096) - 4096).to(dtype), *module(x, f)[1:]]
    for ours, theirs in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(ours.astype(np.float32), theirs.float().numpy())


def test_tables_and_large_constants_stay_narrow(tmp_path):
    random = np.random.default_rng(0)
    table, offsets = (random.standard_normal(shape).astype(np.float16) for shape in [(4096, 64), (4096, 64)])
    body = "e = Gather(table, i) s = Add(e, offsets) y = Mul(s, s)"
    model = gk.compile(parse("(int64[4096] i) => (float16[4096, 64] y)", body, table=table, offsets=offsets))
    model.save(tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < 1.1 * (table.nbytes + offsets.nbytes)
    rows = random.permutation(4096)
    assert_halves(model.run([rows]), [(table[rows].astype(np.float32) + offsets) ** 2])
