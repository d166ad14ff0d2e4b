"""Einstein summation."""

from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops import equations


@onnx_op("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return equations.einsum(equation, operands)
