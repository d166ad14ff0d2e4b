"""Files, inputs and options, and what is said of a file that is wrong."""

import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from frontends.mindir.models import FIXTURES, build, load, save

import graphkiln as gk
from graphkiln.compiler.sources import read_source
from graphkiln.frontends.common.signature import Signature

X = np.array([1, 2, 3], np.float32)
INPUTS = {"x": ("float32", [3])}


def read(path, **options):
    return read_source(path, Signature(**options))


def test_tuple_inputs_and_outputs_are_flattened_and_named():
    model = gk.compile(FIXTURES / "tuple_inputs/model.mindir", constants={"n": 0})
    assert [x.name for x in model.inputs] == ["pair_0", "pair_1_0", "pair_1_1"]
    outputs = {name: y.tolist() for name, y in model.run([X, X + 1, X]).items()}
    assert outputs == {"output0": [1, 2, 3], "output1": [2, 3, 4], "output2": [2, 6, 12]}


def test_a_dynamic_size_is_a_symbol_that_options_can_fix():
    path = FIXTURES / "dynamic_batch/model.mindir"
    (x,) = read(path).inputs
    assert str(x.shape[0]) == "x.0"
    assert read(path, dims={"x.0": 5}).outputs[0].shape[0] == 5
    assert read(path, shapes={"x": (7, *x.shape[1:])}).outputs[0].shape[0] == 7


def test_the_suffix_may_be_in_any_case(tmp_path):
    assert read(str(shutil.copy(FIXTURES / "lenet/model.mindir", tmp_path / "NET.MindIR"))).outputs


def test_typed_arrays_serve_in_place_of_raw_data(tmp_path):
    arrays = {"a": X, "b": X.astype("i4"), "c": -X.astype("i8"), "d": X.astype("f8"), "e": X.astype("f2"), "f": X > 1}
    model = build(["main; y = MakeTuple a b c d e f"], {}, arrays)
    fields = ("float_data", "int32_data", "int64_data", "double_data", "int32_data", "int32_data")
    for tensor, field, array in zip(model.graph.parameter, fields, arrays.values()):
        tensor.ClearField("raw_data")
        items = array.view("u2") if array.dtype == "f2" else array.astype("u1") if array.dtype == bool else array
        getattr(tensor, field).extend(items.tolist())
    for actual, expected in zip(gk.compile(save(model, tmp_path)).run([]).values(), arrays.values(), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        ((FIXTURES / "encrypted/model.mindir").read_bytes(), "encrypted"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"\x08\x0a\x12\x07pytorch", "suffix .onnx"),
        (b"\xff" * 40, "cannot be parsed"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_that_is_no_model_is_diagnosed(tmp_path, data, cause):
    (tmp_path / "bad.mindir").write_bytes(data)
    with pytest.raises(gk.ModelError, match=rf"bad\.mindir: .*{cause}"):
        gk.compile(tmp_path / "bad.mindir")


def test_a_cut_between_any_two_fields_is_noticed(tmp_path):
    model, path = load("if_else"), tmp_path / "cut.mindir"
    while model.primitives or model.functions:
        del (model.primitives or model.functions)[-1]
        with pytest.raises(gk.ModelError, match="cut short"):
            read(save(model, tmp_path))
    data = (FIXTURES / "if_else/model.mindir").read_bytes()
    for length in range(1, len(data) - 50, 197):
        path.write_bytes(data[:length])
        with pytest.raises(gk.ModelError, match="cut short"):
            read(path)


@pytest.mark.parametrize("name", ["nested_loops", "train_mlp_momentum", "nested_tuple"])
def test_a_model_with_wrong_wiring_is_read_or_refused(tmp_path, name):
    chance, refused = random.Random(0), 0
    for _ in range(25):
        model = load(name)
        nodes = [node for graph in (model.graph, *model.functions) for node in graph.node if node.input]
        node, other = chance.sample(nodes, 2)
        match chance.randrange(3):
            case 0:
                node.op_type = other.op_type
            case 1:
                node.input[chance.randrange(len(node.input))] = chance.choice(other.input)
            case 2:
                del node.input[-1]
        try:
            read(save(model, tmp_path))
        except gk.ModelError:
            refused += 1
    assert refused > 5


def test_external_data_must_be_whole_and_beside_the_model(tmp_path):
    folder = shutil.copytree(FIXTURES / "external_data", tmp_path / "model")
    path, data = folder / "model_graph.mindir", folder / "model_variables/data_0"
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(gk.FileError, match=r"parameter .*data_0' is cut short"):
        read(path)
    data.rename(tmp_path / "outside")
    with pytest.raises(gk.FileError, match=r"cannot read the external data file .*data_0"):
        read(path)
    data.symlink_to(tmp_path / "outside")
    with pytest.raises(gk.ModelError, match="stays inside the model's folder"):
        read(path)


def test_everything_unsupported_is_in_one_error(tmp_path):
    model = build(["main x; a = Foo x; b = inner a", "inner z; c = Bar z; d = Foo c"], INPUTS)
    with pytest.raises(gk.UnsupportedError, match=r"Foo: 2 nodes \('a', 'd'\)\n  Bar: 1 node \('c'\)"):
        read(save(model, tmp_path))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Add x", "has 1 inputs"),
        ("Add x x x x x", "has 5 inputs"),
        ("Load x", "has 1 inputs"),
        ("TupleGetItem x x", "needs a tuple"),
        ("x x", "needs a function"),
        ("MaxPool x", "attribute|rank"),
    ],
)
def test_a_malformed_node_is_named(tmp_path, line, cause):
    with pytest.raises(gk.ModelError, match=rf"node 'y' .*({cause})"):
        read(save(build([f"main x; y = {line}"], INPUTS), tmp_path))


def test_a_result_is_held_to_the_recorded_type(tmp_path):
    model = build(["main x; y = Add x x"], INPUTS)
    model.graph.node[0].attribute.add(name="shape", type=19).tensors.add(data_type=1, dims=[4])
    with pytest.raises(gk.ModelError, match=r"gives float32\[3\], but the file records float32\[4\]"):
        read(save(model, tmp_path))


def test_a_user_supplies_an_operator(tmp_path):
    model = build(["main x; y = Shifted x w"], INPUTS, {"w": X * 10})
    model.primitives[0].attribute.add(name="by", type=1, f=0.5)
    model.primitives[0].attribute.add(name="unused", type=7)
    gk.register_op("mindir", "Shifted")(lambda x, w, *, by: x * w + by)
    try:
        assert gk.compile(save(model, tmp_path)).run([X])["output0"].tolist() == [10.5, 40.5, 90.5]
    finally:
        gk.unregister_op("mindir", "Shifted")


def test_the_command_line_runs_a_file(tmp_path):
    case = np.load(FIXTURES / "lenet/case.npz")
    np.save(tmp_path / "x.npy", case["in0"])
    command = [
        "run",
        FIXTURES / "lenet/model.mindir",
        "--input",
        f"input_data={tmp_path / 'x.npy'}",
        "-o",
        tmp_path / "y.npz",
    ]
    subprocess.run([sys.executable, "-m", "graphkiln", *command], check=True, capture_output=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["output0"], case["out0"], rtol=1e-3, atol=5e-4)
