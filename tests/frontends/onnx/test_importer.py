"""Reading files and weights, the graph's interface, and the errors for bad models."""

import gc
import mmap
import os
import pickle
import weakref

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphkiln import ops
from graphkiln.base.errors import FileError, KilnError, ModelError, UnsupportedError
from graphkiln.format.file import MAGIC
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.onnx import import_model, is_model_proto
from graphkiln.runtime.platform.memory import bases_of

WEIGHTS = np.arange(4, dtype=np.float32)


def parse(body, inputs="float[4] x", outputs="float[4] y", opset=18):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")


def load(source, **options):
    return import_model(source, Signature(**options))


def with_weights(tensor=None):
    model = parse("y = Add(x, w)")
    model.graph.initializer.append(tensor or numpy_helper.from_array(WEIGHTS, "w"))
    return model


def external(location="w.data", **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return with_weights(tensor)


def write(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path


def weights_of(graph):
    (array,) = (node.op.array for node in graph.nodes if isinstance(node.op, ops.Constant))
    return array


def test_names_and_order():
    model = parse("y = Neg(t) t = Abs(x)", outputs="float[4] y, float[4] x, float[4] t")
    model.graph.node[0].name = "last"
    graph = load(model)
    assert graph.output_names == ("y", "x", "t")
    assert [node.origin for node in graph.nodes] == ["x", "Abs_1", "last"]
    assert is_model_proto(model) and not is_model_proto("model.onnx")


def test_unknown_sizes_are_distinct_symbols():
    model = parse("y = Neg(x)", inputs="float[?, -1, n] x")
    assert str(load(model).inputs[0].type) == "float32[x.0, x.1, n]"


@pytest.mark.parametrize(
    ("ir_version", "options", "inputs", "defaults"),
    [
        (3, {"overridable": True}, ["x"], []),
        (4, {}, ["x"], ["w"]),
        (4, {"overridable": True}, ["x", "w"], ["w"]),
        (4, {"overridable": True, "constants": {"w": WEIGHTS}}, ["x"], []),
    ],
)
def test_an_initializer_that_is_an_input_is_a_default(ir_version, options, inputs, defaults):
    model = with_weights()
    model.ir_version = ir_version
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [4]))
    graph = load(model, **options)
    assert [x.op.name for x in graph.inputs] == inputs
    assert list(graph.defaults) == defaults


def test_the_model_is_neither_changed_nor_kept():
    model = with_weights()
    before, graph = model.SerializeToString(), load(model)
    assert model.SerializeToString() == before
    model.graph.initializer[0].raw_data = bytes(16)
    try:
        alive = weakref.ref(model)
    except TypeError:  # not every protobuf back end allows it
        alive = type(None)
    del model
    gc.collect()
    assert alive() is None
    assert weights_of(graph).tolist() == WEIGHTS.tolist()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint32", "uint64", "float16", "float64"])
def test_typed_fields(dtype):
    array, model = np.array([[-1, 0, 3]]).astype(dtype), parse("", "", "y")
    model.graph.initializer.append(helper.make_tensor("y", helper.np_dtype_to_tensor_dtype(array.dtype), (1, 3), array))
    np.testing.assert_array_equal(weights_of(load(model)), array, strict=True)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers(indices):
    model, values = parse("", "", "y"), numpy_helper.from_array(np.float32([5, 6]), "y")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])
    model.graph.sparse_initializer.append(sparse)
    assert weights_of(load(model)).tolist() == [[0, 5], [6, 0]]


def test_external_data_is_mapped(tmp_path):
    write(tmp_path / "sub/w.data", bytes(8) + WEIGHTS.tobytes())
    array = weights_of(load(write(tmp_path / "m.onnx", external("sub/w.data", offset=8, length=16))))
    assert array.tolist() == WEIGHTS.tolist() and not array.flags.writeable
    assert isinstance(bases_of(array)[-1], mmap.mmap)


def test_a_hugging_face_snapshot_loads(tmp_path):
    write(tmp_path / "blobs/a", external())
    write(tmp_path / "blobs/b", WEIGHTS.tobytes())
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../blobs/a")
    (snapshot / "w.data").symlink_to("../../blobs/b")
    assert weights_of(load(snapshot / "m.onnx")).tolist() == WEIGHTS.tolist()


@pytest.mark.parametrize("location", ["../w.data", "{root}/w.data", "{root}/model/own.data", "link", "up/w.data"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    write(tmp_path / "w.data", WEIGHTS.tobytes())
    write(tmp_path / "model/own.data", WEIGHTS.tobytes())
    (tmp_path / "model/link").symlink_to("../w.data")
    (tmp_path / "model/up").symlink_to("..")
    with pytest.raises(ModelError, match="inside the model's folder"):
        load(write(tmp_path / "model/m.onnx", external(location.format(root=tmp_path))))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (external("absent"), "cannot read the external data file 'absent'"),
        (external("empty"), "cut short"),
        (external("pipe"), "not a regular file"),
        (external(offset=4), "cut short"),
        (external(length=12), "needs 16 bytes"),
        (external(offset="start"), "does not describe"),
        (external(offset=-4), "does not describe"),
        (with_weights(TensorProto(name="w", data_type=1, dims=[4], raw_data=bytes(15))), "needs 16 bytes"),
        (with_weights(TensorProto(name="w", data_type=1, dims=[4], float_data=[1])), "needs 4 elements"),
        (with_weights(TensorProto(name="w", data_type=1, dims=[-4])), "not a possible shape"),
        (with_weights(TensorProto(name="w", data_type=TensorProto.STRING)), "needs 1 elements"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_weights(tmp_path, model, message):
    write(tmp_path / "w.data", WEIGHTS.tobytes())
    write(tmp_path / "empty", b"")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(KilnError, match=rf"m\.onnx: initializer 'w': .*{message}"):
        load(write(tmp_path / "m.onnx", model))


def test_external_data_needs_a_path():
    with pytest.raises(ModelError, match="Pass its path"):
        load(external())


@pytest.mark.parametrize("name", ["absent.onnx", "."])
def test_unreadable_files(tmp_path, name):
    with pytest.raises(FileError, match="cannot be read"):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04rest", "zip"),
        (pickle.dumps({}), "pickle"),
        (MAGIC + bytes(64), r"\.kiln file"),
        (b"just some words", "not an ONNX model"),
    ],
)
def test_other_files_are_recognised(tmp_path, data, message):
    with pytest.raises(ModelError, match=rf"m\.onnx: .*{message}"):
        load(write(tmp_path / "m.onnx", data))


def test_a_file_cut_anywhere(tmp_path):
    data = with_weights().SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(ModelError, match="cut short"):
            load(write(tmp_path / "m.onnx", data[:length]))


def test_a_damaged_file_raises_only_our_errors(tmp_path):
    body = "k = Constant<value=int64[2] {2, 2}>() t = Reshape(x, k) u = Softmax<axis=1>(t) y = Gemm<transB=1>(u, t)"
    data = parse(body, "float[n] x", "float[2, 2] y").SerializeToString()
    for at in range(len(data)):
        for bit in (1, 2, 128):
            try:
                load(write(tmp_path / "m.onnx", data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]))
            except KilnError as error:
                assert "m.onnx" in str(error) or "shapes=" in str(error)


def test_all_unsupported_operators_are_named_before_weights_are_read():
    model = external("absent")
    inner = "g () => (float[4] z) { z = Inner(x) }"
    model.graph.node.extend(parse(f"a = Odd(x) b = Odd(a) c = my.Relu(b) d = Outer<body={inner}>(c)").graph.node)
    listed = r"Odd: 2 nodes \('Odd_1', 'Odd_2'\)\s+my\.Relu: 1 node .*\s+Outer: .*\s+Inner: 1 node \('Outer_4/Inner_0'"
    with pytest.raises(UnsupportedError, match=listed):
        load(model)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (parse("y = Neg(x)", opset=1000), UnsupportedError, "opset 1000"),
        (parse("y = PRelu(x, x)", opset=6), UnsupportedError, "PRelu of opset 6"),
        (parse("y = Neg(z)"), ModelError, "node 'Neg_0' .*nothing defines its input 'z'"),
        (parse("z = Neg(x)"), ModelError, "nothing defines the output 'y'"),
        (parse("y = Neg(x) y = Abs(x)"), ModelError, "2 values have the name 'y'"),
        (parse("x = Neg(x) y = Abs(x)"), ModelError, "2 values have the name 'x'"),
        (parse("y = Neg(x)", "float[4] x, float[4] x"), ModelError, "2 inputs have the name 'x'"),
        (parse("y = Neg(a) a = Abs(b) b = Abs(a)"), ModelError, "cycle through node 'Abs_"),
        (parse("y = Add(x)"), ModelError, r"input 1 \(`b`\) is missing"),
        (parse("y = Sum()"), ModelError, "input 0 .* is missing"),
        (parse('y = Sum(x, "", x)'), ModelError, "input 1 .* is missing"),
        (parse("y = Neg(x, x)"), ModelError, "2 inputs"),
        (parse("y, z = Neg(x)"), ModelError, "2 outputs"),
        (parse("y = Concat(x)"), ModelError, "'axis' is missing"),
        (parse("y = Softmax<axis=0.5>(x)"), ModelError, "'axis' must be of type INT, not FLOAT"),
        (parse("y = Softmax<axis=3>(x)"), ModelError, r"node 'Softmax_0' \(Softmax\): axis 3"),
        (parse("y = Softmax<opset=3>(x)"), UnsupportedError, "attribute 'opset'"),
        (parse("y = Add<broadcast=1>(x, x)", opset=6), UnsupportedError, "attribute 'broadcast'"),
        (parse('y = Gelu<approximate="fast">(x)', opset=20), ModelError, "must be one of"),
        (parse("y = LeakyRelu(x)", "int32[4] x"), ModelError, "'x' cannot be int32"),
        (parse("y = Cast<to=14>(x)"), UnsupportedError, "complex64"),
        (parse("y = Cast<to=7>(x)"), ModelError, "output 'y': it is declared as float32"),
        (parse("y = Neg(x)", "seq(seq(float[4])) x"), UnsupportedError, "input 'x': the sequence type"),
        (parse("s = Squeeze(x) y = Flatten<axis=0>(s)", "float[n] x"), UnsupportedError, "whether n is 1"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_graphs(model, error, message):
    with pytest.raises(error, match=message):
        load(model)


def test_axes_from_data_ask_for_constants():
    model = parse("t = Abs(s) y = Unsqueeze(x, t)", "float[4] x, int64[2] s")
    with pytest.raises(UnsupportedError, match=r"`axes` must be known .* constants=\{'s': \.\.\.\}"):
        load(model)
    assert load(model, constants={"s": [0, 2]}).outputs[0].shape == (1, 4, 1)
