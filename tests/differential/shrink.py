"""Making a failing case smaller, while it fails in the same way."""

from dataclasses import replace

import numpy as np
import onnx
from differential.arrays import code_of
from differential.builder import is_fixed, merged
from differential.cases import INPUT_OPTIONS, names_read, needed_nodes
from differential.meaning import evaluate
from onnx import helper


def _cut(case, values, outputs, fed=()):
    """The part of the case that gives `outputs`, with the results of the nodes `fed` as inputs."""
    model, old = onnx.ModelProto(), case.model.graph
    nodes = needed_nodes([node for node in old.node if node not in fed], outputs)
    read = names_read(nodes) | set(outputs)

    def declare(name, symbolic):
        sizes = [merged(sizes) for sizes in zip(*(known[name].shape for known in values))]
        shape = [(n if is_fixed(n) else "n" + "_".join(map(str, n))) if symbolic else None for n in sizes]
        return helper.make_tensor_value_info(name, code_of(values[0][name].dtype), shape)

    inputs = [x for x in old.input if x.name in read]
    inputs += [declare(name, True) for node in fed for name in node.output if name and name in read]
    stored = [x for x in old.initializer if x.name in read]
    model.CopyFrom(case.model)
    model.graph.CopyFrom(helper.make_graph(nodes, "shrunk", inputs, [declare(y, False) for y in outputs], stored))
    symbols = {size.dim_param for x in inputs for size in x.type.tensor_type.shape.dim}
    options = case.options | {
        **{way: [name for name in case.options.get(way, ()) if name in read] for way in INPUT_OPTIONS},
        "dims": {name: ends for name, ends in case.options.get("dims", {}).items() if name in symbols},
    }
    feeds = [{x.name: known[x.name] for x in inputs} for known in values]
    expected = [[known[name] for name in outputs] for known in values]
    return replace(case, model=model, feeds=feeds, expected=expected, options=options)


def _smaller(case):
    graph = case.model.graph
    values = [evaluate(graph, feed, case.opset) for feed in case.feeds]
    outputs = [y.name for y in graph.output]
    tensors = [node for node in graph.node if all(isinstance(values[0][y], np.ndarray) for y in node.output if y)]
    for name in (name for node in tensors for name in node.output if name and [name] != outputs):
        yield _cut(case, values, [name])
    for name in outputs if len(outputs) > 2 else ():
        yield _cut(case, values, [other for other in outputs if other != name])
    for node in reversed(tensors):
        if not set(node.output) & set(outputs):
            yield _cut(case, values, outputs, [node])
    for number in range(len(case.feeds)) if len(case.feeds) > 1 else ():
        yield replace(case, feeds=[case.feeds[number]], expected=[case.expected[number]])
    for dropped in filter(case.options.get, case.options):
        yield replace(case, options={name: value for name, value in case.options.items() if name != dropped})


def shrink(case, fails):
    while smaller := next(filter(fails, _smaller(case)), None):
        case = smaller
    return case
