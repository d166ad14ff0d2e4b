"""Models of one ONNX node, whose sizes are symbolic."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

import graphkiln as gk
from graphkiln import ops
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.onnx import import_model
from graphkiln.graph import verify


@dataclass
class Fed:
    """An operand that is an input of the model. `axes` has a letter for each symbolic size and a dot for any other."""

    array: np.ndarray
    axes: str = ""


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def model_of(op_type, operands, outputs=1, opset=25, attributes=(), **named):
    """The model and its feed. An operand is a Fed, a constant array, or None. `outputs` is a count, or names."""
    domain, _, op_type = op_type.rpartition(".")
    names = ["" if x is None else f"x{number}" for number, x in enumerate(operands)]
    results = [f"y{number}" for number in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **dict(attributes), **named)], "g", [], []
    )
    for name in filter(None, results):
        graph.output.add(name=name)
    feed = {}
    for name, x in zip(names, operands):
        if isinstance(x, Fed):
            shape = [n if axis == "." else axis for n, axis in zip(x.array.shape, x.axes.ljust(x.array.ndim, "."))]
            graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.array.dtype), shape)
            )
            feed[name] = x.array
        elif x is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def evaluated(model, feed):
    graph = import_model(model, Signature())
    verify(graph)
    return ops.evaluate(graph, list(feed.values()))


def compiled(model, feed):
    return list(gk.compile(model).run(feed).values())


def close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
