"""From a file to a ModelProto."""

import os
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError

from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.base.external_data import Serialised
from graphkiln.format.kinds import HEAD_BYTES, Kind, impostor
from graphkiln.frontends.common.files import Storage, read_message
from graphkiln.frontends.common.read_without_weights import Layout, Skimmed, read_in_place, skim
from graphkiln.frontends.onnx.standard import ModelProto, TensorProto

Source: TypeAlias = str | os.PathLike[str] | Serialised | ModelProto
NEWEST_IR_VERSION = 14
_CUT = "it is cut short, damaged, or not an ONNX model"


def read_model(path: Path) -> ModelProto:
    """The model in a file, without its external data."""
    return parse_model(read_message(path, Kind.ONNX))


def read_with_storage(source: Source) -> tuple[ModelProto, Storage]:
    """Large tensors stay where they were read, which saves protobuf's copy of them and the copy out of that."""
    if isinstance(source, ModelProto):
        return source, Storage(None)
    if isinstance(source, Serialised):
        data, path = memoryview(source.data), source.path
        if problem := impostor(source.data[:HEAD_BYTES], Kind.ONNX):
            raise ModelError(problem)
    else:
        data = read_message(path := Path(source), Kind.ONNX)
    slim, storage = read_in_place(data, path, Layout(ModelProto.DESCRIPTOR, {"raw_data"}, external_tensor))
    return parse_model(slim), storage


def skim_model(source: Source) -> tuple[ModelProto, Skimmed]:
    """Likewise, but a file's weights are not read, and its external data may be missing."""
    if isinstance(source, ModelProto | Serialised):
        model, storage = read_with_storage(source)
        return model, Skimmed(storage.path, storage.mapped)
    layout = Layout(ModelProto.DESCRIPTOR, {"raw_data", "float_data", "double_data"}, external_tensor)
    data, skimmed = skim(Path(source), Kind.ONNX, layout)
    return parse_model(data), skimmed


def external_tensor(location: str, offset: int, length: int) -> TensorProto:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def parse_model(data: bytes | memoryview) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"the file cannot be parsed: {_CUT}") from None
    return model


def check_whole(model: ModelProto) -> None:
    """Protobuf has no end mark, so a file that is cut between two fields parses, and lacks the later ones."""
    if model.ir_version > NEWEST_IR_VERSION:
        raise UnsupportedError(
            f"the model has ONNX IR version {model.ir_version}, and this graphkiln reads up to {NEWEST_IR_VERSION}. "
            "Export it with an older ir_version, or upgrade graphkiln."
        )
    if not model.HasField("graph"):
        raise ModelError(f"the model has no graph: {_CUT}")
    if not model.opset_import:
        raise ModelError(f"the model names no opset: {_CUT}")
