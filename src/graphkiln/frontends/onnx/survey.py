"""A dry translation of a model, with stand-ins for its weights, that carries on past the nodes that fail."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from onnx import AttributeProto, GraphProto, ModelProto, SparseTensorProto, TensorProto, ValueInfoProto

from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.base.reading import Kind
from graphkiln.frontends.common.findings import Finding, Survey, finding_of
from graphkiln.frontends.common.read_without_weights import Layout, Skimmed, skim
from graphkiln.frontends.common.signature import Declared, Signature, bind_inputs
from graphkiln.frontends.common.support_check import sure_error, unread
from graphkiln.frontends.onnx import importer
from graphkiln.frontends.onnx.functions import (
    Site,
    missing_operators,
    read_opsets,
    sites,
)
from graphkiln.frontends.onnx.graphs import Context, import_node
from graphkiln.frontends.onnx.names import initializers, label, reads, sort_nodes, subgraphs
from graphkiln.frontends.onnx.reader import parse_model
from graphkiln.frontends.onnx.registry import NEWEST_OPSET
from graphkiln.frontends.onnx.tensors import element_type, read_stand_in
from graphkiln.graph import Value
from graphkiln.ops.control.items import Item
from graphkiln.runtime.core.feed import name_shapes

# The standard's names for an attribute that is the number of an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def _external(location: str, offset: int, length: int) -> bytes:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


_LAYOUT = Layout(
    {
        "Model": {ModelProto.GRAPH_FIELD_NUMBER: "Graph", ModelProto.FUNCTIONS_FIELD_NUMBER: "Function"},
        "Function": {7: "Node"},
        "Graph": {GraphProto.NODE_FIELD_NUMBER: "Node", GraphProto.INITIALIZER_FIELD_NUMBER: "Tensor"},
        "Node": {5: "Attribute"},
        "Attribute": {AttributeProto.T_FIELD_NUMBER: "Tensor", AttributeProto.G_FIELD_NUMBER: "Graph"},
    },
    {TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER},
    _external,
)


def survey_model(source: str | os.PathLike[str] | ModelProto, signature: Signature) -> Survey:
    if isinstance(source, ModelProto):
        model, storage = source, Skimmed(None)
    else:
        data, storage = skim(Path(source), Kind.ONNX, _LAYOUT)
        model = parse_model(data)
    survey, graph = Survey(len(model.graph.node)), model.graph
    context = replace(importer.main_context(model, _with_known_opset(model, survey), storage), dry=True)
    order = sort_nodes(graph, [*{x.name for x in graph.input}.union(initializers(graph))])
    survey.findings += missing_operators(enumerate(graph.node), context.opsets, context.functions)
    values = _stored(graph, storage, survey) | _inputs(model, signature, survey)
    failures, guessed = _translate(graph, order, values, context, storage, survey)
    _explain(graph, failures, context, survey)
    for x in graph.output:
        with _noting(survey, x.name, "output"):
            if code := x.type.tensor_type.elem_type:
                element_type(code)
            importer.refuse_container(x)
            if x.name in values and x.name not in guessed:
                importer.as_tensor(importer.check_output(x, values[x.name]))
    survey.notes += storage.missing.values()
    return survey


@contextmanager
def _noting(survey: Survey, name: str, where: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        error.args = (str(error).removeprefix(f"{where} {name!r}: "),)
        survey.findings.append(finding_of(error, str(name), where=where))


def _with_known_opset(model: ModelProto, survey: Survey) -> ModelProto:
    """The opsets and functions of a model. One of a later opset is read as one of the newest that is known."""
    known = ModelProto(opset_import=model.opset_import, functions=model.functions)
    errors = []
    for entry in (*known.opset_import, *(x for function in known.functions for x in function.opset_import)):
        try:
            read_opsets([entry])
        except UnsupportedError as error:
            errors.append(error)
            entry.version = NEWEST_OPSET
    survey.findings += [Finding("opset", str(error), "ai.onnx", "domain") for error in errors[:1]]
    return known


def _stored(graph: GraphProto, storage: Skimmed, survey: Survey) -> dict[str, Item]:
    used = {name for node in graph.node for name in reads(node)} | {x.name for x in graph.output}
    values: dict[str, Item] = {}
    for name, tensor in initializers(graph).items():
        if name in used:
            with _noting(survey, name, "initializer"):
                values[name] = read_stand_in(tensor, storage)
    return values


def _inputs(model: ModelProto, signature: Signature, survey: Survey) -> dict[str, Value]:
    """The inputs that can be bound, less those that keep their default."""
    stored = initializers(model.graph)
    shapes = name_shapes(signature.shapes, [x.name for x in model.graph.input if x.name not in stored])
    chosen = {*shapes, *signature.constants}
    declared: list[Declared] = []
    for x in model.graph.input:
        if x.name not in stored:
            with _noting(survey, x.name, "input"):
                if (found := importer.declare(x.name, x.type)).shape is None and x.name not in chosen:
                    raise ModelError("the model does not give its rank. Give its shape with shapes=.")
                declared.append(found)
    for x in importer.optional_inputs(model):
        with suppress(ModelError):
            if (found := importer.declare(x.name, x.type)).shape is not None or x.name in chosen:
                declared.append(found)
    lost = {x.name for x in model.graph.input} - {x.name for x in declared}
    shapes = {name: shape for name, shape in shapes.items() if name not in lost}
    constants = {name: x for name, x in signature.constants.items() if name not in lost}
    inputs = bind_inputs(declared, replace(signature, shapes=shapes, constants=constants))
    return {name: x for name, x in inputs.items() if name not in stored or name in constants}


def _translate(
    graph: GraphProto, order: list[int], values: dict[str, Item], context: Context, storage: Skimmed, survey: Survey
) -> tuple[dict[int, ModelError | None], set[str]]:
    """Fill in `values`. Give the nodes that have no translation, with any error, and the names that rest on a guess.

    The results of such a node are guessed from the types that the model declares for them.
    """
    declared = {x.name: x for x in (*graph.value_info, *graph.output)}
    incomplete = any(x.kind == "operator" for x in survey.findings)
    failures: dict[int, ModelError | None] = {}
    guessed: set[str] = set()
    for index in order:
        node = graph.node[index]
        needed, outputs, error = reads(node), list(filter(None, node.output)), None
        doubtful = not guessed.isdisjoint(needed)
        if not (incomplete and missing_operators([(index, node)], context.opsets, context.functions)):
            if all(name in values for name in needed):
                try:
                    values.update(zip(outputs, import_node(node, values, context)))
                    guessed.update(outputs * doubtful)
                    continue
                except ModelError as raised:
                    error = sure_error(raised, context.scope, doubtful or bool(storage.missing))
            survey.untried += error is None
        failures[index] = error
        guessed.update(outputs)
        for name in outputs:
            with suppress(ModelError):
                if name in declared and (guess := _guess(declared[name])):
                    values[name] = guess
    return failures, guessed


def _guess(x: ValueInfoProto) -> Value | None:
    if (found := importer.declare(x.name, x.type)).shape is None:
        return None
    return unread(x.name, found.dtype, found.shape)


def _explain(graph: GraphProto, failures: Mapping[int, ModelError | None], context: Context, survey: Survey) -> None:
    """A translation stops at its first fault, so look for all that the signatures show, at any depth."""
    told: set[str] = set()
    for site in sites([(index, graph.node[index]) for index in sorted(failures)], context.opsets, context.functions):
        for error, finding in _faults(site, context):
            told.add(str(error))
            survey.findings.append(finding)
    for index, failure in failures.items():
        if failure and not any(map(str(failure).endswith, told)):
            node = graph.node[index]
            survey.findings.append(finding_of(failure, label(node, index), str(node.op_type)))


def _faults(site: Site, context: Context) -> Iterator[tuple[ModelError, Finding]]:
    for attribute in site.node.attribute:
        try:
            if site.read_attribute and not attribute.ref_attr_name:
                if attribute.HasField("t"):
                    read_stand_in(attribute.t, context.storage)
                    attribute = AttributeProto(name=attribute.name, type=attribute.type, t=_EMPTY)
                site.read_attribute(attribute, context.storage)
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i:
                    element_type(attribute.i)
        except ModelError as error:
            yield error, finding_of(error, site.label, str(site.node.op_type), kind="attribute")
    for name, tensor in (item for graph in subgraphs(site.node.attribute) for item in initializers(graph).items()):
        try:
            element_type((tensor.values if isinstance(tensor, SparseTensorProto) else tensor).data_type)
        except ModelError as error:
            yield error, finding_of(error, str(name), where="initializer")


_EMPTY = TensorProto(data_type=TensorProto.FLOAT, dims=[0])
