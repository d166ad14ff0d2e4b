"""Graphs as text."""

import dataclasses
import textwrap

import numpy as np

from graphkiln.graph.ir import Graph, Op, Parameter, Value


def print_graph(graph: Graph) -> str:
    names: dict[Value, str] = {}
    lines = [f"variable {name!r}: {x.first.dtype}{list(x.first.shape)}" for name, x in graph.variables.items()]
    lines += [f"check {check.condition.text}" for check in graph.checks]
    for node in graph.nodes:
        names |= {value: f"%{len(names) + i}" for i, value in enumerate(node.outputs)}
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        arguments = ", ".join([*(names[value] for value in node.inputs), *_attributes(node.op)])
        lines.append(f"{results} = {node.op.label}({arguments})" + (f"  # {node.origin!r}" if node.origin else ""))
        lines += [textwrap.indent(print_graph(region), "    ") for region in node.op.regions]
    return "\n".join([*lines, "return " + ", ".join(names[value] for value in (*graph.outputs, *graph.effects))])


def _attributes(op: Op) -> list[str]:
    if isinstance(op, Parameter):
        return [repr(op.name)]
    assert dataclasses.is_dataclass(op)
    texts = []
    for name, value in ((f.name, getattr(op, f.name)) for f in dataclasses.fields(op) if f.repr):
        if isinstance(value, np.ndarray):
            value = value.tolist() if value.size <= 8 else "..."
        texts.append(f"{name}={value}")
    return texts
