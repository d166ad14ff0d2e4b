"""Dividing a functional graph into parts to compile, and the nodes that PyTorch runs between them.

Views and arithmetic on sizes touch no elements, so they belong to neither side, and each side that needs one repeats
it. Compiled code thus gives only bases. The views that PyTorch takes of those share their memory, and have exactly the
strides of eager mode.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

Call = Callable[[Sequence[Any]], list[Any]]
_UNDECLARED_VIEWS = torch.ops.aten.unsafe_split.Tensor, torch.ops.aten.unsafe_split_with_sizes.default


@dataclass(frozen=True)
class Part:
    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]


def is_pick(node: fx.Node) -> bool:
    """Whether it takes one of several results."""
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    if is_pick(node):
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and (node.target.is_view or node.target in _UNDECLARED_VIEWS)


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def partition(graph: fx.Graph, refused: Collection[fx.Node]) -> list[Part | fx.Node]:
    """The steps in order, with as few parts as there can be. The picks of a `refused` node must be refused too."""
    outside = {*graph.find_nodes(op="placeholder"), graph.output_node(), *refused}
    repeated: set[fx.Node] = set()
    for node in graph.nodes:
        on_sizes = (
            is_number(node) and not is_pick(node) and all(x in outside or is_number(x) for x in node.all_input_nodes)
        )
        if node not in outside and (node.op == "get_attr" or is_view(node) or on_sizes):
            repeated.add(node)
    members = defaultdict[int, list[fx.Node]](list)
    for node, stage in _stages(graph, outside, repeated).items():
        if node not in repeated:
            members[stage].append(node)
    steps, wanted = list[Part | fx.Node](), set[fx.Node]()
    for stage in sorted(members, reverse=True):
        outputs = [node for node in members[stage] if stage % 2 and node in wanted]
        part = part_of(graph, members[stage], outputs, repeated)
        steps[:0] = [part] if outputs else part.nodes
        wanted.update(part.inputs)
    return steps


def _stages(graph: fx.Graph, outside: Collection[fx.Node], repeated: Collection[fx.Node]) -> dict[fx.Node, int]:
    """PyTorch runs the even stages, and each odd one is compiled."""
    stages, last_effect = dict[fx.Node, int](), 0
    for node in graph.nodes:
        stage = max((stages[x] for x in node.all_input_nodes), default=0)
        # A backward graph may end by writing to its inputs, which must come after all that reads them.
        if node.op == "output" or (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable):
            stage = max(stages.values(), default=0)
        if node in outside and node.op != "placeholder":
            stage += stage % 2
            if node.is_impure():
                stage = last_effect = max(stage, last_effect)
        stages[node] = stage if node in outside or node in repeated else stage | 1
    # A compiled node then moves to its first reader, with which it may fuse.
    due: dict[fx.Node, float] = {graph.output_node(): math.inf}
    for node in reversed(graph.nodes):
        latest = min((due[user] for user in node.users), default=math.inf)
        if node in repeated or node.op == "output":
            due[node] = latest
        elif node in outside:
            due[node] = stages[node] - 1
        else:
            due[node] = stages[node] = stages[node] if latest == math.inf else int(latest)
    return {x: stages[x.all_input_nodes[0] if is_pick(x) and x not in repeated else x] for x in graph.nodes}


def part_of(
    graph: fx.Graph, members: Iterable[fx.Node], outputs: Iterable[fx.Node], repeated: Collection[fx.Node]
) -> Part:
    """The members, with the `repeated` nodes that they need. It takes all the graph's symbols, to relate its sizes."""
    inside, needed = set(members), set[fx.Node]()
    for node in reversed(graph.nodes):
        if node in inside or (node in needed and node in repeated):
            inside.add(node)
            needed.update(node.all_input_nodes)
        elif node.op == "placeholder" and isinstance(node.meta.get("val"), torch.SymInt):
            needed.add(node)
    nodes, inputs = ([node for node in graph.nodes if node in chosen] for chosen in (inside, needed - inside))
    return Part(tuple(nodes), tuple(inputs), tuple(outputs))


def extract(module: fx.GraphModule, part: Part) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in part.inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in part.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in part.outputs])
    return fx.GraphModule(module, graph)


def join(module: fx.GraphModule, steps: Sequence[Part | fx.Node], calls: Mapping[Part, Call]) -> fx.GraphModule:
    """A module that takes the steps."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for step in (*module.graph.find_nodes(op="placeholder"), *steps):
        if isinstance(step, Part):
            results = graph.call_function(calls[step], ([copies[node] for node in step.inputs],))
            copies |= {y: graph.call_function(operator.getitem, (results, n)) for n, y in enumerate(step.outputs)}
        elif step not in copies:
            copies[step] = graph.node_copy(step, copies.__getitem__)
    return fx.GraphModule(module, graph)
