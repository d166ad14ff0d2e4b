"""Inputs that are not plain arrays in fast memory."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format import abi
from graphkiln.format.description import Layout
from graphkiln.graph import Graph, Node, Parameter, Value, label_new_nodes, parameter
from graphkiln.passes.rewrite import rewrite


def set_input_layouts(graph: Graph, strided: Sequence[str], mapped: Sequence[str]) -> Graph:
    """A strided input becomes a view whose strides are symbols. A mapped one is only marked, for the back end."""
    names = {x.op.name: x for x in graph.inputs if isinstance(x.op, Parameter)}
    options: dict[Layout, Sequence[str]] = {"strided": strided, "mapped": mapped}
    changed: dict[Value, Value] = {}
    for layout, chosen in options.items():
        if not isinstance(chosen, list | tuple | set | frozenset):
            raise OptionError(f"{layout}= takes a list of input names, not {chosen!r}")
        for name in chosen:
            if not isinstance(name, str) or name not in names:
                raise OptionError(f"{layout}= names {name!r}, which is not an input. {suggest(name, names)}")
            if name in strided and name in mapped:
                raise OptionError(
                    f"input {name!r} cannot be both strided and mapped: mapped memory is read in sequence"
                )
            changed[names[name]] = parameter(name, names[name].dtype, names[name].shape, layout)
            label_new_nodes([changed[names[name]]], name)

    def rule(node: Node, old: Node) -> Value | None:
        x = changed.get(old.outputs[0])
        if x is None or not isinstance(x.op, Parameter) or x.op.layout != "strided":
            return x
        _, origin, strides = abi.stride_symbols(x.op.name, x.rank)
        offset = origin.expr + sum(stride.expr * i for stride, i in zip(strides, ops.index_of(x.shape)))
        return ops.view(x, ops.View(x.shape, offset))

    return replace(rewrite(graph, rule), inputs=tuple(changed.get(x, x) for x in graph.inputs)) if changed else graph
