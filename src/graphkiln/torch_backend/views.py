"""Leaving the last views of a graph to PyTorch.

A result that is a view must share memory with its base and have exactly the strides that PyTorch worked out. So the
compiled code gives the bases, and PyTorch takes the views of them, which copies nothing.
"""

import operator

import torch
from torch import fx


def _is_left(node: fx.Node) -> bool:
    """Whether PyTorch can compute this from its operands without touching their elements."""
    if node.op != "call_function":
        return node.op == "placeholder"
    if node.target is operator.getitem:
        return _is_left(node.all_input_nodes[0])
    if isinstance(node.target, torch._ops.OpOverload) and node.target.is_view:
        return True
    is_number = isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_number and all(
        x.op == "placeholder" or not hasattr(x.meta.get("val"), "shape") for x in node.all_input_nodes
    )


def split_views(module: fx.GraphModule) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The part to compile, and the rest, which takes the graph's arguments and then that part's results."""
    output, placeholders = module.graph.output_node(), module.graph.find_nodes(op="placeholder")
    needed = set(output.all_input_nodes)
    for node in reversed(module.graph.nodes):
        if node in needed and _is_left(node):
            needed.update(node.all_input_nodes)
    bases = [node for node in module.graph.nodes if node in needed and not _is_left(node)]

    head, inside = fx.Graph(), dict[fx.Node, fx.Node]()
    head.graph_copy(module.graph, inside)
    head.output([inside[node] for node in bases])
    tail = fx.Graph()
    after = {node: tail.placeholder(node.name) for node in (*placeholders, *bases)}
    for node in module.graph.nodes:
        if node in needed and node not in after:
            after[node] = tail.node_copy(node, after.__getitem__)
    tail.output(list(fx.node.map_arg(output.args[0], after.__getitem__)))  # type: ignore[arg-type]
    for node in reversed(head.nodes):
        if not node.users and node.op == "call_function" and _is_left(node):
            head.erase_node(node)
    return fx.GraphModule(module, head), fx.GraphModule(module, tail)
