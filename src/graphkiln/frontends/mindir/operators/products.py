"""Matrix products and biases."""

from typing import Any

from graphkiln import ops
from graphkiln.frontends.mindir.operators.arithmetic import scaled
from graphkiln.frontends.mindir.operators.codes import Code, channel_axis, promote
from graphkiln.frontends.mindir.registry import mindir_op
from graphkiln.graph import Value
from graphkiln.ops.nn.channels import add_bias, bias_gradient


@mindir_op("MatMul", "MatMulExt", "BatchMatMul", "BatchMatMulExt", "Mm", "Mv", "Dot")
def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    a, b = promote(a, b)
    return ops.matmul(ops.move_axis(a, -1, -2) if transpose_a else a, ops.move_axis(b, -1, -2) if transpose_b else b)


@mindir_op("Dense")
def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    y = matmul(x, weights, transpose_b=weights.rank > 1)
    return y if bias is None else y + bias


@mindir_op("Addmm", "Baddbmm")
def add_matmul(x: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    y = scaled(matmul(a, b), alpha)
    return y if beta == 0 else y + scaled(x, beta)


@mindir_op("Outer")
def outer(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    return ops.unsqueeze(a, [1]) * b


@mindir_op("BiasAdd")
def bias_add(x: Value, bias: Value, format: Code) -> Value:
    return add_bias(x, bias, channel_axis(format))


@mindir_op("BiasAddGrad")
def bias_add_gradient(dy: Value, format: Code) -> Value:
    return bias_gradient(dy, channel_axis(format))
