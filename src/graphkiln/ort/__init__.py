"""ONNX Runtime's Python interface for inference, over graphkiln. docs/onnxruntime.md describes it."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType

from graphkiln.ort import errors
from graphkiln.ort.binding import IOBinding
from graphkiln.ort.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from graphkiln.ort.options import CPU, ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from graphkiln.ort.session import InferenceSession, ModelMetadata, NodeArg, set_seed
from graphkiln.ort.values import OrtValue

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

# The release of ONNX Runtime whose interface this follows, since libraries test for it.
__version__ = "1.32.0"


def install() -> None:
    """Make `import onnxruntime` give this module. Call it before importing the libraries that use ONNX Runtime."""
    this = sys.modules[__name__]
    if sys.modules.get("onnxruntime", this) is not this:
        warnings.warn("onnxruntime was imported already, and whatever imported it still uses it", stacklevel=2)
    sys.modules["onnxruntime"], sys.modules["onnxruntime.capi"] = this, capi
    sys.modules.update((f"onnxruntime.capi.{name}", getattr(capi, name)) for name in _INNER_MODULES)


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"graphkiln, with the interface of ONNX Runtime {__version__}"


def _nothing_to_do(*arguments: object, **keywords: object) -> None:
    """graphkiln logs nothing, sends no telemetry and has no libraries to load."""


set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _nothing_to_do
enable_telemetry_events = disable_telemetry_events = _nothing_to_do


def _module(name: str, contents: dict[str, object]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
    return module


# Programs import the exceptions, and some the classes, from where ONNX Runtime defines them.
_INNER_MODULES = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")
_CONTENTS = {name: x for name, x in vars(errors).items() if isinstance(x, type) and x.__module__ == errors.__name__}
_CONTENTS |= {name: globals()[name] for name in __all__}
capi = _module("onnxruntime.capi", {x: _module(f"onnxruntime.capi.{x}", {**_CONTENTS}) for x in _INNER_MODULES})
