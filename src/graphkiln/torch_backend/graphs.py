"""One of AOTAutograd's graphs as a function: compiled parts, with PyTorch's operators between them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from graphkiln.frontends.torch.interpreter import name_of
from graphkiln.frontends.torch.traced import Traced
from graphkiln.torch_backend.calls import Settings, compile_part, translate
from graphkiln.torch_backend.partition import (
    Call,
    Part,
    base_of,
    extract,
    is_number,
    is_pick,
    is_view,
    join,
    part_of,
    partition,
)
from graphkiln.torch_backend.refusals import note, obstacles, reason_of


def compile_graph(module: fx.GraphModule, settings: Settings, frozen: Collection[fx.Node] = ()) -> Call:
    """The `frozen` placeholders become constants."""
    refused = obstacles(module.graph)
    translated: dict[Part, tuple[fx.GraphModule, Traced]] = {}
    while True:
        picks = [pick for node in refused for pick in node.users if is_pick(pick)]
        steps = partition(module.graph, {*refused, *picks})
        parts = [step for step in steps if isinstance(step, Part)]
        for part in (part for part in parts if part not in translated):
            if isinstance(result := _try(module, part), dict):
                refused |= result
            else:
                translated[part] = result
        if all(part in translated for part in parts):
            break
    # Views and sizes are PyTorch's work anyway, unless they stand between two parts.
    results = {y for part in parts for y in part.outputs}
    taken = (x.all_input_nodes[0] if is_pick(x) else x for part in parts for x in part.inputs)
    between = {x for x in taken if any(base_of(operand) in results for operand in x.all_input_nodes)}
    listed = (node for node in refused if node in between or not (is_view(node) or is_number(node)))
    note([(_operator(node), refused[node]) for node in listed], settings.fallback)
    compiled = {
        part: compile_part(*translated[part], settings, [n for n, x in enumerate(part.inputs) if x in frozen])
        for part in parts
    }
    forward = join(module, steps, compiled).forward
    return lambda arguments: list(forward(*arguments))


def _operator(node: fx.Node) -> str:
    """One with side effects comes as an argument of a wrapper."""
    return next((str(x) for x in node.args if isinstance(x, torch._ops.OpOverload)), name_of(node))


def _try(module: fx.GraphModule, part: Part, alone: bool = False) -> tuple[fx.GraphModule, Traced] | dict[fx.Node, str]:
    """A part's module and its translation, or else some of its nodes that stand in the way."""
    extracted, reached = extract(module, part), list[fx.Node]()
    originals = dict(zip(extracted.graph.nodes, (*part.inputs, *part.nodes)))

    def watch(node: fx.Node, scope: object, work: Callable[[], Any]) -> Any:
        if node in originals:
            reached.append(originals[node])
        return work()

    try:
        return extracted, translate(extracted, attempt=watch)
    except Exception as error:
        reason = reason_of(error)
    if not reached:
        return {node: reason for node in part.nodes if node.op != "get_attr" and not is_pick(node)}
    culprit = reached[-1].all_input_nodes[0] if is_pick(reached[-1]) else reached[-1]
    found = {culprit: reason.partition("): ")[2] if reason.startswith("node ") else reason}
    # A model's other layers are likely to fail too, and each would cost a translation of all the rest.
    for node in () if alone else (node for node in part.nodes if node.target is culprit.target and node not in reached):
        own = [pick for pick in node.users if is_pick(pick)]
        attributes = module.graph.find_nodes(op="get_attr")
        single = part_of(module.graph, [node, *own], own or [node] * bool(node.users), attributes)
        if isinstance(result := _try(module, single, alone=True), dict):
            found |= result
    return found
