"""A graph's meaning, in NumPy: the oracle that generated code is tested against. Models never run through it."""

from collections.abc import Sequence

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.graph import Graph, Node, Parameter, Value
from graphkiln.ops.control import Branch, Loop, Read, Start, Write

_TOKEN = np.zeros((), bool)


def evaluate(graph: Graph, inputs: Sequence[Array], variables: dict[str, Array] | None = None) -> list[Array]:
    """The graph's outputs. Writes go to `variables`, which start from the graph's own if none are given."""
    shapes = ((size, n) for x, array in zip(graph.inputs, inputs) for size, n in zip(x.shape, array.shape))
    sizes = {symbol.name: n for size, n in shapes for symbol in sym.symbols(size)}
    with np.errstate(all="ignore"):
        return _run(graph, inputs, sizes, dict(graph.variables) if variables is None else variables)


def _run(graph: Graph, inputs: Sequence[Array], sizes: dict[str, int], variables: dict[str, Array]) -> list[Array]:
    values: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        if not isinstance(node.op, Parameter):
            values.update(
                zip(node.outputs, _step(node, [values[x] for x in node.inputs], sizes, variables), strict=True)
            )
    return [values[x] for x in graph.outputs]


def _step(node: Node, arrays: list[Array], sizes: dict[str, int], variables: dict[str, Array]) -> Sequence[Array]:
    match node.op:
        case Start():
            return [_TOKEN]
        case Read(name):
            return [variables[name], _TOKEN]
        case Write(name):
            variables[name] = arrays[1]
            return [_TOKEN]
        case Branch(arms):
            return _run(arms[int(arrays[0]) if 0 <= arrays[0] < len(arms) else -1], arrays[1:], sizes, variables)
        case Loop(body):
            while arrays[0]:
                arrays[: len(body.outputs)] = _run(body, arrays[1:], sizes, variables)
            return arrays[1 : len(body.outputs)]
    results = node.op.evaluate(sizes, *arrays)
    return results if isinstance(results, tuple) else [results]
