"""What checking a compiled model needs of its ONNX source: every tensor's value, and excerpts that stand alone."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.onnx.names import label, needed_nodes, reads, sort_nodes, subgraphs
from graphkiln.frontends.onnx.reader import read_model
from graphkiln.frontends.onnx.tensors import read_tensor


def evaluate_model(path: Path, feed: Mapping[str, Array]) -> dict[str, Any]:
    """Every value of the main graph, by the standard's reference implementation."""
    from onnx.reference import ReferenceEvaluator

    model = _in_order(read_model(path))
    _embed_data(model, Storage(path))
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            found = ReferenceEvaluator(model).run(None, dict(feed), intermediate=True)
    except Exception as error:  # it raises whatever NumPy does
        reason = str(error).strip().partition("\n")[0][:200]
        raise RunError(f"onnx.reference cannot run the model: {type(error).__name__}: {reason}") from error
    assert isinstance(found, dict)
    return {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in found.items()}


def with_every_output(path: Path) -> bytes:
    """The model with all that its nodes compute as outputs. Its external data stays where it is."""
    model = _in_order(read_model(path))
    listed = {x.name for x in model.graph.output}
    names = (name for node in model.graph.node for name in node.output if name and name not in listed)
    model.graph.output.extend(ValueInfoProto(name=name) for name in names)
    return bytes(model.SerializeToString())


def excerpt(
    path: Path,
    variable: Mapping[str, tuple[Array, Sequence[int | str]]],
    constant: Mapping[str, Array],
    outputs: Mapping[str, Array],
) -> tuple[bytes, list[str]]:
    """The part of a model that computes some outputs from tensors that are given, and the names of its inputs.

    The `variable` tensors that it needs become inputs, with these shapes, and the `constant` ones initializers.
    """
    model = _in_order(read_model(path))
    whole, given = model.graph, {*variable, *constant}
    graph = GraphProto(name="excerpt", output=[_declare(name, x, x.shape) for name, x in outputs.items()])
    later = [node for node in whole.node if not given.issuperset(filter(None, node.output))]
    graph.node.extend(needed_nodes(GraphProto(node=later, output=graph.output)))
    made = {name for node in graph.node for name in node.output}
    used = {*outputs, *(name for node in graph.node for name in reads(node))} - made
    graph.input.extend(_declare(name, *variable[name]) for name in variable if name in used)
    graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constant.items() if name in used)
    graph.initializer.extend(x for x in whole.initializer if x.name in used - given)
    graph.sparse_initializer.extend(x for x in whole.sparse_initializer if x.values.name in used - given)
    part = ModelProto(
        ir_version=max(model.ir_version, 4), opset_import=model.opset_import, functions=model.functions, graph=graph
    )
    _embed_data(part, Storage(path))
    return part.SerializeToString(), [x.name for x in graph.input]


def _declare(name: str, x: Array, shape: Sequence[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), list(shape))


def _in_order(model: ModelProto) -> ModelProto:
    """With its nodes sorted, as other tools need them, and named as our messages name them."""
    graph = model.graph
    defined = {
        *(x.name for x in (*graph.input, *graph.initializer)),
        *(x.values.name for x in graph.sparse_initializer),
    }
    nodes = []
    for index in sort_nodes(graph, list(defined)):
        nodes.append(node := NodeProto())
        node.CopyFrom(graph.node[index])
        node.name = label(node, index)
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def _embed_data(model: ModelProto, storage: Storage) -> None:
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for tensor in (*model.graph.initializer, *_tensors_in(nodes)):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, storage), tensor.name))


def _tensors_in(nodes: Sequence[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for graph in subgraphs(node.attribute):
            yield from (*graph.initializer, *_tensors_in(graph.node))
