"""Weights of 16 bits or fewer stay as small as their source, and give what ONNX Runtime gives."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from oracle import assert_close, normal

import graphkiln as gk

N, K = 208, 320
X, PICKS = normal(2, 9, K), np.array([[3, 0, N - 1], [-1, 77, 3]])


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, int(limits.max) + 1, shape).astype(dtype)


def node(op_type, inputs, output, **attributes):
    domain = "com.microsoft" * (not onnx.defs.has(op_type))
    return helper.make_node(op_type, inputs, [output], domain=domain, **attributes)


def model_of(nodes, x, **weights):
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]])
    constants = [numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items() if w is not None]
    for each in nodes:
        each.input[:] = ["" if weights.get(name, 0) is None else name for name in each.input]
    graph = helper.make_graph(nodes, "g", [port], [helper.make_empty_tensor_value_info("y")], constants)
    opsets = [helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def check(model, x, growth=1.1, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    # Its optimiser would round the activations of a DequantizeLinear's product.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})
    compiled = gk.compile(model, checked=True)
    assert_close(result := compiled.run([x])["y"], expected, tolerance)
    assert compiled.memory.weight_bytes <= growth * model.ByteSize()
    return result


def n_bits(x=X, bits=4, block=32, zeros=None, groups=None, scales="f4", **attributes):
    blocks = -(-x.shape[-1] // block)
    zeros = {"packed": codes("u1", N, -(-blocks * bits // 8)), "float": normal(N, blocks) + 8}.get(zeros)
    product = node("MatMulNBits", [*"xbszg"], "y", K=x.shape[-1], N=N, bits=bits, block_size=block, **attributes)
    packed, factors = codes("u1", N, blocks, block * bits // 8), (normal(N, blocks) / 8).astype(scales)
    return model_of([product], x, b=packed, s=factors.astype(x.dtype), z=zeros, g=groups)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, None), (2, 16, "packed"), (8, 64, None), (4, 16, "float"), (8, 256, "packed"), (4, 128, "packed")],
)
def test_matmul_n_bits(bits, block, zeros):
    check(n_bits(X, bits, block, zeros), X)


@pytest.mark.slow
def test_only_accuracy_level_4_rounds():
    exact, rounded = check(n_bits(accuracy_level=3), X), check(n_bits(accuracy_level=4), X, tolerance=1e-2)
    assert 1e-4 < abs(exact - rounded).max() / abs(exact).max() < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16])
def test_scales_that_fit_in_16_bits_take_no_more(stored):
    check(n_bits(scales=stored), X, growth=0.92)


@pytest.mark.slow
def test_float16():
    check(n_bits(x := X.astype("f2")), x, tolerance=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("even", [True, False])
def test_groups_of_features(even):
    random = np.random.default_rng(0)
    groups = random.permutation(K) // 32 if even else random.integers(0, K // 32, K)
    check(n_bits(groups=groups.astype("i4")), X)


@pytest.mark.slow
def test_bitsandbytes():
    product = node("MatMulBnb4", [*"xbs"], "y", K=K, N=N, block_size=64, quant_type=1)
    check(model_of([product], X, b=codes("u1", N * K // 2), s=normal(N * K // 64)), X)


def test_a_table_that_is_also_multiplied_by_is_stored_once(tmp_path):
    nodes = [
        node("Reshape", ["b", "shape"], "table"),
        node("GatherBlockQuantized", ["table", *"xsz"], "rows", block_size=32),
        node("MatMulNBits", ["rows", *"bsz"], "y", K=K, N=N, block_size=32),
    ]
    weights = {"b": codes("u1", N, K // 32, 16), "s": normal(N, K // 32), "z": codes("u1", N, K // 64)}
    check(model := model_of(nodes, PICKS, shape=np.array([N, -1]), **weights), PICKS)
    onnx.save(model, tmp_path / "tied.onnx")
    assert gk.check(tmp_path / "tied.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "zeros"), [(ml_dtypes.int4, False), (ml_dtypes.uint4, True)])
def test_a_table_of_4_bit_integers(dtype, zeros):
    lookup = node("GatherBlockQuantized", [*"bxsz"], "y", block_size=64)
    weights = {"b": codes(dtype, N, K), "s": normal(N, K // 64), "z": codes(dtype, N, K // 64) if zeros else None}
    check(model_of([lookup], PICKS, **weights), PICKS)


@pytest.mark.parametrize(
    ("user", "dtype", "axis", "block", "zeros", "growth"),
    [
        ("MatMul", ml_dtypes.int4, 0, 32, False, 1.1),
        ("MatMul", ml_dtypes.uint4, -2, 64, True, 1.1),
        ("MatMul", ml_dtypes.int2, 0, 16, True, 1.15),
        ("MatMul", ml_dtypes.int4, 1, 0, True, 1.15),
        ("MatMul", ml_dtypes.int4, None, 0, False, 1.15),
        ("MatMul", np.uint8, 0, 160, True, 1.15),
        ("Gemm", np.int8, 1, 32, True, 1.1),
        ("Gemm", ml_dtypes.uint4, 0, 0, False, 1.15),
        ("left", ml_dtypes.int4, 1, 64, False, 1.1),
        ("Transpose", ml_dtypes.int4, 1, 1000, False, 1.15),
        ("Gather", ml_dtypes.uint4, 0, 0, True, 1.2),
        # These blocks fit no format.
        ("MatMul", np.int8, 0, 20, True, 1.1),
        ("MatMul", ml_dtypes.int4, 1, 32, False, 2),
        ("Gather", ml_dtypes.int4, 0, 16, True, 2),
        ("Gather", ml_dtypes.int4, 1, 32, False, 1.1),
    ],
)
def test_dequantised_weights(user, dtype, axis, block, zeros, growth):
    shape = [K, N] if user == "MatMul" else [N, K]
    grid = [] if axis is None else [shape[axis]]
    if block:
        grid = [*shape]
        grid[axis] = -(-shape[axis] // block)
    users = {
        "MatMul": [node("MatMul", ["x", "w"], "y")],
        "Gemm": [node("Gemm", ["x", "w"], "y", transB=1, alpha=0.5)],
        "Transpose": [node("Transpose", ["w"], "t"), node("MatMul", ["x", "t"], "y")],
        "left": [node("MatMul", ["w", "x"], "y")],
        "Gather": [node("Gather", ["w", "x"], "y")],
    }
    nodes = [node("DequantizeLinear", [*"bsz"], "w", axis=axis or 0, block_size=block), *users[user]]
    x = {"Gemm": X[0], "left": normal(2, K, 5), "Gather": PICKS}.get(user, X)
    weights = {"b": codes(dtype, *shape), "s": normal(*grid), "z": codes(dtype, *grid) if zeros else None}
    check(model_of(nodes, x, **weights), x, growth)


def test_halves_that_are_cast_before_use():
    nodes = [node("Cast", [name], name.upper(), to=onnx.TensorProto.FLOAT) for name in "tw"]
    nodes += [node("Gather", ["T", "x"], "rows"), node("MatMul", ["rows", "W"], "y")]
    check(model_of(nodes, PICKS, t=normal(N, K).astype("f2"), w=normal(K, N).astype(ml_dtypes.bfloat16)), PICKS)


@pytest.mark.slow
def test_both_arms_of_a_branch_share_packed_weights():
    def arm(name, x):
        nodes = [node(x, ["x"], f"{name}_x"), node("MatMulNBits", [f"{name}_x", *"bs"], name, K=K, N=N, block_size=32)]
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)])

    nodes = [node("ReduceMax", ["x"], "top", keepdims=0), node("Cast", ["top"], "flag", to=onnx.TensorProto.BOOL)]
    nodes.append(node("If", ["flag"], "y", then_branch=arm("first", "Abs"), else_branch=arm("later", "Neg")))
    check(model_of(nodes, X, b=codes("u1", N, K // 32, 16), s=normal(N, K // 32)), X)
