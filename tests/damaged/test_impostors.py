"""Every reader says what a file is when it is something else, and none waits on what is no file."""

import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
from damaged.formats import STORED
from frontends.mindir.models import FIXTURES, load, save
from safetensors.numpy import save as safetensors_of
from small_models import dense, parse

import graphkiln as gk
from graphkiln.tools.arrays import read_feed


def written(write, *arguments, **keywords):
    write(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def archive(file, name):
    with zipfile.ZipFile(file, "w") as members:
        members.writestr(name, b"")


def load_checkpoint(path):
    with gk.Executor(gk.load(STORED / "kiln-1/counter.kiln")) as executor:
        executor.load_checkpoint(path)


def compile_with(option):
    source = parse("g (float[1, 3, 4, 4] x) => (float[1, 3, 4, 4] y) { y = Neg(x) }")
    return lambda path: gk.compile(source, **{option: path})


READERS = {
    "onnx": gk.compile,
    "mindir": gk.compile,
    "pt2": gk.compile,
    "kiln": gk.load,
    "safetensors": load_checkpoint,
    "csv": gk.plan_buffers,
    "json": compile_with("schedules"),
    "cfg": compile_with("image_inputs"),
    "npy": lambda path: read_feed([("x", path)]),
    "npz": lambda path: read_feed([(None, path)]),
}
# The suffix of the reader that takes each, if one does; its bytes; and the words for it.
FILES = [
    (
        None,
        b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
        "Git LFS pointer.*git lfs pull",
    ),
    (None, b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html>", "HTML page"),
    (None, pickle.dumps({"w": [1.0]}, 2), "pickled checkpoint"),
    (None, b"GGUF\3\0\0\0" + bytes(32), "GGUF"),
    (None, gzip.compress(b"model"), "compressed"),
    ("pt2", written(archive, "model/data.pkl"), "pickled PyTorch checkpoint"),
    ("pt2", written(archive, "model/data/weights/weight_0"), "exported PyTorch program"),
    ("safetensors", safetensors_of({"w": np.ones(3)}), "safetensors file"),
    # The length of its header reads as the start of a pickle.
    ("safetensors", (0x280).to_bytes(8, "little") + b"{}".ljust(0x280), "safetensors file"),
    ("onnx", dense().SerializeToString(), "ONNX model"),
    ("mindir", (FIXTURES / "if_else/model.mindir").read_bytes(), "MindIR model"),
    ("kiln", (STORED / "kiln-1/noise.kiln").read_bytes(), r"\.kiln file"),
    ("csv", b"id,lower,upper,size\na,0,1,8\n", "table of buffers"),
    ("json", (STORED / "schedule-1/total.json").read_bytes(), "file of schedules"),
    ("cfg", b"# camera\naipp_op { aipp_mode: static }", "AIPP configuration"),
    ("npy", written(np.save, np.ones(3)), r"\.npy file"),
    ("npz", written(np.savez, x=np.ones(3)), r"\.npz file"),
]
each_reader = pytest.mark.parametrize("suffix", READERS)


@each_reader
def test_another_kind_of_file_is_named(tmp_path, suffix):
    path = tmp_path / f"file.{suffix}"
    for own, data, words in FILES:
        if own != suffix:
            path.write_bytes(data)
            with pytest.raises(gk.KilnError, match=rf"file\.{suffix}.* but an? {words}"):
                READERS[suffix](path)


@each_reader
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (os.mkfifo, None),
        (os.mkdir, "directory"),
        (lambda path: path.symlink_to(path), "symbolic links"),
        (lambda path: path.symlink_to("/dev/zero"), "a device"),
    ],
    ids=["pipe", "folder", "loop", "device"],
)
def test_what_is_no_file_is_refused(tmp_path, suffix, make, words):
    make(path := tmp_path / f"file.{suffix}")
    with pytest.raises(gk.KilnError, match=rf"file\.{suffix}.*{words or ''}"):
        READERS[suffix](path)


@each_reader
def test_a_null_character_in_a_path(tmp_path, suffix):
    with pytest.raises(gk.KilnError, match="null"):
        READERS[suffix](tmp_path / f"a\0b.{suffix}")


def test_a_table_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as file:
        file.write("id,lower,upper,size\na,0,2,64\nb,1,3,64\n")
    with os.fdopen(reading):
        assert sorted(gk.plan_buffers(f"/dev/fd/{reading}").offsets.values()) == [0, 64]


def test_a_later_onnx_version():
    (model := dense()).ir_version = 99
    with pytest.raises(gk.UnsupportedError, match=r"IR version 99.*upgrade"):
        gk.compile(model)


@pytest.mark.parametrize(("field", "value"), [("ir_version", "2.0"), ("ir_version", "10"), ("mind_ir_version", 4)])
def test_a_later_mindir_version(tmp_path, field, value):
    setattr(model := load("if_else"), field, value)
    with pytest.raises(gk.UnsupportedError, match=rf"MindIR version.* {value}.*Upgrade"):
        gk.compile(save(model, tmp_path))


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("json", b'{"version": 2, "schedules": []}'),
        ("safetensors", safetensors_of({}, {"graphkiln.checkpoint": "27"})),
        ("safetensors", safetensors_of({}, {"graphkiln.checkpoint": "2" * 5000})),
    ],
    ids=["schedule", "checkpoint", "endless version"],
)
def test_a_later_version_of_our_own_formats(tmp_path, suffix, data):
    (path := tmp_path / "file").write_bytes(data)
    with pytest.raises(gk.KilnError, match=r"version 2.*Upgrade"):
        READERS[suffix](path)
