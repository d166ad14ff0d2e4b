"""The trace of one call: a graph, and how its outputs become the result and the changes to the arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError, ModelError
from graphkiln.frontends.jit.arguments import lay_out, storage_of
from graphkiln.frontends.jit.array import Traced
from graphkiln.frontends.jit.builder import Graph, number_input
from graphkiln.frontends.jit.captures import Captures
from graphkiln.frontends.jit.trees import Outline, Own, flatten, nodes_of, rebuild


@dataclass(slots=True)
class Call:
    """Arguments, and their arrays and floats in order."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    leaves: list[Any]

    @property
    def nodes(self) -> list[Any]:
        return list(nodes_of([*self.args, *self.kwargs.values()]))


@dataclass(frozen=True)
class Effects:
    """`writes` pairs outputs with the leaves that they go to. `edits` has the new items of some lists and dicts."""

    result: Outline
    edits: Sequence[tuple[int, Outline]]
    writes: Sequence[tuple[int, int]]

    def check(self, call: Call, captured: Sequence[Array]) -> None:
        """Refuse a call in which a change would show by a way that the trace has not followed."""
        if any(np.shares_memory(call.leaves[n], x) for x in captured for _, n in self.writes):
            raise InputError(
                "the function changes an argument in place, and also reaches it through a closure, a global or an "
                "attribute. Use only the argument."
            )
        nodes = call.nodes if self.edits else []
        if any(sum(x is nodes[n] for x in nodes) > 1 for n, _ in self.edits):
            raise InputError("the function changes a list or dict that it is given twice. Pass a copy as one of them.")

    def apply(self, call: Call, outputs: list[Array]) -> Any:
        """Change the caller's arguments as the function would, and give its result."""
        for output, leaf in self.writes:
            np.copyto(call.leaves[leaf], outputs[output])
            outputs[output] = call.leaves[leaf]
        if self.result[0] == "array" and not self.edits:
            return outputs[0]
        values, nodes = iter(outputs), call.nodes if self.edits else []

        def take(_: str, leaf: Outline) -> Any:
            return nodes[leaf[1]] if leaf[0] == "own" else float(next(values)) if leaf[0] == "float" else next(values)

        result = rebuild(self.result, take, "")
        for number, outline in self.edits:
            container, items = nodes[number], rebuild(outline, take, "")
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(items)
        return result


def trace(
    function: Callable[..., Any], call: Call, named: Sequence[tuple[str, Outline]]
) -> tuple[Graph, Effects, Captures]:
    """`named` has the name and the outline of each positional argument, and then of each keyword argument."""
    graph, inputs = Graph(), dict[str, Traced]()

    def declare(name: str, leaf: Outline) -> Traced:
        inputs[name] = number_input(graph, name) if leaf[0] == "float" else graph.input(name, *leaf[1:])
        return inputs[name]

    given, count = [rebuild(outline, declare, name) for name, outline in named], len(call.args)
    lay_out([x._place for x in inputs.values()], call.leaves, storage_of(call.leaves))
    nodes = list(nodes_of(given))
    before = {n: list(_items(x)) for n, x in enumerate(nodes) if n and isinstance(x, list | dict)}
    captures = Captures(function, *(x for x in nodes if not isinstance(x, Traced | list | tuple | dict)))
    returned = function(*given[:count], **dict(zip(call.kwargs, given[count:])))
    captures.finish(list(graph._tape.sources.values()))

    leaves: list[Any] = []

    def output(tree: Any, path: str) -> Outline:
        first, outline = len(leaves), flatten(tree, leaves)
        values = iter(leaves[first:])
        rebuild(outline, lambda name, leaf: leaf[0] == "own" or graph.output(name, next(values)), path)
        return outline

    result, numbers = output(returned, "result"), {id(x): n for n, x in enumerate(nodes)}
    edited = [n for n, old in before.items() if list(map(id, _items(nodes[n]))) != list(map(id, old))]
    edits = [(n, output(_referring(nodes[n], numbers), f"stored.{n}")) for n in edited]
    writes = []
    for number, (name, x) in enumerate(inputs.items()):
        if x._place.writable and (x._place.memory.writes or x._place.memory.in_doubt):
            if not any(leaf is x for leaf in leaves):
                output(x, f"{name}.updated")
            writes += [(n, number) for n, leaf in enumerate(leaves) if leaf is x]
    if not leaves:
        raise ModelError("the function returns no array, and changes none of its arguments")
    return graph, Effects(result, edits, writes), captures


def _items(container: Any) -> Iterator[Any]:
    yield from container
    if isinstance(container, dict):
        yield from container.values()


def _referring(container: Any, numbers: Mapping[int, int]) -> Any:
    """A copy in which the items that came from the caller are only referred to."""

    def refer(x: Any) -> Any:
        return Own(numbers[id(x)]) if id(x) in numbers and isinstance(x, Traced | list | tuple | dict) else x

    return {key: refer(x) for key, x in container.items()} if isinstance(container, dict) else [*map(refer, container)]
