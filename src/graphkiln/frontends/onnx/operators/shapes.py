"""Constants, sizes, and operators that only change a tensor's shape."""

import math
from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, F64, I64, Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.known import known_number, not_known
from graphkiln.frontends.onnx.registry import Floats, Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.symbolic import Dim, Expr, Shape


@onnx_op("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
) -> Value:
    forms = [(value, None), (sparse_value, None), (value_int, I64), (value_ints, I64)]
    given = [form for form in [*forms, (value_float, F32), (value_floats, F32)] if form[0] is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value, not {len(given)}")
    return ops.constant(*given[0])


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Shape, *, value: Array | None = None) -> Value:
    return ops.broadcast_to(ops.lift(0.0) if value is None else ops.reshape(ops.constant(value), ()), shape)


@onnx_op("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    """Fractions are counted in float64, which is at least as exact as any `stash_type`."""
    first, last, step = _range_end(start, "start"), _range_end(limit, "limit"), known_number(delta, "delta")
    if step == 0 or not all(isinstance(n, Expr) or math.isfinite(n) for n in (first, last, step)):
        raise ModelError(f"cannot count from {first} to {last} in steps of {step}")
    if isinstance(first, int | Expr) and isinstance(last, int | Expr) and step == (stride := int(step)):
        count = sym.maximum(sym.ceildiv(last - first if stride > 0 else first - last, abs(stride)), 0)
        return ops.cast(ops.iota([count], lambda i: first + i * stride), start.dtype)
    if isinstance(first, Expr):
        raise not_known(start, "start")
    if isinstance(last, Expr):
        raise not_known(limit, "limit")
    # The quotient is rounded to the operands' type, in which 0.3 / 0.1 is meant to be 3.
    steps = known_number(ops.ceil((ops.widen(limit) - ops.widen(start)) / ops.widen(delta)), "limit")
    if steps >= 1 << 48:
        raise ModelError(f"there are too many steps of {step} from {first} to {last}")
    return ops.cast(ops.cast(ops.iota([int(max(steps, 0))]), F64) * step + first, start.dtype)


def _range_end(x: Value, what: str) -> Dim | float:
    """An int or a size if `x` is whole, even where an exporter has cast it to a float."""
    x = ops.reshape(x, ())
    if sizes := ops.sizes_of(x.node.inputs[0] if isinstance(x.op, ops.Cast) and x.dtype.is_float else x):
        return sizes[0]
    number = known_number(x, what)
    return int(number) if abs(number) < 1 << 53 and number == int(number) else number


@onnx_op("Identity")
def identity(x: Value) -> Value:
    return x


@onnx_op("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.sizes(x.shape[start:end])


@onnx_op("Size")
def size_of(x: Value) -> Value:
    return ops.sizes([x.size], ())


@onnx_op("Reshape")
def reshape(x: Value, shape: Shape, *, allowzero: int = 0) -> Value:
    if allowzero:
        return ops.reshape(x, shape)
    if 0 in shape[x.rank :]:
        raise ModelError(f"a 0 in {list(shape)} copies a size that {list(x.shape)} does not have")
    return ops.reshape(x, [x.shape[axis] if n == 0 else n for axis, n in enumerate(shape)])


@onnx_op("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else ops.normalize_axis(axis, x.rank)
    return ops.reshape(x, (sym.product(x.shape[:axis]), sym.product(x.shape[axis:])))


@onnx_op("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        if unsure := [n for n in x.shape if isinstance(n, Expr) and not sym.equal(n, 1).refuted]:
            raise UnsupportedError(
                f"without axes, the rank depends on whether {unsure[0]} is 1. Settle that with shapes= or dims=."
            )
        axes = tuple(axis for axis, n in enumerate(x.shape) if n == 1)
    return ops.squeeze(x, axes)


@onnx_op("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return ops.unsqueeze(x, axes)


@onnx_op("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@onnx_op("Expand")
def expand(x: Value, shape: Shape) -> Value:
    result, problem = ops.broadcast_shapes(x.shape, shape), f"cannot expand {list(x.shape)} to {list(shape)}"
    for asked, size in zip(reversed(shape), reversed(result)):
        x = ops.require(x, sym.one_of(sym.equal(asked, size), sym.equal(asked, 1)), problem)
    return ops.broadcast_to(x, result)


@onnx_op("Tile", since=6)
def tile(x: Value, repeats: Shape) -> Value:
    if len(repeats) != x.rank:
        raise ModelError(f"cannot tile {list(x.shape)} by {list(repeats)}")
    pairs = list(zip(repeats, x.shape))
    copies = ops.broadcast_to(ops.unsqueeze(x, range(0, 2 * x.rank, 2)), [n for pair in pairs for n in pair])
    return ops.reshape(copies, [count * size for count, size in pairs])


@onnx_op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    parts, order = ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    x = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), order)
    return ops.reshape(x, (batch, depth, height * blocksize, width * blocksize))


@onnx_op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    batch, channels, height, width = _image_shape(x, blocksize)
    rows, columns = height // blocksize, width // blocksize
    x = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    x = ops.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (batch, channels * blocksize**2, rows, columns))


def _image_shape(x: Value, blocksize: int) -> Shape:
    if x.rank != 4 or blocksize < 1:
        raise ModelError(f"cannot move blocks of {blocksize} in {list(x.shape)}: it needs rank 4 and a positive size")
    return x.shape
