import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from small_models import BIAS, dense, dense_reference, floats, packages_imported_by, pair

import graphkiln as gk

X = floats(3, 8)


def compiles(source, **options):
    """Whether it went through the compiler. The model must be right either way."""
    stages = []
    model = gk.compile(source, **{"cache": True, **options}, progress=lambda *stage: stages.append(stage))
    np.testing.assert_allclose(model.run([X])["y"], dense_reference(X), atol=0.1 if "precision" in options else 1e-5)
    return bool(stages)


@pytest.fixture
def path(tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def test_python_opts_in(path, own_cache, tmp_path):
    assert compiles(path, cache=False) and not (own_cache / "models").exists()
    assert [compiles(path), compiles(path), compiles(path, cache=False)] == [True, False, True]
    assert [compiles(dense(), cache=tmp_path / "mine") for _ in range(2)] == [True, False]
    with pytest.raises(gk.OptionError, match="cache="):
        gk.compile(path, cache=3)


def test_the_key_is_the_content_and_the_options(path, tmp_path):
    assert compiles(path)
    assert not compiles(path.rename(tmp_path / "moved.onnx"), fuse=True)
    path.write_bytes((tmp_path / "moved.onnx").read_bytes())
    for options in (
        {"precision": "bf16"},
        {"target": "x86-64-v3"},
        {"dims": {"batch": 3}},
        {"dims": {"batch": (1, 3)}},
    ):
        assert [compiles(path, **options), compiles(path, **options)] == [True, False]
    assert compiles(path, dump_ir=tmp_path / "stages")

    before = path.stat()
    path.write_bytes(path.read_bytes().replace(BIAS.tobytes(), (BIAS + 100).tobytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert gk.compile(path, cache=True).run([X])["y"].min() > 50


def test_files_that_options_name_are_in_the_key(tmp_path):
    schedules = tmp_path / "schedules.json"
    schedules.write_text("[]")
    gk.compile(pair(), schedules=schedules, cache=True)
    schedules.write_text('{"no such group": []}')
    with pytest.raises(gk.OptionError, match="no such group"):
        gk.compile(pair(), schedules=schedules, cache=True)


def test_external_data_is_in_the_key(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(dense(), path := folder / "dense.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert [compiles(path), compiles(path)] == [True, False]
    data = (folder / "data").read_bytes()
    (folder / "data").write_bytes(data.replace(BIAS.tobytes(), (BIAS + 100).tobytes()))
    assert gk.compile(path, cache=True).run([X])["y"].min() > 50

    (folder / "data").unlink()
    (tmp_path / "outside").write_bytes(data)
    (folder / "data").symlink_to(tmp_path / "outside")
    with pytest.raises(gk.ModelError, match="inside the model's folder"):
        gk.compile(path, cache=True)


def test_a_model_that_changes_while_it_compiles_is_not_stored(path, own_cache):
    original = path.read_bytes()
    gk.compile(path, cache=True, progress=lambda *stage: onnx.save(pair(), path))
    path.write_bytes(original)
    assert compiles(path)


def test_registered_operators_bypass_it(path):
    assert compiles(path)
    gk.register_op("onnx", "Relu")(lambda x: x * 0 - 1)
    try:
        assert (gk.compile(path, cache=True).run([X])["y"] == -1).all()
    finally:
        gk.unregister_op("onnx", "Relu")
    assert not compiles(path)


@pytest.mark.parametrize("suffix", ["kiln", "json"])
@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b"[7]"],
    ids=["empty", "cut", "last bit", "other"],
)
def test_a_damaged_entry_is_rebuilt(path, own_cache, suffix, damage):
    assert compiles(path)
    (entry,) = own_cache.glob(f"models/*.{suffix}")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(path), compiles(path)] == [True, False]


def test_the_least_recently_used_go_first(path, tmp_path, monkeypatch):
    folder = tmp_path / "mine"
    assert compiles(path, cache=folder, streams=1)
    (folder / "model.kiln").write_bytes(bytes(1 << 20))
    one = sum(max(x.stat().st_size, 4096) for x in folder.glob("?" * 64 + ".*"))
    monkeypatch.setenv("GRAPHKILN_CACHE_BYTES", str(one * 5 // 2))
    outcomes = []
    for streams in (2, 1, 3, 1, 2):
        time.sleep(0.02)  # file times are coarse
        outcomes.append(compiles(path, cache=folder, streams=streams))
    assert outcomes == [True, False, True, False, True]
    assert len(list(folder.glob("*.kiln"))) == 3 and (folder / "model.kiln").exists()
    monkeypatch.setenv("GRAPHKILN_CACHE_BYTES", "0")
    assert [compiles(path), compiles(path)] == [True, True]


def test_a_folder_that_cannot_be_used_only_costs_time(path, tmp_path):
    assert [compiles(path, cache=path / "inside a file") for _ in range(2)] == [True, True]
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    assert compiles(path, cache=shared) and not list(shared.iterdir())


def test_the_command_line_uses_it_without_importing_the_compiler(path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    line = ["run", path, "--input", tmp_path / "x.npy", "-o"]
    command = [sys.executable, "-m", "graphkiln", *line]
    racing = [subprocess.Popen([*command, tmp_path / f"{n}.npy"], stdout=subprocess.DEVNULL) for n in range(3)]
    assert [process.wait() for process in racing] == [0, 0, 0]
    program = "from graphkiln.cli import main\ntry:\n main(sys.argv[1:])\nexcept SystemExit as e:\n assert not e.code"
    assert not {"onnx", "llvmlite"} & packages_imported_by(program, *line, tmp_path / "3.npy")[1]
    assert "llvmlite" in packages_imported_by(program, *line, tmp_path / "4.npy", "--no-cache")[1]
    for n in range(5):
        np.testing.assert_allclose(np.load(tmp_path / f"{n}.npy"), dense_reference(X), atol=1e-5)
