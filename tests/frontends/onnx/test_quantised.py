"""Quantised and packed operators: exactness, symbolic sizes, every block format, and com.microsoft's."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from oracle import normal

import graphkiln as gk
from graphkiln.base.dtypes import CODED, F8E4M3FNUZ, F8E8M0, I4
from graphkiln.frontends.onnx.gguf import FORMATS
from graphkiln.frontends.onnx.tensors import ELEMENT_TYPES, Storage, read_tensor

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
f32, u8, i8 = np.float32, np.uint8, np.int8


def model_of(op_type, x, *weights, dims=None, opset=29, domain="", **attributes):
    """One node whose first input is fed, and whose others are constants."""
    names = ["" if w is None else f"w{n}" for n, w in enumerate(weights)]
    node = helper.make_node(op_type, ["x", *names], ["y"], domain=domain, **attributes)
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), dims or x.shape)
    constants = [numpy_helper.from_array(np.asarray(w), name) for w, name in zip(weights, names) if name]
    graph = helper.make_graph([node], "g", [port], [helper.make_empty_tensor_value_info("y")], constants)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run(model, x):
    return gk.compile(model, checked=True).run([x])["y"]


def assert_as_reference(op_type, x, *weights, **options):
    model = model_of(op_type, x, *weights, **options)
    got, (want,) = run(model, x), ReferenceEvaluator(model).run(None, {"x": x})
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.astype(float), want.astype(float), strict=True)
    return got


def codes(*shape, low=0, high=256, dtype=u8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize(
    ("depth", "shape"), [(1500, ["m", 1500]), (1500, [5, "k"]), (20000, None)], ids=["sliced", "symbolic", "too deep"]
)
def test_a_product_beyond_the_precision_of_float32_is_exact(depth, shape):
    a, b = codes(5, depth, low=250), codes(depth, 19, low=250)
    got = run(model_of("MatMulInteger", a, b, u8(1), zeros := codes(19, high=3), dims=shape), a)
    np.testing.assert_array_equal(got, (a.astype(int) - 1) @ (b.astype(int) - zeros))


def test_zero_points_by_row():
    a, b, zeros = codes(3, 3), codes(3, 4, dtype=i8), codes(3)
    np.testing.assert_array_equal(run(model_of("MatMulInteger", a, b, zeros), a), (a.astype(int) - zeros[:, None]) @ b)


@pytest.mark.parametrize(("channels", "group"), [(64, 1), (80, 2), (8, 8)])
def test_an_integer_convolution_is_exact(channels, group):
    x, filters = codes(1, channels, 16, 16, low=240), codes(64, channels // group, 3, 3, low=240)
    options = {"pads": [1, 1, 1, 1], "group": group}
    got = run(model_of("ConvInteger", x, filters, u8(3), dims=["n", channels, 16, 16], **options), x)
    np.testing.assert_array_equal(got, run(model_of("Conv", x - 3.0, filters * 1.0, **options), x - 3.0))


@pytest.mark.parametrize("dtype", [np.dtype(i8), np.dtype(np.uint16), I4.numpy], ids=str)
def test_a_short_last_block_with_a_symbolic_size(dtype):
    x, scale, zero = normal(3, 10) * 9, abs(normal(3, 3)) + 0.1, codes(3, 3, high=4).astype(dtype)
    options = {"axis": -1, "block_size": 4, "dims": ["n", 10]}
    quantised = assert_as_reference("QuantizeLinear", x, scale, zero, **options)
    assert assert_as_reference("DequantizeLinear", quantised, scale, zero, **options).dtype == f32


def test_quantising_saturates_infinity():
    x = f32([-np.inf, -1e30, -0.5, 0.5, 1.5, 1e30, np.inf])
    assert run(model_of("QuantizeLinear", x, f32(1), i8(1), opset=10), x).tolist() == [-128, -128, 1, 1, 3, 127, 127]


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ({"round_mode": "up"}, [2.0**-127, 2.0**-126, 2, 2, 2.0**127, 2.0**127, np.nan]),
        ({"round_mode": "down"}, [2.0**-127, 2.0**-127, 1, 1, 2.0**127, 2.0**127, np.nan]),
        ({"round_mode": "nearest", "saturate": 0}, [np.nan, 2.0**-127, 1, 2, np.nan, np.nan, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(attributes, want):
    x = f32([0, 1.25 * 2.0**-127, 1.25, 1.5, 3e38, np.inf, np.nan])
    got = run(model_of("Cast", x, to=TensorProto.FLOAT8E8M0, **attributes), x)
    assert got.dtype == F8E8M0.numpy
    np.testing.assert_array_equal(got.astype(float), want)


@pytest.mark.parametrize(("opset", "infinity"), [(19, np.nan), (24, F8E4M3FNUZ.largest)])
def test_infinity_saturates_only_in_later_opsets(opset, infinity):
    x = f32([np.inf, -1e9])
    got = run(model_of("Cast", x, to=TensorProto.FLOAT8E4M3FNUZ, opset=opset), x)
    np.testing.assert_array_equal(got.astype(float), [infinity, -240])


@pytest.mark.parametrize("code", [code for code, dtype in ELEMENT_TYPES.items() if dtype in CODED])
def test_coded_tensors_are_read_in_both_forms(code):
    array = np.array([[1, 0.5, 1], [0.5, 0.5, 1], [1, 1, 0.5]]).astype(ELEMENT_TYPES[code].numpy)
    for tensor in (numpy_helper.from_array(array), helper.make_tensor("t", code, array.shape, array)):
        assert read_tensor(tensor, Storage(None)).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("radix", "group", "word"), [(4, 1, 2), (32, 1, 12), (3, 5, 12), (5, 3, 2), (3, 39, 2), (200, 5, 12)]
)
def test_packing_with_symbolic_sizes(radix, group, word):
    x, options = codes(43, 3, high=radix), {"radix": radix, "group_size": group, "axis": 0, "dims": ["n", "m"]}
    words = assert_as_reference("Pack", x, output_type=word, **options)
    np.testing.assert_array_equal(run(model_of("Unpack", words, np.int64(43), **options), words), x)


@pytest.mark.parametrize("name", FORMATS)
def test_block_formats(name):
    x, shape = codes(6 * FORMATS[name].size), [3, 2 * FORMATS[name].elements]
    assert assert_as_reference("DequantizePacked", x, format=f"gguf:{name}", shape=shape).shape == tuple(shape)


SCALE, ZERO, IMAGE = f32(0.02), u8(120), codes(2, 5, 6, 6)
MICROSOFT = [
    ("QuantizeLinear", normal(2, 3), [f32([0.1, 0.2, 0.3]), i8([1, 2, 3])], {"axis": 1}),
    ("DequantizeLinear", IMAGE, [SCALE, ZERO], {}),
    ("QLinearAdd", IMAGE, [SCALE, ZERO, codes(6), f32(0.03), u8(7), f32(0.07), ZERO], {}),
    ("QLinearMul", IMAGE, [SCALE, ZERO, codes(5, 1, 1), SCALE, ZERO, f32(0.07)], {}),
    ("QLinearSigmoid", IMAGE, [SCALE, ZERO, f32(1 / 256), u8(0)], {}),
    ("QLinearGlobalAveragePool", IMAGE, [SCALE, ZERO, f32(0.01), ZERO], {"channels_last": 1}),
    ("QLinearAveragePool", IMAGE, [SCALE, ZERO, SCALE, ZERO], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    ("QLinearConcat", np.array(f32(0.03)), [ZERO, IMAGE, SCALE, ZERO, IMAGE, f32(0.03), ZERO], {"axis": -1}),
    ("QGemm", codes(4, 9), [SCALE, ZERO, codes(5, 9), abs(normal(5)), codes(5)], {"transB": 1, "alpha": 0.5}),
    (
        "QGemm",
        codes(9, 4),
        [SCALE, ZERO, codes(9, 5), SCALE, ZERO, codes(5, dtype="i4"), f32(0.3), ZERO],
        {"transA": 1},
    ),
    ("MatMulIntegerToFloat", codes(2, 4, 9), [codes(9, 5), SCALE, normal(5), ZERO, codes(5), normal(5)], {}),
    ("DynamicQuantizeMatMul", normal(2, 4, 9), [codes(9, 5), normal(5), codes(5), normal(5)], {}),
    *(
        ("MatMulNBits", normal(2, 3, 40), [codes(6, 3, 2 * bits), normal(6, 3), *rest], {"bits": bits})
        for bits, rest in [
            (2, []),
            (8, [codes(6, 3)]),
            (4, [codes(6, 2), None, normal(6)]),
            (4, [normal(6, 3)]),
            (4, [None, codes(40, high=3, dtype="i4")]),
        ]
    ),
]


@pytest.mark.parametrize(("op_type", "x", "weights", "attributes"), MICROSOFT, ids=[case[0] for case in MICROSOFT])
def test_against_onnxruntime(op_type, x, weights, attributes, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    sizes = {"K": 40, "N": 6, "block_size": 16} if op_type == "MatMulNBits" else {}
    model = model_of(op_type, x, *weights, opset=21, domain="com.microsoft", **attributes, **sizes)
    got, (want,) = run(model, x), onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert got.dtype == want.dtype
    # A code may fall on the other side of a tie.
    tolerance = 1e-5 * abs(want).max() if want.dtype == f32 else 1
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("op_type", "x", "weights", "attributes", "message"),
    [
        ("QuantizeLinear", normal(2, 3), [normal(4)], {}, "cannot broadcast"),
        ("QuantizeLinear", normal(2, 8), [normal(2, 3)], {"block_size": 4}, "in blocks of 4"),
        ("QuantizeLinear", normal(2), [SCALE, ZERO], {"output_dtype": TensorProto.INT8}, "must be int8"),
        ("QuantizeLinear", normal(2), [SCALE], {"output_dtype": TensorProto.FLOAT}, "cannot quantise to"),
        ("MatMulInteger", codes(2, 3), [codes(4, 2)], {}, "cannot multiply"),
        ("ConvInteger", IMAGE, [codes(2, 4, 1, 1)], {}, "cannot convolve"),
        ("BitCast", normal(2), [], {"to": TensorProto.INT16}, "another width"),
        ("Pack", codes(4), [], {"bits": 9}, "either bits"),
        ("Unpack", codes(4), [np.int64(3)], {"bits": 4}, "take 2 words"),
        ("DequantizePacked", codes(17), [], {"format": "gguf:q4_0", "shape": [32]}, "cannot reshape"),
        ("DequantizePacked", codes(50), [], {"format": "gguf:iq1_s", "shape": [256]}, "iq1_s' is not supported"),
    ],
)
def test_bad_models_are_refused(op_type, x, weights, attributes, message):
    with pytest.raises(gk.KilnError, match=message):
        gk.compile(model_of(op_type, x, *weights, **attributes))
