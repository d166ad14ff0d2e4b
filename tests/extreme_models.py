"""Small ONNX models that ask for a great deal."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]


def declare(name, shape=None, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


class Net:
    """`net.Relu(x)` adds a node and gives its result's name. An operand that is no name becomes an initializer."""

    def __init__(self, prefix=""):
        self.nodes, self.weights, self.prefix = [], [], prefix

    def __getattr__(self, op_type):
        def add(*operands, results=1, **attributes):
            name = f"{self.prefix}n{len(self.nodes)}"
            outputs = [f"{name}.{number}" for number in range(results)]
            self.nodes.append(helper.make_node(op_type, list(map(self._name, operands)), outputs, name, **attributes))
            return outputs if results > 1 else outputs[0]

        return add

    def _name(self, x):
        if not isinstance(x, str):
            self.weights.append(numpy_helper.from_array(np.asarray(x), f"{self.prefix}w{len(self.weights)}"))
        return x if isinstance(x, str) else self.weights[-1].name

    def graph(self, inputs, *outputs):
        return helper.make_graph(
            self.nodes, "net", inputs, [onnx.ValueInfoProto(name=y) for y in outputs], self.weights
        )

    def model(self, shape, *outputs, dtype=np.float32):
        """With the one input `x`."""
        return helper.make_model(self.graph([declare("x", shape, dtype)], *outputs), opset_imports=OPSETS)


def build(function, shape=(4,), dtype=np.float32):
    net = Net()
    outputs = function(net, "x")
    return net.model(shape, *(outputs if isinstance(outputs, list) else [outputs]), dtype=dtype)


def repeated(step, count):
    def function(net, x):
        for _ in range(count):
            x = step(net, x)
        return x

    return function


def calling(depth, body):
    """Each function is `body(net, call)`, where `call` calls the next one. The last negates."""
    functions = []
    for level in range(depth):
        net = Net()
        y = body(net, level + 1) if level + 1 < depth else net.Neg("x")
        functions.append(helper.make_function("local", f"F{level}", ["x"], [y], net.nodes, OPSETS))
    model = build(lambda net, x: net.F0(x, domain="local"))
    model.functions.extend(functions)
    return model


def call(net, level, x):
    return getattr(net, f"F{level}")(x, domain="local")


def integer(net, value, code=TensorProto.INT64):
    return net.Constant(value=helper.make_tensor("", code, [], [value]))


def in_a_branch(net, level):
    """If the sum of x is positive, the next function of it, and else x."""
    then, otherwise = Net("then"), Net("else")
    return net.If(
        net.Greater(net.ReduceSum("x", keepdims=0), net.Constant(value_float=0.0)),
        then_branch=then.graph([], call(then, level, "x")),
        else_branch=otherwise.graph([], otherwise.Identity("x")),
    )


def in_a_loop(net, level):
    """One trip, which calls the next function."""
    body = Net("body")
    inputs = [declare("trip", (), np.int64), declare("go", (), bool), declare("state")]
    return net.Loop(integer(net, 1), "", "x", body=body.graph(inputs, body.Identity("go"), call(body, level, "state")))


def nested_in_memory(depth):
    """Deeper than protobuf would parse."""
    model = build(lambda net, x: net.Neg(x))
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If", input=["c"], output=["y"]).attribute.add(name="then_branch").g
        graph.name = "arm"
    return model


def sparse(shape, count=1):
    model = build(lambda net, x: [net.Add(x, net.ReduceSum(f"s{number}")) for number in range(count)])
    for number in range(count):
        parts = numpy_helper.from_array(np.ones(1, np.float32), f"s{number}"), numpy_helper.from_array(np.zeros(1, int))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return model


def ones(net, shape, dtype=np.float32):
    return net.ConstantOfShape(shape, value=numpy_helper.from_array(np.ones(1, dtype)))
