"""From a file to a ModelProto."""

from pathlib import Path

from google.protobuf.message import DecodeError

from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.format.kinds import Kind
from graphkiln.frontends.common.files import read_message
from graphkiln.frontends.onnx.standard import ModelProto

NEWEST_IR_VERSION = 14
_CUT = "it is cut short, damaged, or not an ONNX model"


def read_model(path: Path) -> ModelProto:
    """The model in a file, without its external data."""
    return parse_model(read_message(path, Kind.ONNX))


def parse_model(data: bytes) -> ModelProto:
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
