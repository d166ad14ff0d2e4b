"""The standard's messages and signatures, had without importing the `onnx` package wherever that can be avoided.

That import takes longer than reading and optimising most models, since it makes ml_dtypes register thousands of loops
with NumPy. Only a function body or an attribute that no translation takes needs the whole package.
"""

import json
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.internal import api_implementation

from graphkiln.runtime.platform.forks import no_fork

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "attribute_value",
    "input_types",
    "whole_package",
]

# scripts/list_operators.py writes it from the standard's schemas.
INPUT_TYPES = Path(__file__).with_name("input_types.json")


@no_fork()
def whole_package() -> Any:
    return import_module("onnx")


def _messages() -> Any:
    """protobuf's usual implementation keeps one class for each message, so a later `import onnx` finds these again."""
    if "onnx" not in sys.modules and api_implementation.Type() == "upb" and (package := find_spec("onnx")):
        spec = PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
        if spec and spec.loader:
            spec.loader.exec_module(module := module_from_spec(spec))
            return module
    return whole_package()


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    globals().update((name, x) for name, x in vars(_messages()).items() if name in __all__)

# The field that holds each type of attribute. Most are named as their types are.
_SHORT = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_FIELDS = {code: _SHORT.get(name, name.lower()) for name, code in AttributeProto.AttributeType.items()}


def attribute_value(attribute: AttributeProto) -> Any:
    if not attribute.type:
        return None
    value = getattr(attribute, field := _FIELDS[attribute.type])
    return list(value) if field != "s" and field.endswith("s") else value


def input_types(domain: str, op_type: str, opset: int) -> list[list[str]]:
    """For each input of an operator, the names of the element types that it may have."""
    table = _read_input_types()
    versions = table["operators"].get(f"{domain}.{op_type}" if domain else op_type, {})
    since = max((version for version in versions if int(version) <= opset), key=int, default=None)
    return [table["sets"][number].split() for number in versions.get(since, ())]


@cache
def _read_input_types() -> Any:
    return json.loads(INPUT_TYPES.read_bytes())
