"""No command writes over a file that it reads, nor two outputs to one file."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from small_models import compiled, dense, floats, parse

import graphkiln as gk

MINDIR = Path(__file__).parents[1] / "frontends" / "mindir" / "fixtures" / "external_data"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(cli, line, words="would overwrite"):
    """The progress that the command showed before it stopped, having changed no file."""
    before, outcome = contents(), cli(line)
    assert words in outcome.error()
    assert contents() == before
    return outcome.err


@pytest.fixture
def files(cli, tmp_path_factory, monkeypatch):
    """split.onnx has its weights in the files w and b, and one that nothing uses in spare."""
    monkeypatch.setenv("GRAPHKILN_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    model = dense()
    model.graph.initializer.append(numpy_helper.from_array(floats(4), "spare"))
    onnx.save(model, "split.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    os.symlink("w", "soft")
    os.link("w", "hard")
    os.mkdir("graphs")
    os.symlink("../w", "graphs/init.dot")
    Path("s.json").write_text("[]")
    Path("a.cfg").write_text("aipp_op {\n aipp_mode: static\n input_format: RGB888_U8\n}\n")
    np.save("x.npy", floats(3, 8))
    return cache / "models"


@pytest.mark.parametrize(
    "line",
    [
        *(f"compile split.onnx -o {name}" for name in ("w", "soft", "hard", "graphs/../b", "spare")),
        "compile dense.onnx --schedules s.json -o s.json",
        "compile dense.onnx --aipp a.cfg -o a.cfg",
        "compile dense.onnx --constant x=x.npy -o x.npy",
        "run split.onnx -i x.npz -o w",
        "run dense.kiln -i x=x.npy -o x.npy",
        "bench split.onnx --trace w",
        "inspect split.onnx --save-schedules w",
        "inspect dense.onnx --schedules s.json --save-schedules s.json",
        "inspect split.onnx --dot graphs",
        "report split.onnx -o w",
        "verify split.onnx --reproduce w",
        "verify dense.onnx -i x.npz --reproduce x.onnx",
    ],
)
def test_an_input_is_refused_as_an_output_before_any_code_is_made(cli, files, line):
    assert "[2/" not in refused(cli, line)


def test_on_a_cache_hit(cli, files):
    assert cli("compile split.onnx --schedules s.json -o ok.kiln").status == 0
    assert len(list(files.glob("*.kiln"))) == 1
    for name in ("w", "spare", "s.json", "split.onnx"):
        refused(cli, f"compile split.onnx --schedules s.json -o {name}")


def test_the_external_data_of_mindir(cli, files):
    shutil.copytree(MINDIR, "mind")
    refused(cli, f"compile mind/model_graph.mindir -o {next(Path('mind').rglob('data_0'))}")


def test_a_dump_spares_the_model(cli, files):
    assert cli("compile dense.onnx --dump-ir first -o ok.kiln").status == 0
    name = min(os.listdir("first"))
    os.symlink("../w", f"graphs/{name}")
    refused(cli, "compile split.onnx --dump-ir graphs -o other.kiln")
    assert "same file" in cli(f"compile dense.onnx --dump-ir first -o first/{name}").error()


def test_weight_folders(cli, files):
    onnx.save(parse("g (float[1, 200] x) => (float[1, 200] y) { y = MatMul(x, w) }", w=floats(200, 200)), "big.onnx")
    assert cli("compile big.onnx -o big.kiln --weight-folder shared").status == 0
    (weight,) = Path("shared").iterdir()
    refused(cli, f"inspect big.kiln --save-schedules {weight}")
    refused(cli, f"compile big.onnx -o {weight} --weight-folder shared")
    # Stored copies are no inputs: a damaged weight or cache entry is written again.
    (entry,) = files.glob("*.kiln")
    for path in (weight, entry):
        path.write_bytes(bytes(path.stat().st_size))
    assert cli("compile big.onnx -o big.kiln --weight-folder shared").status == 0
    for path in ("big.kiln", entry):
        assert gk.load(path).inputs[0].name == "x"


@pytest.mark.parametrize(
    "line",
    [
        "compile dense.onnx -o out --weight-folder out",
        "inspect dense.kiln --dot graphs --save-schedules graphs/main.dot",
        "plan buffers.csv -o soft --plot hard",
    ],
)
def test_two_outputs_in_one_file(cli, files, line):
    refused(cli, line, "same file")


def test_a_program_may_save_over_what_it_loaded(cli):
    gk.load("dense.kiln").save("dense.kiln")
    assert gk.load("dense.kiln").inputs == compiled(dense).inputs
