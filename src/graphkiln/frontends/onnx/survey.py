"""What the survey behind `check` needs to know of an ONNX model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from graphkiln import ops
from graphkiln.base.errors import ModelError, OptionError, UnsupportedError
from graphkiln.frontends.common.findings import Finding, finding_of
from graphkiln.frontends.common.read_without_weights import unread
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.common.survey import Step, Subject, Survey
from graphkiln.frontends.onnx import importer
from graphkiln.frontends.onnx.border import Input, declare, declare_input, item_of
from graphkiln.frontends.onnx.cases import Cases, settle
from graphkiln.frontends.onnx.functions import Site, missing_operators, read_opsets, sites
from graphkiln.frontends.onnx.graphs import Context, import_graph, import_node
from graphkiln.frontends.onnx.names import initializers, label, reads, sort_nodes, subgraphs
from graphkiln.frontends.onnx.reader import Source, skim_model
from graphkiln.frontends.onnx.registry import NEWEST_OPSET
from graphkiln.frontends.onnx.standard import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)
from graphkiln.frontends.onnx.tensors import element_type, read_stand_in
from graphkiln.graph import Value
from graphkiln.ops.control.items import Item
from graphkiln.runtime.core.feed import name_shapes

# The standard's names for an attribute that is the number of an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_SQUEEZE_ALL = ("Squeeze", 1)


def open_subject(source: Source, signature: Signature, survey: Survey) -> Subject:
    model, storage = skim_model(source)
    graph, survey.missing_files = model.graph, storage.missing
    context = replace(importer.main_context(model, _with_known_opset(model, survey), storage), dry=True)
    order = sort_nodes(graph, [*{x.name for x in graph.input}.union(initializers(graph))])
    missing = missing_operators(enumerate(graph.node), context.opsets, context.functions)

    def translate() -> None:
        values = _stored(graph, context, survey) | _inputs(model, signature, survey)
        cases = Cases() if missing else _likeliest_cases(graph, values, context, signature)
        guessed = _translate(graph, order, values, replace(context, cases=cases), survey, bool(missing))
        for x in graph.output:
            with survey.noting(x.name, "output"):
                if code := x.type.tensor_type.elem_type:
                    element_type(code)
                if x.name in values and x.name not in guessed:
                    importer.check_output(x, values[x.name])

    return Subject(str(graph.name), len(graph.node), missing, translate)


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


def _likeliest_cases(graph: GraphProto, values: dict[str, Item], context: Context, signature: Signature) -> Cases:
    """Those that compiling would end with, where the feed decides a rank."""
    tried = [Cases()]

    def read(cases: Cases) -> tuple[None, bool]:
        tried.append(cases)
        results = import_graph(graph, values, replace(context, scope=ops.Scope(), cases=cases))
        return None, importer.has_declared_ranks(graph, results)

    if any(node.op_type in ("If", "Loop") or (node.op_type, len(node.input)) == _SQUEEZE_ALL for node in graph.node):
        with suppress(ModelError):
            return Cases({case.node: case.taken for case in settle(read, signature.cases)[1]})
    return Cases(tried[-1].wanted, refused=tried[-1].refused)


def _stored(graph: GraphProto, context: Context, survey: Survey) -> dict[str, Item]:
    used = {name for node in graph.node for name in reads(node)} | {x.name for x in graph.output}
    values: dict[str, Item] = {}
    for name, tensor in initializers(graph).items():
        if name in used:
            with survey.noting(name, "initializer"):
                values[name] = read_stand_in(tensor, context.storage, context.scope)
    return values


def _inputs(model: ModelProto, signature: Signature, survey: Survey) -> dict[str, Item]:
    """The inputs that can be bound, less those that keep their default."""
    stored = initializers(model.graph)
    shapes = name_shapes(signature.shapes, [x.name for x in model.graph.input if x.name not in stored])
    chosen = {*shapes, *signature.constants}

    def declared(x: ValueInfoProto) -> Input:
        with suppress(OptionError):
            found = declare_input(x.name, x.type, signature)
            if all(part.shape is not None or part.name in chosen for part in found.parts):
                return found
        raise ModelError("the model does not give its rank. Give its shape with shapes=.")

    given: list[Input] = []
    for x in model.graph.input:
        if x.name not in stored:
            with survey.noting(x.name, "input"):
                given.append(declared(x))
    for x in importer.optional_inputs(model):
        with suppress(ModelError):
            given.append(declared(x))
    lost = {x.name for x in model.graph.input} - {x.container.name for x in given}
    shapes = {name: shape for name, shape in shapes.items() if name not in lost}
    constants = {name: x for name, x in signature.constants.items() if name not in lost}
    bound = importer.bind_parts(given, replace(signature, shapes=shapes, constants=constants))
    inputs = {x.container.name: item_of(x, bound) for x in given}
    return {name: x for name, x in inputs.items() if name not in stored or name in constants}


def _translate(
    graph: GraphProto, order: list[int], values: dict[str, Item], context: Context, survey: Survey, incomplete: bool
) -> set[str]:
    """Fill in `values`, and give the names that rest on a guess. The model is `incomplete` if operators are missing.

    The results of a node that fails are guessed from the types that the model declares for them.
    """
    declared = {x.name: x for x in (*graph.value_info, *graph.output)}
    failed, guessed = dict[int, NodeProto](), set[str]()

    def translate(node: NodeProto, name: str) -> dict[str, Item]:
        return dict(zip(filter(None, node.output), import_node(node, values, replace(context, path=f"{name}/"))))

    def guess(index: int) -> dict[str, Value]:
        failed[index] = graph.node[index]
        return dict(_declared_stand_ins([declared[name] for name in failed[index].output if name in declared]))

    for index in order:
        node, needed = graph.node[index], reads(graph.node[index])
        doubtful = not guessed.isdisjoint(needed)
        supported = not (incomplete and missing_operators([(index, node)], context.opsets, context.functions))
        ready = all(name in values for name in needed)
        survey.untried += supported and not ready
        work = partial(translate, node, label(node, index)) if supported and ready else None
        step = Step(node, label(node, index), str(node.op_type), work, partial(guess, index))
        values |= survey.attempt(step, context.scope, doubtful, ModelError)
        if doubtful or index in failed:
            guessed.update(filter(None, node.output))
    # A translation stops at its first fault, so look for all that the signatures show, at any depth.
    inside = sites(sorted(failed.items()), context.opsets, context.functions)
    survey.report_failures(fault for site in inside for fault in _faults(site, context))
    return guessed


def _declared_stand_ins(declared: Sequence[ValueInfoProto]) -> Iterator[tuple[str, Value]]:
    for x in declared:
        with suppress(ModelError):
            if (found := declare(x.name, x.type)).shape is not None:
                yield x.name, unread(x.name, found.dtype, found.shape)


def _faults(site: Site, context: Context) -> Iterator[tuple[ModelError, Finding]]:
    for attribute in site.node.attribute:
        try:
            if site.read_attribute and not attribute.ref_attr_name:
                if attribute.HasField("t"):
                    read_stand_in(attribute.t, context.storage, context.scope)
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
