"""From a ModelProto to a graph: its inputs and outputs."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from graphkiln import ops
from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import ModelError, UnsupportedError, within
from graphkiln.frontends.common.files import Storage, refuse_repeats
from graphkiln.frontends.common.provenance import INPUT
from graphkiln.frontends.common.read_without_weights import ITSELF
from graphkiln.frontends.common.signature import Declared, Signature, bind_inputs, with_advice
from graphkiln.frontends.onnx.functions import read_functions, read_opsets, refuse_excess, refuse_unsupported
from graphkiln.frontends.onnx.graphs import Context, import_graph
from graphkiln.frontends.onnx.names import initializers
from graphkiln.frontends.onnx.reader import check_whole, read_with_storage
from graphkiln.frontends.onnx.standard import ModelProto, TypeProto, ValueInfoProto
from graphkiln.frontends.onnx.tensors import element_type, open_external_files, read_tensor
from graphkiln.graph import Graph, Parameter, Value, label_new_nodes
from graphkiln.ops.control.items import Item, tensors_in
from graphkiln.ops.control.measured_sizes import NotKnownError

_ONLY_TENSORS = "is not supported here: a compiled model takes and gives tensors. graphkiln.onnx_backend can run it."


def is_model_proto(source: object) -> TypeGuard[ModelProto]:
    return isinstance(source, ModelProto)


def import_model(source: str | os.PathLike[str] | ModelProto, signature: Signature) -> Graph:
    """The graph of a model or its file. It holds no reference to the ModelProto, which is left as it was."""
    if isinstance(source, ModelProto):
        return _import(source, signature, Storage(None))
    with within(os.fspath(source)):
        model, storage = read_with_storage(Path(source))
        return _import(model, signature, storage)


def _import(model: ModelProto, signature: Signature, storage: Storage) -> Graph:
    context, stored = replace(open_model(model, storage), observe=signature.observe), initializers(model.graph)
    declared = [declare(x.name, x.type) for x in model.graph.input if x.name not in stored]
    defaults = {}
    for x in optional_inputs(model):
        with within(f"initializer {x.name!r}"):
            defaults[x.name] = read_tensor(stored[x.name], storage)
        declared.append(_declare_optional(x, defaults[x.name]))
    inputs = bind_inputs(declared, signature)
    defaults = {name: array for name, array in defaults.items() if name not in signature.constants}
    if not signature.overridable:
        inputs |= {name: ops.constant(array) for name, array in defaults.items()}
    for x in model.graph.output:
        with within(f"output {x.name!r}"):
            refuse_container(x)
    outputs = {}
    for name, y in import_outputs(model, inputs, context).items():
        with within(f"output {name!r}"):
            outputs[name] = as_tensor(y)
    parameters = tuple(x for x in inputs.values() if isinstance(x.op, Parameter))
    measures = tuple(context.scope.measures)
    open_external_files(stored.values(), storage)
    graph = Graph(
        parameters,
        tuple(outputs.values()),
        tuple(outputs),
        measures=measures,
        defaults=defaults,
        files=tuple(name for name in storage.mapped if name != ITSELF),
        frozen=tuple(stored),
    )
    return context.provenance.attach(graph)


def refuse_container(x: ValueInfoProto) -> None:
    if x.type.WhichOneof("value") in ("sequence_type", "optional_type"):
        raise UnsupportedError(f"the {_kind(x.type)} {_ONLY_TENSORS}")


def as_tensor(y: Item) -> Value:
    if not isinstance(y, Value):
        raise UnsupportedError(f"a sequence or an optional {_ONLY_TENSORS}")
    return y


def open_model(model: ModelProto, storage: Storage) -> Context:
    """Refuse what is wrong whatever the inputs are, and give the context of the main graph."""
    context = main_context(model, model, storage)
    refuse_unsupported(model.graph.node, context.opsets, context.functions)
    return context


def main_context(model: ModelProto, library: ModelProto, storage: Storage) -> Context:
    """Likewise, but for operators. `library` has the opsets and the functions."""
    check_whole(model)
    context = Context(read_opsets(library.opset_import), read_functions(library), storage, ops.Scope())
    refuse_excess(model.graph.node, context.functions)
    if not model.graph.output:
        raise ModelError("the graph has no outputs")
    refuse_repeats("inputs", [x.name for x in model.graph.input])
    return context


def optional_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """The inputs that have a default. Before IR version 4 every initializer had to be listed, and was a constant."""
    stored = initializers(model.graph)
    return [x for x in model.graph.input if x.name in stored and model.ir_version >= 4]


def import_outputs(model: ModelProto, inputs: Mapping[str, Item], context: Context) -> dict[str, Item]:
    for name, x in inputs.items():
        label_new_nodes(tensors_in([x]), name)
        context.provenance.add_given(name, INPUT, [*tensors_in([x])])
    try:
        results = import_graph(model.graph, inputs, context)
    except NotKnownError as error:
        raise with_advice(error, context.scope) from None
    return {x.name: check_output(x, y) for x, y in zip(model.graph.output, results)}


def declare(name: str, type_: TypeProto) -> Declared:
    with within(f"input {name!r}"):
        if not name or not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
            raise ModelError("that is not a valid name")
        if (kind := type_.WhichOneof("value")) is None:
            raise ModelError("it has no type")
        if kind != "tensor_type":
            verdict = _ONLY_TENSORS if kind in ("sequence_type", "optional_type") else "is not supported"
            raise UnsupportedError(f"the {_kind(type_)} {verdict}")
        tensor = type_.tensor_type
        sizes = (_declared_size(n.dim_value if n.HasField("dim_value") else str(n.dim_param)) for n in tensor.shape.dim)
        return Declared(name, element_type(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)


def _kind(type_: TypeProto) -> str:
    return str(type_.WhichOneof("value")).replace("_", " ")


def _declare_optional(x: ValueInfoProto, default: Array) -> Declared:
    """The default has the last word where the declaration is missing or stale."""
    exact = Declared(x.name, dtype_of(default.dtype), default.shape, has_default=True)
    if not x.type.tensor_type.elem_type or (shape := declare(x.name, x.type).shape) is None:
        return exact
    fits = len(shape) == default.ndim and all(a == b for a, b in zip(shape, default.shape) if isinstance(a, int))
    return replace(exact, shape=shape) if fits else exact


def _declared_size(size: int | str) -> int | str | None:
    # Exporters write -1 or "?" for sizes that are unknown, and that need not equal one another.
    unknown = size < 0 if isinstance(size, int) else size in ("", "?")
    return None if unknown else size


def check_output(x: ValueInfoProto, y: Item) -> Item:
    """Declared shapes are not checked: they go stale when a model's inputs are edited, and nothing relies on them."""
    with within(f"output {x.name!r}"):
        if not isinstance(x.name, str):
            raise ModelError("that is not a valid name")
        if (code := x.type.tensor_type.elem_type) and isinstance(y, Value) and element_type(code) is not y.dtype:
            raise ModelError(f"it is declared as {element_type(code)}, but the graph computes {y.dtype}")
    return y
