"""A model is untrusted, so its external data cannot lie outside its folder. A Hugging Face cache must load even so."""

import numpy as np
import pytest
from frontends.mindir.models import build
from onnx import TensorProto
from small_models import parse

import graphkiln as gk

WEIGHTS = np.arange(4, dtype=np.float32)
REPOSITORY = "hub/models--us--net"
SNAPSHOT = f"{REPOSITORY}/snapshots/1f2e"
SHARED = f"hub/blobs/ab/{'ab' * 32}"


def onnx_model(location):
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }")
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return model


def mindir_model(location):
    model = build(["main x; y = Add x w"], {"x": ("float32", [4])}, {"w": WEIGHTS})
    (tensor,) = model.graph.parameter
    tensor.ClearField("raw_data")
    tensor.external_data.location, tensor.external_data.length = location, WEIGHTS.nbytes
    return model


@pytest.fixture(params=["onnx", "mindir"])
def lay_out(request, tmp_path):
    """Make files, and links given as text, and give the path of a model in `folder` whose data is at `location`."""

    def make(folder, location, entries, blob=None):
        path = f"{folder}/model.{request.param}"
        model = {"onnx": onnx_model, "mindir": mindir_model}[request.param](location).SerializeToString()
        for name, entry in {**entries, **({blob: model, path: blob} if blob else {path: model})}.items():
            (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(entry) if isinstance(entry, bytes) else file.symlink_to(tmp_path / entry)
        return tmp_path / path

    return make


@pytest.mark.parametrize(
    ("folder", "location", "entries"),
    [
        ("m", "link", {"m/sub/w": WEIGHTS.tobytes(), "m/link": "m/sub/w"}),
        (
            f"{SNAPSHOT}/onnx",
            "sub/w",
            {f"{REPOSITORY}/blobs/b": WEIGHTS.tobytes(), f"{SNAPSHOT}/onnx/sub/w": f"{REPOSITORY}/blobs/b"},
        ),
        (
            SNAPSHOT,
            "w",
            {
                SHARED: WEIGHTS.tobytes(),
                "hub/blobs/.huggingface-shared-blobs": b"1",
                f"{REPOSITORY}/blobs/b": SHARED,
                f"{SNAPSHOT}/w": f"{REPOSITORY}/blobs/b",
            },
        ),
    ],
    ids=["a link that stays inside", "a subfolder of a snapshot", "a cache's shared store"],
)
def test_data_that_may_be_read(lay_out, folder, location, entries):
    path = lay_out(folder, location, entries, blob=f"{REPOSITORY}/blobs/a")
    (y,) = gk.compile(path).run([np.ones(4, np.float32)]).values()
    assert y.tolist() == (WEIGHTS + 1).tolist()


@pytest.mark.parametrize(
    ("folder", "location", "links", "blob"),
    [
        ("m", "../secret/w", {}, None),
        ("m", "sub/../../secret/w", {"m/sub/file": b""}, None),
        ("m", "{root}/secret/w", {}, None),
        ("m", "w", {"m/w": "secret/w"}, None),
        ("m", "up/w", {"m/up": "secret"}, None),
        ("secre", "w", {"secre/w": "secret/w"}, None),
        ("m", "w", {"m/w": "blobs/w"}, "blobs/model"),
        (SNAPSHOT, "w", {f"{SNAPSHOT}/w": "secret/w"}, f"{REPOSITORY}/blobs/a"),
        (SNAPSHOT, "w", {f"{REPOSITORY}/blobs": "secret", f"{SNAPSHOT}/w": f"{REPOSITORY}/blobs/w"}, None),
        (SNAPSHOT, "w", {f"{REPOSITORY}/blobs/b": "secret/w", f"{SNAPSHOT}/w": f"{REPOSITORY}/blobs/b"}, None),
        (SNAPSHOT, "w", {f"{SNAPSHOT}/w": "hub/models--other/blobs/w"}, None),
        (SNAPSHOT, "w", {f"{SNAPSHOT}/w": SHARED}, None),
        (SNAPSHOT, "../../blobs/w", {f"{REPOSITORY}/blobs/w": WEIGHTS.tobytes()}, None),
    ],
)
def test_data_that_may_not(lay_out, tmp_path, folder, location, links, blob):
    secrets = dict.fromkeys(["secret/w", "blobs/w", "hub/models--other/blobs/w", SHARED], WEIGHTS.tobytes())
    with pytest.raises(gk.ModelError, match="inside the model's folder"):
        gk.compile(lay_out(folder, location.format(root=tmp_path), secrets | links, blob))


def test_data_that_was_never_fetched(lay_out):
    with pytest.raises(gk.FileError, match=r"'w' is a Git LFS pointer"):
        gk.compile(lay_out("m", "w", {"m/w": b"version https://git-lfs.github.com/spec/v1\n"}))
