"""The standard's back-end interface, `onnx.backend.base.Backend`, as a module."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import IR_VERSION, ModelProto, NodeProto, ValueInfoProto, defs, helper

from graphkiln import compiler
from graphkiln.base.errors import InputError, KilnError, ModelError, OptionError
from graphkiln.compiler.options import Options
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.onnx.importer import open_model
from graphkiln.frontends.onnx.registry import NEWEST_OPSET, canonical_domain
from graphkiln.onnx_backend.prepared import PreparedModel

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the device, the opset and every operator are supported."""
    try:
        open_model(model, Storage(None))
    except KilnError:
        return False
    return supports_device(device)


def prepare(model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Compile a model. Keywords go to `graphkiln.compile`, except those that are meant for other back ends."""
    if not supports_device(device):
        raise OptionError(f"the device {device!r} is not supported. Use 'CPU'.")
    if not isinstance(model, ModelProto):
        raise ModelError(f"cannot prepare a {type(model).__name__}. Give an onnx.ModelProto.")
    options = {name: x for name, x in kwargs.items() if name in inspect.signature(compiler.compile).parameters}
    return PreparedModel(model, Options(**options))


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, of the newest opset unless `opset_version` names another. Its outputs' types are inferred."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(given) not in (len(names), len(node.input)):
            raise InputError(f"the node takes {len(names)} inputs, not {len(given)}")
        inputs = dict(zip(names if len(given) == len(names) else node.input, given))
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"input {missing[0]!r} is missing")
    feed, domain = {name: inputs[name] for name in names}, canonical_domain(node.domain)
    newest = {"": NEWEST_OPSET, "ai.onnx.ml": defs.onnx_ml_opset_version()}
    opsets = {**newest, domain: kwargs.pop("opset_version", newest.get(domain, 1))}
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], node.op_type, [_describe(name, x) for name, x in feed.items()], outputs)
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return run_model(helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION), feed, device, **kwargs)


def _describe(name: str, x: Any) -> ValueInfoProto:
    is_sequence = isinstance(x, list) and x and isinstance(x[0], np.ndarray)
    try:
        array = np.asarray(x[0] if is_sequence else x)
        element = helper.np_dtype_to_tensor_dtype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array of one of ONNX's types: {error}") from None
    if is_sequence:
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(name, element, array.shape)
