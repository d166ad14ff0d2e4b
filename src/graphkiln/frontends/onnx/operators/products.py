"""Matrix products, Einstein summation and determinants."""

from graphkiln import ops
from graphkiln.base.dtypes import F64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value

onnx_op("Det")(ops.determinant)
onnx_op("MatMul")(ops.matmul)


@onnx_op("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Value:
    if b.rank != 2 or (a.rank != 2 and opset < 29):
        raise ModelError(f"{list(a.shape)} and {list(b.shape)} must be matrices")
    a = ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    product = ops.matmul(a, ops.move_axis(b, -1, -2) if transB else b)
    # Integers stay exact unless a factor may be a fraction.
    inexact = a.dtype.is_integer and (alpha != 1 or beta not in (0, 1))

    def scaled(x: Value, factor: float) -> Value:
        x = ops.cast(x, F64) if inexact else x
        return x if factor == 1 else x * factor

    result = scaled(product, alpha)
    if c is not None and beta != 0:
        result += ops.broadcast_to(scaled(c, beta), result.shape)
    return ops.cast(result, a.dtype)


@onnx_op("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return ops.einsum(equation, operands)
