"""Users' own operators, for each front end, as compositions and as kernels."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import parser

import graphkiln as gk

X = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)
MINDIR = Path(__file__).parents[1] / "mindir" / "fixtures"


@pytest.fixture
def register():
    made = []

    def add(frontend, name, function, **options):
        assert gk.register_op(frontend, name, **options)(function) is function
        made.append((frontend, name, options))

    yield add
    for frontend, name, options in made:
        gk.unregister_op(frontend, name, **options)


def scale(x, *, factor=2.0):
    return x * factor


def scale_by_kernel(x, *, factor=2.0):
    def emit(k, x, y):
        for i in k.items(x.size):
            y.flat[i] = x.flat[i] * factor

    return gk.call_kernel(emit, [x], [(x.dtype, x.shape)])


def onnx_model(body, outputs="float[N, 4] y"):
    return parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20, "my" : 1]> g (float[N, 4] x) => ({outputs}) {{ {body} }}'
    )


@pytest.mark.parametrize("function", [scale, scale_by_kernel])
def test_onnx(register, function):
    model = onnx_model("a = my.Scale <factor = 3.0> (x)\n b = my.Scale (a)\n y = Neg(b)")
    with pytest.raises(gk.UnsupportedError, match=r"my\.Scale: 2 nodes \('Scale_0', 'Scale_1'\)\n.*register_op"):
        gk.compile(model)
    register("onnx", "Scale", function, domain="my")
    np.testing.assert_allclose(gk.compile(model).run([X])["y"], X * -6, 1e-6)


def test_onnx_attributes_optional_inputs_and_several_outputs(register):
    def split(x, absent, again, *, words, table, sizes):
        assert (absent, words, sizes, table.tolist()) == (None, ("a", "b"), (1, 2), [5.0])
        return x + table, again.sum(1), x

    register("onnx", "Split", split, domain="my")
    body = 'y, z = my.Split <words = ["a", "b"], sizes = [1, 2], table = float[1] {5}> (x, , x)'
    results = gk.compile(onnx_model(body, "float[N, 4] y, float[N] z")).run([X])
    np.testing.assert_allclose(results["y"], X + 5)
    np.testing.assert_allclose(results["z"], X.sum(1), 1e-6)


def test_a_built_in_is_overridden_and_comes_back():
    model = onnx_model("y = Relu(x)")
    gk.register_op("onnx", "Relu", domain="ai.onnx")(scale)
    try:
        np.testing.assert_equal(gk.compile(model).run([X])["y"], X * 2)
    finally:
        gk.unregister_op("onnx", "Relu")
    np.testing.assert_equal(gk.compile(model).run([X])["y"], np.maximum(X, 0))
    with pytest.raises(gk.OptionError, match="nothing is registered for 'Relu'"):
        gk.unregister_op("onnx", "Relu")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x, "attributes.*factor.*do not fit"),
        (lambda x, y, factor: x, "1 input.*do not fit"),
        (lambda x, factor: {}[factor], "raised KeyError"),
        (lambda x, factor: None, "must return arrays, not NoneType"),
        (lambda x, factor: (), "one for each output"),
        (lambda x, factor: x @ x[:, :3].T[:2], "matmul"),
        (lambda x, factor: gk.call_kernel(lambda k, x, y: 1 / 0, [x], [(x.dtype, x.shape)]), "ZeroDivisionError"),
    ],
)
def test_mistakes_name_the_node(register, function, words):
    register("onnx", "Scale", function, domain="my")
    with pytest.raises(gk.ModelError, match=f"node 'Scale_0'.*{words}"):
        gk.compile(onnx_model("y = my.Scale <factor = 3.0> (x)"), dims={"N": 3})


def test_a_failure_at_run_time_names_the_node(register):
    register("onnx", "Pick", lambda x: np.take(x, x[0].astype(int) * 9, 1), domain="my")
    with pytest.raises(gk.RunError, match="node 'Pick_0'"):
        gk.compile(onnx_model("y = my.Pick(x)")).run([X])


@pytest.mark.parametrize(
    ("arguments", "options", "function", "words"),
    [
        (("onxx", "A"), {}, scale, "Did you mean 'onnx'"),
        (("onnx", ""), {}, scale, "name"),
        (("onnx", "A"), {"mode": "training"}, scale, "no modes"),
        (("mindir", "A"), {"mode": "eval"}, scale, "'inference' or 'training'"),
        (("mindir", "A"), {"domain": "my"}, scale, "only for ONNX"),
        (("torch", "scale"), {}, scale, "mylib.scale"),
        (("onnx", "A"), {}, 3, "takes a Python function"),
    ],
)
def test_bad_registrations(arguments, options, function, words):
    with pytest.raises(gk.OptionError, match=words):
        gk.register_op(*arguments, **options)(function)


def test_registering_imports_no_framework():
    program = """
import sys, graphkiln as gk
for frontend in ("onnx", "mindir", "torch"):
    gk.register_op(frontend, "my.op")(lambda x: x)
assert not {"torch", "onnx", "google.protobuf"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def relu_by_kernel(x):
    def emit(k, x, y):
        for i in k.items(x.size):
            y.flat[i] = np.maximum(x.flat[i], 0)

    return gk.call_kernel(emit, [x], [(x.dtype, x.shape)])


@pytest.mark.parametrize("function", [lambda x: np.maximum(x, 0), relu_by_kernel])
def test_mindir(register, tmp_path, function):
    def bias_add(x, bias, *rest):
        return x + bias.reshape(-1, *[1] * (x.ndim - 2))

    path = tmp_path / "renamed.mindir"
    path.write_bytes((MINDIR / "lenet" / "model.mindir").read_bytes().replace(b"ReLU", b"Mine"))
    with pytest.raises(gk.UnsupportedError, match="Mine"):
        gk.compile(path)
    register("mindir", "Mine", lambda x: -x, mode="training")
    register("mindir", "Mine", function, mode="inference")
    register("mindir", "BiasAdd", bias_add)
    case = np.load(MINDIR / "lenet" / "case.npz")
    (result,) = gk.compile(path).run([case["in0"]]).values()
    np.testing.assert_allclose(result, case["out0"], 1e-3, 5e-4)


def test_mindir_attributes_and_mistakes(register):
    def pool(x, *, kernel_size, **others):
        assert "strides" in others
        raise ValueError(kernel_size)

    register("mindir", "MaxPool", pool)
    with pytest.raises(gk.ModelError, match=r"MaxPool.*pool raised ValueError: \(1, 1, 2, 2\)"):
        gk.compile(MINDIR / "lenet" / "model.mindir")


@pytest.fixture(scope="module")
def program():
    torch = pytest.importorskip("torch")

    @torch.library.custom_op("kilntest::scale", mutates_args=())
    def op(x: torch.Tensor, factor: float = 5.0, training: bool = True) -> torch.Tensor:
        return x * factor * (1 if training else -1)

    op.register_fake(lambda x, factor=5.0, training=True: torch.empty_like(x))

    class Module(torch.nn.Module):
        def forward(self, x):
            return op(op(x), 3.0, False) + 1

    return torch.export.export(Module(), (torch.from_numpy(X),))


@pytest.mark.parametrize("function", [scale, scale_by_kernel])
def test_torch(register, program, function):
    with pytest.raises(gk.UnsupportedError, match=r"kilntest\.scale"):
        gk.compile(program)
    register("torch", "kilntest::scale", function, mode="training")
    register("torch", "kilntest.scale", lambda x, factor, training: -function(x, factor=factor))
    (result,) = gk.compile(program).run([X]).values()
    np.testing.assert_allclose(result, X * -15 + 1, 1e-6)


def test_torch_overrides_and_mistakes(register, program):
    register("torch", "kilntest.scale", lambda x, **attributes: x)
    register("torch", "aten.add", lambda a, b: a - b)
    np.testing.assert_equal(*gk.compile(program).run([X]).values(), X - 1)
    register("torch", "kilntest.scale.default", lambda x, *rest: x.T)
    with pytest.raises(gk.ModelError, match=r"node 'scale'.*gives float32\[4, 3\], but PyTorch has"):
        gk.compile(program)
