"""The translation of a graph's nodes, in order: the main graph's, a subgraph's, or a function body's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from graphkiln import ops
from graphkiln.base import limits
from graphkiln.base.errors import ModelError, within
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.common.provenance import WEIGHT, Provenance
from graphkiln.frontends.common.signature import Observer, SourceNode
from graphkiln.frontends.onnx.cases import Cases
from graphkiln.frontends.onnx.casts import closing_casts
from graphkiln.frontends.onnx.custom import call_registered, find_registered
from graphkiln.frontends.onnx.functions import Functions, expand
from graphkiln.frontends.onnx.names import describe, free_names, initializers, label, reads, sort_nodes
from graphkiln.frontends.onnx.registry import Subgraph, canonical_domain, translate
from graphkiln.frontends.onnx.standard import (
    AttributeProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)
from graphkiln.frontends.onnx.tensors import ELEMENT_TYPES, as_constant, read_stand_in, read_tensor
from graphkiln.graph import Value, label_new_nodes
from graphkiln.ops.control.items import Item, Pattern, tensors_in
from graphkiln.ops.control.measured_sizes import LARGEST


@dataclass(frozen=True)
class Context:
    """Where a graph lies. `path` names the nodes that it lies in, and starts the origin of each of its own."""

    opsets: Mapping[str, int]
    functions: Functions
    storage: Storage
    scope: ops.Scope
    path: str = ""
    # How many of those are calls, and how many have subgraphs.
    calls: int = 0
    regions: int = 0
    # Whether stand-ins take the place of weights, as in `check`.
    dry: bool = False
    observe: Observer | None = None
    provenance: Provenance = field(default_factory=Provenance)
    cases: Cases = field(default_factory=Cases)


def import_graph(graph: GraphProto, given: Mapping[str, Item], context: Context) -> list[Item]:
    """A graph's outputs. What is `given` takes the place of an initializer of the same name."""
    limits.check_depth(context.calls, context.regions)
    with context.cases.on_trial():
        return _import_nodes(graph, given, context)


def _import_nodes(graph: GraphProto, given: Mapping[str, Item], context: Context) -> list[Item]:
    stored, values = {name: x for name, x in initializers(graph).items() if name not in given}, dict(given)
    order = sort_nodes(graph, [*given, *stored])
    operands = [reads(node) for node in graph.node]
    used = {name for names in operands for name in names} | {x.name for x in graph.output}
    for name, tensor in stored.items():
        if name in used:
            with within(f"initializer {name!r}"):
                values[name] = constant = _read_weight(tensor, context)
            label_new_nodes([constant], name, nested=True)
        context.provenance.add_given(str(name), WEIGHT, [*tensors_in([values[name]])] if name in used else [])
    closing = closing_casts(graph)
    for index in order:
        node, measured = graph.node[index], len(context.scope.measures)
        origin, mark = context.path + label(node, index), context.provenance.mark()
        with within(describe(node, index)):
            limits.count_node()
            results = import_node(node, values, replace(context, path=f"{origin}/"))
        if node.output and node.output[0] in closing:
            results = [_unrounded(results[0], values[node.input[0]], values[closing[node.output[0]]])]
        label_new_nodes([*tensors_in(results), *context.scope.measures[measured:]], origin, nested=True)
        named = dict(zip(filter(None, node.output), results))
        made = {str(name): tensors_in([x]) for name, x in named.items()}
        context.provenance.add(origin, str(node.op_type), tensors_in(map(values.get, operands[index])), made, mark)
        values.update(named)
        if context.observe and not context.path:
            tensors = {name: x for name in node.output if name and isinstance(x := values[name], Value)}
            context.observe(SourceNode(origin, node.op_type, tuple(operands[index]), tensors))
    return [values[x.name] for x in graph.output]


def import_node(node: NodeProto, values: Mapping[str, Item], context: Context) -> Sequence[Item]:
    """The outputs that have names."""
    inputs = [values[name] if name else None for name in node.input]
    if registered := find_registered(node):
        return call_registered(registered, node, inputs, context.storage)
    if context.dry and _is_weight(node):
        return [_read_weight(node.attribute[0].t, context)]
    if call := expand(node, inputs, context.opsets, context.functions):
        return import_graph(call.graph, call.arguments, replace(context, opsets=call.opsets, calls=context.calls + 1))
    opset, enclose = context.opsets[canonical_domain(node.domain)], partial(_enclose, values=values, context=context)
    decide = partial(context.cases.decide, context.path[:-1])
    results = translate(node, inputs, opset, context.storage, context.scope, enclose, decide)
    named = (x for name, x in zip(node.output, results) if name)
    return [context.scope.abbreviate(x) if isinstance(x, Value) else x for x in named]


def _unrounded(result: Item, operand: Item, opening: Item) -> Item:
    """The result of a closing Cast, without its rounding if it only goes back to the type that the pair began with."""
    if isinstance(result, Value) and isinstance(operand, Value) and isinstance(opening, Value):
        return ops.cast(operand, result.dtype) if result.dtype.is_half and result.dtype is opening.dtype else result
    return result


def _is_weight(node: NodeProto) -> bool:
    form = node.domain, node.op_type, len(node.input), len(node.output), *((x.name, x.type) for x in node.attribute)
    return form == ("", "Constant", 0, 1, ("value", AttributeProto.TENSOR))


def _read_weight(tensor: TensorProto | SparseTensorProto, context: Context) -> Value:
    if context.dry:
        return read_stand_in(tensor, context.storage, context.scope)
    return as_constant(read_tensor(tensor, context.storage), context.scope)


def _enclose(graph: GraphProto, values: Mapping[str, Item], context: Context) -> Subgraph:
    stored, free = initializers(graph), free_names(graph)
    names = [x.name for x in graph.input]
    # An error in an arm may be put off until the arm runs, but a malformed graph is refused now.
    sort_nodes(graph, [*names, *free, *(name for name in stored if name not in names)])

    def body(scope: ops.Scope, *items: Item) -> list[Item]:
        count = len(items) - len(free)
        if count > len(names) or any(name not in stored for name in names[count:]):
            raise ModelError(f"its subgraph takes {len(names)} inputs, but is given {count}")
        inner = replace(context, scope=scope, regions=context.regions + 1)
        return import_graph(graph, dict(zip([*names[:count], *free], items)), inner)

    return Subgraph(body, [values[name] for name in free], tuple(map(_declared, graph.output)))


def _declared(x: ValueInfoProto) -> Pattern | None:
    tensor = x.type.tensor_type
    if tensor.elem_type not in ELEMENT_TYPES:
        return None
    shape = tuple(n.dim_value if 0 < n.dim_value < LARGEST else None for n in tensor.shape.dim)
    return Pattern(ELEMENT_TYPES[tensor.elem_type], shape if tensor.HasField("shape") else None)
