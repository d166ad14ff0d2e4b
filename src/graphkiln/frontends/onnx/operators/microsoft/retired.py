"""Experimental operators that the standard has dropped, and that ONNX Runtime keeps in the default domain."""

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.indexing import slice_
from graphkiln.frontends.onnx.operators.microsoft.operands import floating, with_rank
from graphkiln.frontends.onnx.registry import Floats, Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.nn.activations import softplus
from graphkiln.ops.nn.channels import add_bias


@onnx_op("MemcpyFromHost", "MemcpyToHost")
def memcpy(x: Value) -> Value:
    return x


@onnx_op("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return floating(x) * alpha + beta


@onnx_op("Scale", "ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Floats = ()) -> Value:
    return add_bias(floating(x) * scale, ops.constant(bias, x.dtype) if bias else None)


@onnx_op("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.tanh(floating(x) * beta) * alpha


@onnx_op("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(floating(x) * beta) * alpha


@onnx_op("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Ints | None = None, *, scope: ops.Scope) -> Value:
    return slice_(x, starts, ends, axes, scope=scope)


@onnx_op("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """The border is (left, top, right, bottom). `scale` is the height and width of the result, if it is given."""
    problem = f"cannot crop {list(with_rank(x, 4, 'input').shape)} by {list(border)} to {list(scale)}"
    if len(border) != 4 or len(scale) not in (0, 2) or min(border + scale) < 0:
        raise ModelError(problem)
    for axis, before, after in ((2, border[1], border[3]), (3, border[0], border[2])):
        size = scale[axis - 2] if scale else sym.maximum(x.shape[axis] - before - after, 0)
        x = ops.require(x, sym.at_most(before + sym.maximum(size, after), x.shape[axis]), problem)
        x = ops.narrow(x, axis, before, size)
    return x
