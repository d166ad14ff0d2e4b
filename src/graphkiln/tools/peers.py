"""Other engines, opened on the same model and inputs to compare with."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError, suggest
from graphkiln.runtime.core.model import Model
from graphkiln.tools.models import is_compiled

PEERS = ("onnxruntime",)
# ONNX's names for the types that NumPy calls otherwise.
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    run: Callable[[], list[Array]]


def check_peer(name: str, source: Path) -> None:
    """Refuse a comparison that cannot be made, before time goes into compiling."""
    if name not in PEERS:
        raise OptionError(f"cannot compare against {name!r}. {suggest(name, PEERS)}")
    if is_compiled(source):
        raise OptionError(f"{name} cannot run {source}. Give the .onnx file that it was compiled from.")
    if find_spec(name) is None:
        raise OptionError(f"{name} is not installed. Install it with `pip install {name}`.")


def open_onnxruntime(
    source: Path, model: Model, feed: Mapping[str, Array], constants: Mapping[str, Any], threads: int
) -> Peer:
    """A session that knows every size that `model` was compiled for, so that it may specialise as much."""
    ort = _import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4

    path: str | bytes = os.fspath(source)
    if os.fsencode(path) != str(path).encode(errors="ignore"):  # it takes a path only in UTF-8
        path = source.read_bytes()
        _set_folder(options, source)

    def start() -> Any:
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    try:
        session = start()
        declared = {x.name: x for x in session.get_inputs()}
        pairs = (pair for x in model.inputs if x.name in declared for pair in zip(declared[x.name].shape, x.shape))
        if fixed := {name: size for name, size in pairs if isinstance(name, str) and isinstance(size, int)}:
            for name, size in fixed.items():
                options.add_free_dimension_override_by_name(name, size)
            session = start()
        types = {
            x.name: x.type[len("tensor(") : -1] for x in (*declared.values(), *session.get_overridable_initializers())
        }
        inputs = {**feed, **{k: np.asarray(v, _NUMPY_NAMES.get(types[k], types[k])) for k, v in constants.items()}}
        session.run(None, inputs)
    except Exception as error:  # its errors share no base class
        raise RunError(f"onnxruntime cannot run {source}: {error}") from error
    return Peer("onnxruntime", ort.__version__, lambda: session.run(None, inputs))


def evaluate_with_onnxruntime(model: bytes, source: Path, feed: Mapping[str, Array]) -> dict[str, Any]:
    """The outputs by name, computed node by node with no rewrites. External data lies beside `source`."""
    ort = _import_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    _set_folder(options, source)
    try:
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        results = session.run(None, {name: np.asarray(x, order="C") for name, x in feed.items()})
    except Exception as error:  # its errors share no base class
        raise RunError(f"onnxruntime cannot run {source}: {error}") from error
    return {x.name: y for x, y in zip(session.get_outputs(), results)}


def _set_folder(options: Any, source: Path) -> None:
    """Say where the external data lies, for a model that is given as bytes."""
    folder = os.fsencode(source.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)


def _import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    import onnxruntime

    return onnxruntime
