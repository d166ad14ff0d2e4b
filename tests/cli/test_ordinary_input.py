"""Paths, names, shapes and files as people really write them."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import dense, dense_reference, floats, pair, parse

import graphkiln as gk
from graphkiln.cli import main
from graphkiln.cli.syntax import parse_gears, parse_shapes


def call(line):
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(line))
    assert stop.value.code == 0


TIMES = ("x", "X", "\N{MULTIPLICATION SIGN}", " x ", "*", ", ", " ")


@pytest.mark.parametrize("text", [*(f"1{sign}3{sign}224" for sign in TIMES), "[1,3,224]", "(1, 3, 224,)"])
def test_spellings_of_a_shape(text):
    assert parse_shapes([f"a=b:0={text}", text]) == {"a=b:0": (1, 3, 224), "": (1, 3, 224)}


def test_symbols_stay_whole():
    shapes = parse_shapes(["a=batchx3", "b=('max_length', 2)", "c=max_length x 2", "d=[]", "e=index"])
    assert list(shapes.values()) == [("batch", 3), ("max_length", 2), ("max_length", 2), (), ("index",)]
    assert parse_gears(["a,b.0=1, seq=32"]) == [{"a,b.0": 1, "seq": 32}]


def test_a_shape_needs_no_name_if_there_is_one_input(cli):
    assert cli("inspect dense.onnx --shape 5x8 --json").json()["inputs"][0]["shape"] == [5, 8]
    assert cli("check dense.onnx --shape 5x8").status == 0
    assert "[5, 8]" in json.dumps(cli("bench dense.kiln --shape 5x8 --seconds 0.01 --json").json())
    onnx.save(pair(), "pair.onnx")
    assert "['a', 'b']" in cli("check pair.onnx --shape 5").error()


@pytest.mark.parametrize("folder", ["mes modèles (1)", os.fsdecode(b"caf\xe9"), "rate=0.1"])
def test_odd_paths_and_upper_case_suffixes(cli, folder, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    Path(folder).mkdir()
    onnx.save(dense(), f"{folder}/M.ONNX", format="protobuf")
    x = floats(3, 8)
    with open(f"{folder}/X.NPY", "wb") as file:
        np.save(file, np.asfortranarray(x.astype(">f4")))
    Path(folder, "B.CSV").write_text("id,lower,upper,size\r\na,0,1,8\r\n", "utf-8-sig")
    at = shlex.quote(folder)
    call(f"check {at}/M.ONNX")
    call(f"compile {at}/M.ONNX --output=~/{at}/M.KILN --weight-folder {at}/weights")
    call(f"run {at}/M.KILN -i {at}/X.NPY -o {at}/Y.NPY")
    call(f"run {at}/M.KILN -i x=~/{at}/X.NPY -o {at}/Y.NPZ --json")
    call(f"run {at}/M.ONNX --constant x={at}/X.NPY")
    call(f"inspect {at}/M.KILN --dot {at}/dot --save-schedules {at}/S.JSON")
    call(f"bench {at}/M.KILN --seconds 0.01 --trace {at}/T.JSON")
    call(f"plan {at}/B.CSV -o {at}/P.CSV --plot {at}/P.SVG")
    for y in (np.load(f"{folder}/Y.NPY"), np.load(f"{folder}/Y.NPZ")["y"]):
        np.testing.assert_allclose(y, dense_reference(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["serving/input:0", "/a b, c", "k=v", "é.npy"])
def test_odd_names(cli, name):
    model, out = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), f"{name}/../y"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.output[0].name = model.graph.node[0].output[0] = out
    onnx.save(model, "odd.onnx")
    np.save("x.npy", x := floats(3))
    np.savez("named.npz", **{name: x})
    word = shlex.quote(name)
    call(f"compile odd.onnx -o odd.kiln --shape {word}=3")
    call(f"check odd.onnx --constant {word}=[1,2]")
    for given in (f"{word}=x.npy", "named.npz"):
        call(f"run odd.kiln -i {given} -o y.npz")
        assert {key: y.tolist() for key, y in np.load("y.npz").items()} == {out: (-x).tolist()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configuration_files_from_windows(tmp_path, encoding):
    source = parse("g (float[1, 3, 2, 2] x) => (float[1, 3, 2, 2] y) { y = Relu(x) }")
    aipp = "# café\naipp_op {\n aipp_mode: static\n input_format: RGB888_U8\n mean_chn_0: 5\n}\n"
    (tmp_path / "a.cfg").write_text(aipp, encoding, newline="\r\n")
    model = gk.compile(source, image_inputs=tmp_path / "a.cfg")
    assert model.run([np.full((2, 2, 3), 9, np.uint8)])["y"][0, :, 0, 0].tolist() == [4, 9, 9]
    (tmp_path / "s.json").write_text(f"[\n{model.schedules[0].to_json()}\n]", encoding, newline="\r\n")
    assert (
        gk.compile(source, image_inputs=tmp_path / "a.cfg", schedules=tmp_path / "s.json").schedules == model.schedules
    )


def test_misspellings_get_the_nearest_name(cli):
    assert "compile" in cli("compil dense.onnx").err
    assert "--shape" in cli("check dense.onnx --shap x=1,8").err
    assert "Did you mean 'batch'" in cli("check dense.onnx --dim bach=1").error()


def test_a_closed_pipe_prints_no_traceback(cli):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "graphkiln", "inspect", "dense.kiln", "--json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_an_interrupt_prints_no_traceback(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(gk.Executor, "run", interrupt)
    outcome = cli("run dense.kiln -i x.npz")
    assert (outcome.status, outcome.err.strip()) == (130, "")
