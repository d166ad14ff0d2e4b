"""The names in a graph: which it defines, which it takes from outside, and the order that they put its nodes in."""

import heapq
from collections.abc import Iterable, Iterator

from graphkiln.base.errors import ModelError
from graphkiln.frontends.common.files import refuse_repeats
from graphkiln.frontends.onnx.standard import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto


def text_of(field: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def label(node: NodeProto, index: int) -> str:
    return str(node.name or f"{node.op_type}_{index}")


def describe(node: NodeProto, index: int) -> str:
    return f"node {label(node, index)!r} ({node.op_type})"


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    named = [(x.name, x) for x in graph.initializer] + [(x.values.name, x) for x in graph.sparse_initializer]
    refuse_repeats("initializers", [name for name, _ in named])
    return dict(named)


def subgraphs(attributes: Iterable[AttributeProto]) -> Iterator[GraphProto]:
    for attribute in attributes:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs capture."""
    return [*filter(None, node.input), *(name for graph in subgraphs(node.attribute) for name in free_names(graph))]


def free_names(graph: GraphProto) -> list[str]:
    """What a graph uses and does not define. Its own definitions hide those outside."""
    own = {*(x.name for x in graph.input), *initializers(graph), *(name for node in graph.node for name in node.output)}
    used = [*(name for node in graph.node for name in reads(node)), *(x.name for x in graph.output)]
    return [name for name in dict.fromkeys(used) if name not in own]


def needed_nodes(graph: GraphProto) -> list[NodeProto]:
    """The nodes that the outputs depend on."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needed, pending = set[int](), [x.name for x in graph.output]
    while pending:
        if (index := makers.get(pending.pop())) is not None and index not in needed:
            needed.add(index)
            pending += reads(graph.node[index])
    return [graph.node[index] for index in sorted(needed)]


def sort_nodes(graph: GraphProto, defined: list[str]) -> list[int]:
    """The numbers of the nodes, each after those that it reads, and otherwise in the model's order."""
    made = [(name, index) for index, node in enumerate(graph.node) for name in node.output if name]
    refuse_repeats("values", [*defined, *(name for name, _ in made)])
    makers, outside = dict(made), {"", *defined}
    for output in graph.output:
        if not output.name or (output.name not in makers and output.name not in outside):
            raise ModelError(f"nothing defines the output {output.name!r}")
    waits: list[set[int]] = [set() for _ in graph.node]
    readers: list[set[int]] = [set() for _ in graph.node]
    for index, node in enumerate(graph.node):
        for name in reads(node):
            if name in makers:
                waits[index].add(makers[name])
                readers[makers[name]].add(index)
            elif name not in outside:
                raise ModelError(f"{describe(node, index)}: nothing defines its input {name!r}")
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
        raise ModelError(f"the graph has a cycle through {describe(graph.node[index], index)}")
    return order
