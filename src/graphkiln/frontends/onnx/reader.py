"""From a file to a ModelProto, with a diagnosis of what the file is when it is not one."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from graphkiln.base.errors import FileError, ModelError
from graphkiln.format.file import MAGIC

_PROTOBUF_LIMIT = 1 << 31
_CUT = "it is cut short, damaged, or not an ONNX model"
_IMPOSTORS: dict[tuple[bytes, ...], str] = {
    (MAGIC,): "it is a compiled .kiln file. Open it with graphkiln.load.",
    (b"version https://git-lfs",): "it is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`.",
    (b"<!doctype", b"<html", b"<?xml"): "it is an HTML page, not a model. Download the raw file.",
    (b"PK\x03\x04",): "it is a zip archive, such as a PyTorch checkpoint. Export the model to ONNX.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "it is a pickle checkpoint. Export the model to ONNX.",
}


def read_model(path: Path) -> onnx.ModelProto:
    """The model in a file, without its external data."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size >= _PROTOBUF_LIMIT:
                raise ModelError("not an ONNX model, which is always under 2 GiB and keeps more in external data")
            data = file.read()
    except OSError as error:
        raise FileError(f"cannot be read: {error.strerror or error}") from None
    except ValueError as error:
        raise FileError(f"cannot be read: {error}") from None
    if not data:
        raise ModelError("the file is empty")
    # A model starts with the tag of one of its fields, so none of these can be the start of one.
    head = data[:256].lstrip().lower()
    for starts, verdict in _IMPOSTORS.items():
        if any(head.startswith(start.lower()) for start in starts):
            raise ModelError(f"not an ONNX model: {verdict}")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"the file cannot be parsed: {_CUT}") from None
    return model


def check_whole(model: onnx.ModelProto) -> None:
    """Protobuf has no end mark, so a file that is cut between two fields parses, and lacks the later ones."""
    if not model.HasField("graph"):
        raise ModelError(f"the model has no graph: {_CUT}")
    if not model.opset_import:
        raise ModelError(f"the model names no opset: {_CUT}")
