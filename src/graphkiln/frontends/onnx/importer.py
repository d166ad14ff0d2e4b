"""From a ModelProto to a graph: its inputs and outputs."""

import os
from pathlib import Path
from typing import TypeGuard

from onnx import ModelProto, ValueInfoProto

import graphkiln.frontends.onnx.operators  # noqa: F401 (fills the registry)
from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.functions import read_functions, read_opsets, refuse_unsupported
from graphkiln.frontends.onnx.graphs import Context, import_graph
from graphkiln.frontends.onnx.names import initializers, refuse_repeats, within
from graphkiln.frontends.onnx.reader import check_whole, read_model
from graphkiln.frontends.onnx.tensors import Storage, element_type
from graphkiln.frontends.signature import Declared, Signature, bind_inputs
from graphkiln.graph import Graph, Parameter, Value, label_new_nodes


def is_model_proto(source: object) -> TypeGuard[ModelProto]:
    return isinstance(source, ModelProto)


def import_model(source: str | os.PathLike[str] | ModelProto, signature: Signature) -> Graph:
    """The graph of a model or its file. It holds no reference to the ModelProto, which is left as it was."""
    if isinstance(source, ModelProto):
        return _import(source, signature, Storage(None))
    with within(os.fspath(source)):
        return _import(read_model(Path(source)), signature, Storage(Path(source)))


def _import(model: ModelProto, signature: Signature, storage: Storage) -> Graph:
    check_whole(model)
    graph, context = model.graph, Context(read_opsets(model.opset_import), read_functions(model), storage, ops.Scope())
    refuse_unsupported(graph.node, context.opsets, context.functions)
    if not graph.output:
        raise ModelError("the graph has no outputs")
    refuse_repeats("inputs", [x.name for x in graph.input])
    stored = initializers(graph)
    inputs = bind_inputs([_declare(x) for x in graph.input if x.name not in stored], signature)
    for name, value in inputs.items():
        label_new_nodes([value], name)
    outputs = {x.name: _check_output(x, y) for x, y in zip(graph.output, import_graph(graph, inputs, context))}
    parameters = tuple(x for x in inputs.values() if isinstance(x.op, Parameter))
    return Graph(parameters, tuple(outputs.values()), tuple(outputs), measures=tuple(context.scope.measures))


def _declare(x: ValueInfoProto) -> Declared:
    with within(f"input {x.name!r}"):
        if not x.name or not isinstance(x.name, str):  # protobuf gives bytes for what is not UTF-8
            raise ModelError("that is not a valid name")
        if (kind := x.type.WhichOneof("value")) is None:
            raise ModelError("it has no type")
        if kind != "tensor_type":
            raise UnsupportedError(f"the {kind.replace('_', ' ')} is not supported")
        tensor = x.type.tensor_type
        sizes = (_declared_size(n.dim_value if n.HasField("dim_value") else str(n.dim_param)) for n in tensor.shape.dim)
        return Declared(x.name, element_type(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)


def _declared_size(size: int | str) -> int | str | None:
    # Exporters write -1 or "?" for sizes that are unknown, and that need not equal one another.
    unknown = size < 0 if isinstance(size, int) else size in ("", "?")
    return None if unknown else size


def _check_output(x: ValueInfoProto, value: Value) -> Value:
    """Declared shapes are not checked: they go stale when a model's inputs are edited, and nothing relies on them."""
    with within(f"output {x.name!r}"):
        if not isinstance(x.name, str):
            raise ModelError("that is not a valid name")
        if (code := x.type.tensor_type.elem_type) and element_type(code) is not value.dtype:
            raise ModelError(f"it is declared as {element_type(code)}, but the graph computes {value.dtype}")
    return value
