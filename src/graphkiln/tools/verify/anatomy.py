"""A source model as its own nodes and tensors, from which pieces can be cut and compiled."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import TOKEN, Array
from graphkiln.base.once import once
from graphkiln.compiler.sources import read_source
from graphkiln.frontends.common.signature import FIXED_INPUT, Signature, SourceNode
from graphkiln.graph import Graph, Node, Parameter, Value, label_new_nodes, parameter
from graphkiln.passes import rewrite


@dataclass(frozen=True)
class Anatomy:
    """`nodes` are in the order in which they were translated into `graph`."""

    graph: Graph
    nodes: tuple[SourceNode, ...]

    @once
    def values(self) -> dict[str, Value]:
        return {name: x for node in self.nodes for name, x in node.results.items()}

    @property
    def fixed_inputs(self) -> dict[str, Array]:
        names = (node.name for node in self.nodes if node.operator == FIXED_INPUT)
        return {name: np.asarray(ops.array_of(self.values[name])) for name in names}

    def alive_after(self, count: int) -> list[str]:
        """The tensors of the first `count` nodes on which the rest of the run depends."""
        wanted = {name for node in self.nodes[count:] for name in node.reads}
        written = (x for node in self.graph.nodes if isinstance(node.op, ops.Write) for x in node.inputs)
        leaving = {*self.graph.outputs, *written}
        made = (pair for node in self.nodes[:count] for pair in node.results.items())
        return [name for name, x in made if name in wanted or x in leaving]

    def inputs_at(self, count: int, known: Collection[str]) -> list[str]:
        """The known tensors of the first `count` nodes that can be inputs: not constant, and of the model's sizes."""
        sizes = {size for x in self.graph.inputs for size in x.shape}
        return [
            name
            for node in self.nodes[:count]
            for name, x in node.results.items()
            if name in known and not is_fixed(x) and all(isinstance(n, int) or n in sizes for n in x.shape)
        ]

    def piece(self, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        """A graph from the model's inputs, and those of the named tensors that it needs, to other named tensors."""
        cut = {self.values[name]: name for name in inputs if not isinstance(self.values[name].op, Parameter)}
        parameters = {x: parameter(name, x.dtype, x.shape) for x, name in cut.items()}
        for x, name in cut.items():
            label_new_nodes([parameters[x]], name)

        def rule(node: Node, old: Node) -> list[Value] | None:
            if not any(x in cut for x in old.outputs):
                return None
            return [parameters.get(x, new) for x, new in zip(old.outputs, node.outputs)]

        results = tuple(self.values[name] for name in outputs)
        graph = replace(self.graph, outputs=results, output_names=tuple(outputs), effects=(), defaults={})
        graph = rewrite(graph, rule, nested=False)
        live = set(graph.nodes)
        return replace(graph, inputs=(*graph.inputs, *(x for x in parameters.values() if x.node in live)))


def dissect(source: Path, signature: Signature) -> Anatomy:
    nodes: list[SourceNode] = []
    graph = read_source(source, replace(signature, observe=nodes.append))
    is_silent = all(node.operator == FIXED_INPUT for node in nodes)
    return Anatomy(graph, (*nodes, *(_primitives(graph) if is_silent else ())))


def _primitives(graph: Graph) -> list[SourceNode]:
    """For a front end whose nodes run in no one order, the graph's own stand in."""
    names = {x: f"%{number}" for number, x in enumerate(x for node in graph.nodes for x in node.outputs)}
    return [
        SourceNode(
            node.origin or node.op.label,
            node.op.label,
            tuple(names[x] for x in node.inputs),
            {names[x]: x for x in node.outputs if x.dtype is not TOKEN},
        )
        for node in graph.nodes
        if not isinstance(node.op, Parameter | ops.Constant)
    ]


def is_fixed(x: Value) -> bool:
    """Whether it is known without the values of the inputs."""
    return isinstance(ops.source_of(x).op, ops.Constant | ops.Sizes)


def feed_for(graph: Graph, arrays: Mapping[str, Array]) -> list[Array]:
    return [arrays[x.op.name] for x in graph.inputs if isinstance(x.op, Parameter)]
