"""From a ModelProto to a graph: its inputs and outputs."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from graphkiln import ops
from graphkiln.base.dtypes import STRING, Array, dtype_of
from graphkiln.base.errors import ModelError, within
from graphkiln.format.description import Border, Container
from graphkiln.frontends.common.files import Storage, refuse_repeats
from graphkiln.frontends.common.provenance import INPUT
from graphkiln.frontends.common.read_without_weights import ITSELF
from graphkiln.frontends.common.signature import Declared, Signature, bind_inputs, with_advice
from graphkiln.frontends.onnx.border import Input, declare, declare_input, flatten_output, item_of
from graphkiln.frontends.onnx.cases import Cases, settle
from graphkiln.frontends.onnx.functions import read_functions, read_opsets, refuse_excess, refuse_unsupported
from graphkiln.frontends.onnx.graphs import Context, import_graph
from graphkiln.frontends.onnx.names import initializers, text_of
from graphkiln.frontends.onnx.reader import Source, check_whole, read_with_storage
from graphkiln.frontends.onnx.standard import GraphProto, ModelProto, ValueInfoProto
from graphkiln.frontends.onnx.tensors import element_type, open_external_files, read_tensor
from graphkiln.graph import Graph, Parameter, Value, label_new_nodes
from graphkiln.ops import text
from graphkiln.ops.control.items import Item, tensors_in
from graphkiln.ops.control.measured_sizes import NotKnownError

# What exporters write for sizes that have nothing to do with each other.
_PLACEHOLDERS = ("None", "none", "-1", "unk", "unknown", "dynamic")


def is_model_proto(source: object) -> TypeGuard[ModelProto]:
    return isinstance(source, ModelProto)


def import_model(source: Source, signature: Signature) -> Graph:
    """The graph of a model or its file. It holds no reference to the ModelProto, which is left as it was."""
    with within(os.fspath(source)) if isinstance(source, str | os.PathLike) else nullcontext():
        model, storage = read_with_storage(source)
        graph, cases = settle(partial(_import, model, signature, storage), signature.cases)
        return replace(graph, cases=cases, metadata=metadata_of(model))


def metadata_of(model: ModelProto) -> tuple[tuple[str, str], ...]:
    return tuple((text_of(x.key), text_of(x.value)) for x in model.metadata_props)


def _import(model: ModelProto, signature: Signature, storage: Storage, cases: Cases) -> tuple[Graph, bool]:
    """It also says whether the outputs have the ranks that the model declares."""
    context, stored = open_model(model, storage), initializers(model.graph)
    context = replace(context, scope=ops.Scope(strings=signature.strings), observe=signature.observe, cases=cases)
    given = [declare_input(x.name, x.type, signature) for x in model.graph.input if x.name not in stored]
    defaults = {}
    for x in optional_inputs(model):
        with within(f"initializer {x.name!r}"):
            array = read_tensor(stored[x.name], storage)
        defaults[x.name] = text.numbers(array, context.scope).view(STRING.numpy) if array.dtype.hasobject else array
        given.append(Input(Container(x.name, "tensor", (x.name,)), [_declare_optional(x, defaults[x.name])]))
    bound = bind_parts(given, signature)
    defaults = {name: array for name, array in defaults.items() if name not in signature.constants}
    if not signature.overridable:
        bound |= {name: ops.constant(array) for name, array in defaults.items()}
    results = _import_outputs(model, {x.container.name: item_of(x, bound) for x in given}, context)
    containers, outputs = [], dict[str, Value]()
    for name, y in results.items():
        container, tensors = flatten_output(name, y, context.scope)
        label_new_nodes([*tensors.values(), *context.scope.measures], name)
        containers.append(container)
        outputs |= tensors
    parameters = {name: x for name, x in bound.items() if isinstance(x.op, Parameter)}
    fed = [x.container for x in given if not parameters.keys().isdisjoint(x.container.ports)]
    is_plain = all(x.ports == (x.name,) for x in (*fed, *containers)) and len(signature.strings) == 1
    is_plain &= all(x.dtype is not STRING for x in (*parameters.values(), *outputs.values()))
    open_external_files(stored.values(), storage)
    graph = Graph(
        tuple(parameters.values()),
        tuple(outputs.values()),
        tuple(outputs),
        measures=tuple(context.scope.measures),
        defaults=defaults,
        files=tuple(name for name in storage.mapped if name != ITSELF),
        frozen=tuple(stored),
        border=None if is_plain else Border(tuple(fed), tuple(containers), tuple(signature.strings)),
    )
    return context.provenance.attach(graph), has_declared_ranks(
        model.graph, [results[x.name] for x in model.graph.output]
    )


def has_declared_ranks(graph: GraphProto, results: Sequence[Item]) -> bool:
    pairs = ((x.type.tensor_type, y) for x, y in zip(graph.output, results) if isinstance(y, Value))
    return all(len(tensor.shape.dim) == y.rank for tensor, y in pairs if tensor.HasField("shape"))


def bind_parts(inputs: Sequence[Input], signature: Signature) -> dict[str, Value]:
    """The tensors that stand for some inputs, by name.

    Axes of the same name have the same size, but for a placeholder, and a name that just one input repeats.
    """
    declared, seen = [x for each in inputs for x in each.parts], set[str]()
    users = Counter(n for x in declared for n in set(x.shape or ()))

    def untied(size: int | str | None) -> int | str | None:
        if not isinstance(size, str) or size in signature.dims or size in signature.named:
            return size
        if size in seen and (size in _PLACEHOLDERS or users[size] == 1):
            return None
        seen.add(size)
        return size

    tables = {x.container.name for x in inputs if x.element}
    shapes = {name: shape for name, shape in signature.shapes.items() if name not in tables}
    declared = [replace(x, shape=x.shape and tuple(map(untied, x.shape))) for x in declared]
    if signature.cases is not None:  # ONNX Runtime holds no feed to the shape of a scalar.
        declared = [replace(x, shape=None) if x.shape == () and x.name in shapes else x for x in declared]
    return bind_inputs(declared, replace(signature, shapes=shapes))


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


def _import_outputs(model: ModelProto, inputs: Mapping[str, Item], context: Context) -> dict[str, Item]:
    for name, x in inputs.items():
        label_new_nodes(tensors_in([x]), name)
        context.provenance.add_given(name, INPUT, [*tensors_in([x])])
    try:
        results = import_graph(model.graph, inputs, context)
    except NotKnownError as error:
        raise with_advice(error, context.scope) from None
    return {x.name: check_output(x, y) for x, y in zip(model.graph.output, results)}


def _declare_optional(x: ValueInfoProto, default: Array) -> Declared:
    """The default has the last word where the declaration is missing or stale."""
    exact = Declared(x.name, dtype_of(default.dtype), default.shape, has_default=True)
    with within(f"input {x.name!r}"):
        if not x.type.tensor_type.elem_type or (shape := declare(x.name, x.type).shape) is None:
            return exact
    fits = len(shape) == default.ndim and all(a == b for a, b in zip(shape, default.shape) if isinstance(a, int))
    return replace(exact, shape=shape) if fits else exact


def check_output(x: ValueInfoProto, y: Item) -> Item:
    """Declared shapes are not checked: they go stale when a model's inputs are edited, and nothing relies on them."""
    with within(f"output {x.name!r}"):
        if not isinstance(x.name, str):
            raise ModelError("that is not a valid name")
        if (code := x.type.tensor_type.elem_type) and isinstance(y, Value) and element_type(code) is not y.dtype:
            raise ModelError(f"it is declared as {element_type(code)}, but the graph computes {y.dtype}")
    return y
