"""From a ModelProto to a graph: names, order, inputs and outputs."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeGuard

from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

import graphkiln.frontends.onnx.operators  # noqa: F401 (fills the registry)
from graphkiln import ops
from graphkiln.base.errors import FileError, ModelError, UnsupportedError
from graphkiln.frontends.onnx.reader import check_whole, read_model
from graphkiln.frontends.onnx.registry import NEWEST_OPSET, OPERATORS, canonical_domain, find_operator, translate
from graphkiln.frontends.onnx.tensors import Storage, element_type, read_tensor
from graphkiln.frontends.signature import Declared, Signature, bind_inputs
from graphkiln.graph import Graph, Parameter, Value, label_new_nodes


def is_model_proto(source: object) -> TypeGuard[ModelProto]:
    return isinstance(source, ModelProto)


def import_model(source: str | os.PathLike[str] | ModelProto, signature: Signature) -> Graph:
    """The graph of a model or its file. It holds no reference to the ModelProto, which is left as it was."""
    if isinstance(source, ModelProto):
        return _import(source, signature, Storage(None))
    with _within(os.fspath(source)):
        return _import(read_model(Path(source)), signature, Storage(Path(source)))


def _import(model: ModelProto, signature: Signature, storage: Storage) -> Graph:
    check_whole(model)
    graph, opsets = model.graph, _opsets(model)
    _refuse_unsupported(graph, opsets)
    if not graph.output:
        raise ModelError("the graph has no outputs")
    _refuse_repeats("inputs", [x.name for x in graph.input])
    initializers = _initializers(graph)
    inputs = bind_inputs([_declare(x) for x in graph.input if x.name not in initializers], signature)
    for name, value in inputs.items():
        label_new_nodes([value], name)
    values = _import_graph(graph, inputs, opsets, storage, scope := ops.Scope())
    outputs = {x.name: _check_output(x, values[x.name]) for x in graph.output}
    parameters = tuple(x for x in inputs.values() if isinstance(x.op, Parameter))
    return Graph(parameters, tuple(outputs.values()), tuple(outputs), measures=tuple(scope.measures))


def _import_graph(
    graph: GraphProto, given: Mapping[str, Value], opsets: Mapping[str, int], storage: Storage, scope: ops.Scope
) -> dict[str, Value]:
    """The value of every name that a graph uses or defines, starting from those `given` to it."""
    initializers, values = _initializers(graph), dict(given)
    order = _sort(graph, [*given, *initializers])
    used = {name for node in graph.node for name in node.input} | {x.name for x in graph.output}
    for name, tensor in initializers.items():
        if name in used:
            with _within(f"initializer {name!r}"):
                values[name] = ops.constant(read_tensor(tensor, storage))
            label_new_nodes([values[name]], name)
    for index in order:
        node = graph.node[index]
        inputs = [values[name] if name else None for name in node.input]
        measured = len(scope.measures)
        with _within(_describe(node, index)):
            results = translate(node, inputs, opsets[canonical_domain(node.domain)], storage, scope)
        label_new_nodes([*results, *scope.measures[measured:]], _label(node, index))
        values.update((name, value) for name, value in zip(node.output, results) if name)
    return values


@contextmanager
def _within(place: str) -> Iterator[None]:
    """Say where an error lies, keeping its class."""
    try:
        yield
    except (ModelError, FileError) as error:
        error.args = (f"{place}: {error}",)
        raise


def _label(node: NodeProto, index: int) -> str:
    return str(node.name or f"{node.op_type}_{index}")


def _describe(node: NodeProto, index: int) -> str:
    return f"node {_label(node, index)!r} ({node.op_type})"


def _opsets(model: ModelProto) -> dict[str, int]:
    opsets = {canonical_domain(entry.domain): entry.version for entry in model.opset_import}
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and the newest that graphkiln knows is {NEWEST_OPSET}. "
            "Export it with an older opset, or upgrade graphkiln."
        )
    return opsets


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for nested in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _all_nodes(nested)


def _refuse_unsupported(graph: GraphProto, opsets: Mapping[str, int]) -> None:
    counts: Counter[str] = Counter()
    for node in _all_nodes(graph):
        domain = canonical_domain(node.domain)
        name = f"{domain}.{node.op_type}" if domain else str(node.op_type)
        if (domain, node.op_type) not in OPERATORS:
            counts[name] += 1
        elif domain not in opsets:
            raise ModelError(f"the model names no opset for the domain {domain or 'ai.onnx'}: it may be cut short")
        elif find_operator(node, opsets[domain]) is None:
            counts[f"{name} of opset {opsets[domain]}"] += 1
    if counts:
        listed = ", ".join(f"{name} ({n} node{'s' * (n > 1)})" for name, n in sorted(counts.items()))
        raise UnsupportedError(f"the model uses operators that are not supported: {listed}")


def _refuse_repeats(what: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(f"{count} {what} have the name {name!r}")


def _initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    named = [(x.name, x) for x in graph.initializer] + [(x.values.name, x) for x in graph.sparse_initializer]
    _refuse_repeats("initializers", [name for name, _ in named])
    return dict(named)


def _sort(graph: GraphProto, defined: list[str]) -> list[int]:
    """The numbers of the nodes, each after those that it reads, and otherwise in the model's order."""
    made = [(name, index) for index, node in enumerate(graph.node) for name in node.output if name]
    _refuse_repeats("values", [*defined, *(name for name, _ in made)])
    makers, outside = dict(made), {"", *defined}
    for output in graph.output:
        if not output.name or (output.name not in makers and output.name not in outside):
            raise ModelError(f"nothing defines the output {output.name!r}")
    waits: list[set[int]] = [set() for _ in graph.node]
    readers: list[set[int]] = [set() for _ in graph.node]
    for index, node in enumerate(graph.node):
        for name in node.input:
            if name in makers:
                waits[index].add(makers[name])
                readers[makers[name]].add(index)
            elif name not in outside:
                raise ModelError(f"{_describe(node, index)}: nothing defines its input {name!r}")
    order, ready = [], [index for index, earlier in enumerate(waits) if not earlier]
    while ready:
        order.append(index := heapq.heappop(ready))
        for reader in readers[index]:
            waits[reader].remove(index)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(waits):
        # A stuck node may only read from a cycle, but going back as many steps as there are nodes ends on one.
        index = next(index for index, earlier in enumerate(waits) if earlier)
        for _ in waits:
            index = min(waits[index])
        raise ModelError(f"the graph has a cycle through {_describe(graph.node[index], index)}")
    return order


def _declare(x: ValueInfoProto) -> Declared:
    with _within(f"input {x.name!r}"):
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
    with _within(f"output {x.name!r}"):
        if not isinstance(x.name, str):
            raise ModelError("that is not a valid name")
        if (code := x.type.tensor_type.elem_type) and element_type(code) is not value.dtype:
            raise ModelError(f"it is declared as {element_type(code)}, but the graph computes {value.dtype}")
    return value
