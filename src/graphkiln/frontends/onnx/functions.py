"""Operators that are defined by other operators: a model's own functions, and the standard's function bodies."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from graphkiln.base import limits
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.common.findings import Finding, refuse_operators
from graphkiln.frontends.onnx.custom import find_registered
from graphkiln.frontends.onnx.names import describe, free_names, label, needed_nodes, subgraphs
from graphkiln.frontends.onnx.registry import (
    NEWEST_OPSET,
    canonical_domain,
    check_types,
    find_operator,
    find_schema,
    operator_table,
    read_attribute,
)
from graphkiln.frontends.onnx.standard import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    whole_package,
)
from graphkiln.frontends.onnx.tensors import ELEMENT_TYPES
from graphkiln.graph import Value
from graphkiln.ops.control.items import Item

# A defs.OpSchema, whose type stubs leave out function bodies.
_Schema: TypeAlias = Any
_Numbered: TypeAlias = Iterable[tuple[int, NodeProto]]
# By (domain, name, overload).
Functions: TypeAlias = Mapping[tuple[str, str, str], FunctionProto]
# What ONNX Runtime's highest level of optimisation writes. The file does not record the width of NCHWc's blocks.
_LAID_OUT = ("com.microsoft.nchwc.", "com.microsoft.NhwcFusedConv", "com.ms.internal.nhwc.")
_FOR_ONE_PROCESSOR = " (laid out for one processor: use the original model, or save it at ORT_ENABLE_EXTENDED)"


@dataclass(frozen=True)
class Call:
    """A function's body as one node uses it. The graph's outputs are those that the node names."""

    graph: GraphProto
    arguments: Mapping[str, Item]
    opsets: Mapping[str, int]


@dataclass(frozen=True)
class Site:
    """A node at any depth. `missing` names its operator if that is not supported."""

    node: NodeProto
    label: str
    missing: str = ""
    # Raises for an attribute that the operator does not take.
    read_attribute: Callable[[AttributeProto, Storage], object] | None = None


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {canonical_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if abs(version) >= 1 << 31:
            raise ModelError(f"{version} is not a possible opset of the domain {domain or 'ai.onnx'!r}")
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and the newest that graphkiln knows is {NEWEST_OPSET}. "
            "Export it with an older opset, or upgrade graphkiln."
        )
    return opsets


def read_functions(model: ModelProto) -> Functions:
    functions: dict[tuple[str, str, str], FunctionProto] = {}
    for function in model.functions:
        key = canonical_domain(function.domain), function.name, function.overload
        if functions.setdefault(key, function) != function:
            raise ModelError(f"two functions have the name {_name(*key)!r}")
    return functions


def refuse_excess(nodes: Iterable[NodeProto], functions: Functions) -> None:
    """Hold a model to the limits on nodes and nesting without expanding it, and before anything else recurses."""
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], calls: int, regions: int) -> int:
        total = 0
        for index, node in enumerate(nodes):
            try:
                for graph in subgraphs(node.attribute):
                    limits.check_depth(calls, regions + 1)
                    total += count(graph.node, calls, regions + 1)
                if (key := _key(node)) in functions and key not in sizes:
                    limits.check_depth(calls + 1, regions)
                    sizes[key] = 0  # Recursion is refused later, by name.
                    sizes[key] = count(functions[key].node, calls + 1, regions)
                total += 1 + sizes.get(key, 0)
                limits.check_nodes(total)
            except UnsupportedError as error:
                raise error if calls or regions else UnsupportedError(f"{describe(node, index)}: {error}") from None
        return total

    count(nodes, 0, 0)


def refuse_unsupported(nodes: Iterable[NodeProto], opsets: Mapping[str, int], functions: Functions) -> None:
    refuse_operators(missing_operators(enumerate(nodes), opsets, functions))


def missing_operators(nodes: _Numbered, opsets: Mapping[str, int], functions: Functions) -> list[Finding]:
    return [Finding("operator", x.missing, x.label) for x in sites(nodes, opsets, functions) if x.missing]


def sites(nodes: _Numbered, opsets: Mapping[str, int], functions: Functions) -> list[Site]:
    """These nodes, those in their subgraphs, and once those of each function. Bodies that depend on types wait."""
    found: list[Site] = []
    seen: set[tuple[str, int]] = set()

    def visit(nodes: _Numbered, opsets: Mapping[str, int], callers: tuple[str, ...]) -> None:
        for node, place in _all_nodes(nodes, f"{callers[-1]}/" if callers else ""):
            site, function = _look_up(node, place, opsets, functions)
            found.append(site)
            if function is None:
                continue
            name, opset = _name(*_key(node)), opsets.get(canonical_domain(node.domain), 0)
            if name in callers:
                raise ModelError(f"the function {name!r} is recursive: {' calls '.join([*callers, name])}")
            if (name, opset) not in seen:
                seen.add((name, opset))
                defaults = (x for attribute in function.attribute_proto for g in subgraphs([attribute]) for x in g.node)
                inner = {**opsets, **read_opsets(function.opset_import)}
                visit(enumerate([*function.node, *defaults]), inner, (*callers, name))

    visit(nodes, opsets, ())
    return found


def _look_up(
    node: NodeProto, place: str, opsets: Mapping[str, int], functions: Functions
) -> tuple[Site, FunctionProto | None]:
    """How a node will be imported, and its body if that is known already."""
    if find_registered(node):
        return Site(node, place), None
    if (function := _local_function(node, opsets, functions)) is not None:
        names = [*function.attribute, *(x.name for x in function.attribute_proto)]
        return Site(node, place, "", lambda x, _: _check_attribute(x, names)), function
    key = domain, op_type, _ = _key(node)
    if domain not in opsets and (domain, op_type) in operator_table():
        raise ModelError(f"the model names no opset for the domain {domain or 'ai.onnx'}: it may be cut short")
    if find_operator(node, opset := opsets.get(domain, 0)):
        return Site(node, place, "", partial(read_attribute, node, opset)), None
    if (standard := _standard_function(node, opset)) is None:
        name = _name(*key) + f" of opset {opset}" * ((domain, op_type) in operator_table())
        return Site(node, place, name + _FOR_ONE_PROCESSOR * name.startswith(_LAID_OUT)), None
    schema, version = standard
    site = Site(node, place, "", lambda x, _: _check_attribute(x, schema.attributes))
    waits = version in schema.context_dependent_function_opset_versions
    return site, None if waits else _parse(schema.get_function_with_opset_version(version))


def expand(node: NodeProto, inputs: Sequence[Item], opsets: Mapping[str, int], functions: Functions) -> Call | None:
    """What a supported node stands for, or None if it has a translation."""
    if (function := _local_function(node, opsets, functions)) is not None:
        defaults = {x.name: x for x in function.attribute_proto}
        _check_attributes(node, [*function.attribute, *defaults])
        return _instantiate(function, node, inputs, defaults, opsets)
    opset = opsets[canonical_domain(node.domain)]
    if find_operator(node, opset) or (standard := _standard_function(node, opset)) is None:
        return None
    schema, version = standard
    _check_attributes(node, list(schema.attributes))
    _check_schema(node, inputs, schema)
    check_types(node, inputs, opset)
    defaults = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
    call = _instantiate(_standard_body(schema, version, node, inputs), node, inputs, defaults, opsets)
    refuse_unsupported(call.graph.node, call.opsets, functions)
    return call


def has_body(schema: _Schema) -> bool:
    return bool(_body_versions(schema))


def _key(node: NodeProto) -> tuple[str, str, str]:
    return canonical_domain(node.domain), node.op_type, node.overload


def _name(domain: str, name: str, overload: str) -> str:
    return f"{domain}." * bool(domain) + str(name or "a node with no op_type") + f":{overload}" * bool(overload)


def _all_nodes(nodes: _Numbered, path: str) -> Iterator[tuple[NodeProto, str]]:
    for index, node in nodes:
        yield node, (place := path + label(node, index))
        for graph in subgraphs(node.attribute):
            yield from _all_nodes(enumerate(graph.node), f"{place}/")


def _local_function(node: NodeProto, opsets: Mapping[str, int], functions: Functions) -> FunctionProto | None:
    """A model may give a standard operator a body, for engines that lack it, but cannot change its meaning."""
    key = _key(node)
    return None if not key[0] and not node.overload and find_operator(node, opsets.get("", 0)) else functions.get(key)


def _body_versions(schema: _Schema) -> list[int]:
    return sorted([*schema.function_opset_versions, *schema.context_dependent_function_opset_versions])


def _standard_function(node: NodeProto, opset: int) -> tuple[_Schema, int] | None:
    """An operator's schema and the opset of its body. A body brings its own imports, so a later one serves too."""
    if (schema := find_schema(node, opset)) is None:
        return None
    if not schema.domain and opset > whole_package().defs.onnx_opset_version():
        return None  # The installed onnx cannot know whether the operator has changed since.
    versions = _body_versions(schema)
    return (schema, max((v for v in versions if v <= opset), default=versions[0])) if versions else None


def _check_attribute(attribute: AttributeProto, known: Iterable[str]) -> None:
    if attribute.name not in known:
        raise UnsupportedError(f"the attribute {attribute.name!r} is not supported")


def _check_attributes(node: NodeProto, known: Sequence[str]) -> None:
    for attribute in node.attribute:
        _check_attribute(attribute, known)
    if captured := [name for graph in subgraphs(node.attribute) for name in free_names(graph)]:
        raise UnsupportedError(f"a graph that is passed to a function cannot capture a value, such as {captured[0]!r}")


def _check_schema(node: NodeProto, inputs: Sequence[Item], schema: _Schema) -> None:
    """The standard builds its bodies in C++, on the assumption that the node is valid."""
    given = {x.name: x.type for x in node.attribute}
    for name, formal in schema.attributes.items():
        if formal.required and name not in given:
            raise ModelError(f"the attribute {name!r} is missing")
        if given.get(name, formal.type.value) != formal.type.value:
            raise ModelError(f"the attribute {name!r} must be of type {formal.type.name}")
    for number, (operand, x) in enumerate(zip(schema.inputs, [*inputs, *[None] * len(schema.inputs)])):
        if x is None and operand.option == type(schema).FormalParameterOption.Single:
            raise ModelError(f"input {number} (`{operand.name}`) is missing")
        if not isinstance(x, Value | None):
            raise ModelError(f"input {number} (`{operand.name}`) must be a tensor")


def _standard_body(schema: _Schema, version: int, node: NodeProto, inputs: Sequence[Item]) -> FunctionProto:
    if version not in schema.context_dependent_function_opset_versions:
        return _parse(schema.get_function_with_opset_version(version))
    codes, types = {dtype: code for code, dtype in ELEMENT_TYPES.items()}, [b""] * len(inputs)
    for number, x in enumerate(inputs):
        if isinstance(x, Value):
            shape = [n if isinstance(n, int) else str(n) for n in x.shape]
            types[number] = whole_package().helper.make_tensor_type_proto(codes[x.dtype], shape).SerializeToString()
    problem = "the standard defines no result for these inputs and attributes"
    try:
        data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    except Exception as error:  # the bindings turn C++ exceptions into several unrelated classes
        raise ModelError(f"{problem}: {error}") from None
    if not (function := _parse(data)).node:
        raise ModelError(problem)
    return function


def _parse(data: bytes) -> FunctionProto:
    function = FunctionProto()
    function.ParseFromString(data)
    return function


def _instantiate(
    function: FunctionProto,
    node: NodeProto,
    inputs: Sequence[Item],
    defaults: Mapping[str, AttributeProto],
    opsets: Mapping[str, int],
) -> Call:
    for what, given, formal in (("inputs", node.input, function.input), ("outputs", node.output, function.output)):
        if any(given[len(formal) :]):
            raise ModelError(f"it has {len(given)} {what}, but the function has {len(formal)}")
    graph = GraphProto(node=function.node)
    _substitute(graph, {**defaults, **{x.name: x for x in node.attribute}})
    for formal_name, name in zip(function.output, node.output):
        if name:
            graph.output.add(name=formal_name)
    arguments = dict(zip(function.input, [*inputs, *[None] * len(function.input)]))
    graph = GraphProto(node=needed_nodes(graph), output=graph.output)
    return Call(graph, arguments, {**opsets, **read_opsets(function.opset_import)})


def _substitute(graph: GraphProto, attributes: Mapping[str, AttributeProto]) -> None:
    """Resolve references to a function's attributes, in place. One that refers to nothing is left out."""
    for node in graph.node:
        for nested in subgraphs(node.attribute):
            _substitute(nested, attributes)
        for number, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[number]
