"""Neither damage to a file's weights nor a later change to the file reaches a result."""

import os
import shutil

import numpy as np
import pytest
from stateful_models import batch, regression

import graphkiln as gk

ONES = [np.ones((1, 256), np.float32)]


def constant_matmul(value, **options):
    g = gk.Graph()
    g.output("y", g.input("x", "float32", (1, 256)) @ np.full((256, 256), value, np.float32))
    return gk.compile(g, **options)


@pytest.fixture(scope="module")
def model():
    return constant_matmul(1)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3000] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_flipped_bit_is_refused(model, tmp_path, mmap, in_folder):
    model.save(path := tmp_path / "m.kiln", weight_folder=tmp_path / "weights" if in_folder else None)
    assert (gk.load(path, mmap=mmap).run(ONES)["y"] == 256).all()
    flip_a_bit(next((tmp_path / "weights").iterdir()) if in_folder else path)
    with pytest.raises(gk.FileError, match="damaged"):
        gk.load(path, mmap=mmap)


def test_a_flipped_bit_in_memory_is_refused(model, tmp_path):
    model.save(path := tmp_path / "m.kiln")
    flip_a_bit(path)
    with pytest.raises(gk.FileError, match="damaged"):
        gk.load(path.read_bytes())


@pytest.mark.parametrize("in_folder", [False, True])
def test_writing_into_a_loaded_file_changes_nothing(model, tmp_path, in_folder):
    model.save(path := tmp_path / "m.kiln", weight_folder=tmp_path / "weights" if in_folder else None)
    loaded = gk.load(path)
    for file in (path, *tmp_path.glob("weights/*")):
        file.write_bytes(b"")
    assert (loaded.run(ONES)["y"] == 256).all()
    loaded.save(path)
    assert (gk.load(path).run(ONES)["y"] == 256).all()


def test_first_values_outlast_their_file_or_are_refused(tmp_path):
    regression(8).save(path := tmp_path / "step.kiln")
    shutil.copyfile(path, other := tmp_path / "other.kiln")
    expected = gk.Executor(regression(8)).run(batch(0))["y0"]
    renamed, overwritten = gk.load(path), gk.load(other)
    path.unlink()
    other.write_bytes(b"")
    assert [gk.Executor(renamed).run(batch(0))["y0"] for _ in range(2)] == [expected] * 2
    with gk.Executor(overwritten) as executor:
        assert executor.run(batch(0))["y0"] == expected
        with pytest.raises(gk.FileError, match="written over while in use"):
            executor.reset()


def test_a_plain_model_holds_no_descriptor(model, tmp_path):
    model.save(path := tmp_path / "m.kiln")
    before, models = len(os.listdir("/proc/self/fd")), [gk.load(path, mmap=mmap) for mmap in (False, True)]
    assert len(os.listdir("/proc/self/fd")) == before and len(models) == 2
