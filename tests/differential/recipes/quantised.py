"""Quantisation, integer products and packed codes."""

import math

import numpy as np
from differential.arrays import F16, F32, FLOATS, I8, I32, U8, U32, code_of, is_float, limits
from differential.builder import allowed_types, is_fixed
from differential.recipes import recipe
from differential.recipes.windows import grouping, image, window
from differential.undefined import require


def codes(g, dtype, shape, fed=None):
    """Over the whole range of the type, or at its ends, where sums of products saturate."""
    if is_float(dtype) or g.chance(0.15):
        return g.fresh(dtype, shape, "plain" if is_float(dtype) else "special", fed)
    return g.integers(shape, max(limits(dtype).min, -40_000), min(limits(dtype).max, 40_000) + 1, dtype, fed)


def scales(g, shape, dtype=F32, size=0.02):
    return g.fresh(dtype, shape, "positive", g.chance(0.15), size)


def _zero_point(g, dtype, shape):
    if is_float(dtype) or dtype == I32 or (g.chance(0.3) and is_fixed(*shape)):
        return g.fresh(dtype, shape, "plain", False, 0)
    return codes(g, dtype, shape, g.chance(0.15))


def _granularity(g, x):
    """The shape of the scales, and the attributes that go with it."""
    if not x.rank or g.opset < 13 or g.chance(0.4):
        return [], {}
    axis = g.axis(x.rank)
    if g.opset < 21 or g.chance(0.6):
        return [x.shape[axis]], {"axis": axis}
    shape, block = list(x.shape), g.one(2, 3, 16)
    shape[axis] = g.each(lambda n: -(-n // block), shape[axis])
    return shape, {"axis": axis, "block_size": block}


@recipe("QuantizeLinear", 2)
def quantise(g, op):
    x = g.pick(op, where=lambda x: x.dtype in FLOATS)
    dtype, (shape, attributes) = g.one(U8, I8, g.choice(allowed_types(op, g.opset, "result"))), _granularity(g, x)
    scale = scales(g, shape, x.dtype, g.one(0.02, 0.5))
    zero = None if (dtype == U8 or g.opset >= 21) and g.chance(0.3) else _zero_point(g, dtype, shape)
    y = g.op(op, x, scale, zero, output_dtype=None if zero else code_of(dtype), saturate=g.maybe(0, 1), **attributes)
    if g.chance(0.6):
        g.op("DequantizeLinear", y, scale, zero, **attributes)


@recipe("DequantizeLinear", 1.5)
def dequantise(g, op):
    x = g.pick(op)
    (shape, attributes), real = _granularity(g, x), g.one(F32, F32, F16) if g.opset >= 19 else F32
    g.op(op, x, scales(g, shape, real), g.maybe(_zero_point(g, x.dtype, shape)), **attributes)


@recipe("DynamicQuantizeLinear", 0.7)
def dynamic(g, op):
    g.op(op, g.pick(op, where=lambda x: all(array.any() for array in x.arrays)), outputs=3)


def _operands(g, op, conv):
    """Two operands, their zero points, the shape of the right one's, and the attributes."""
    if conv:
        x = image(g, op)
        attributes, (group, each) = window(g, x), grouping(g, x)
        shape, attributes = (
            [group * each, x.shape[1] // group, *attributes["kernel_shape"]],
            attributes | {"group": group},
        )
    else:
        x, attributes = g.pick(op, (2, 2, 3), lambda x: x.dtype in (U8, I8)), {}
        shape = [*g.one([], [], x.shape[:-2]), x.shape[-1], g.size(130)]
    x = codes(g, x.dtype, x.shape, True) if x in g.inputs else x
    w = codes(g, g.one(U8, I8, I8), shape, g.chance(0.25))
    # The references take one for each result only with two axes of matrix or of space.
    each = [] if g.chance() or w.rank != (4 if conv else 2) else [shape[0 if conv else -1]]
    return x, _zero_point(g, x.dtype, []), w, _zero_point(g, w.dtype, each), each, attributes


@recipe("MatMulInteger ConvInteger")
def integer_product(g, op):
    x, x_zero, w, w_zero, _, attributes = _operands(g, op, op == "ConvInteger")
    g.op(op, x, w, g.maybe(x_zero), g.maybe(w_zero), **attributes)


@recipe("QLinearMatMul QLinearConv")
def linear_product(g, op):
    x, x_zero, w, w_zero, each, attributes = _operands(g, op, op == "QLinearConv")
    bias = g.integers(w.shape[:1], -5000, 5000, I32) if op == "QLinearConv" and g.chance() else None
    result = scales(g, [], size=0.3), _zero_point(g, x.dtype, [])
    g.op(op, x, scales(g, []), x_zero, w, scales(g, each), w_zero, *result, bias, **attributes)


@recipe("qdq_matmul qdq_conv", 1.5)
def qdq(g, op):
    require(g.opset >= 13)
    conv = op == "qdq_conv"
    x, x_zero, w, w_zero, each, attributes = _operands(g, "ConvInteger" if conv else "MatMulInteger", conv)
    axis = 0 if conv else -1
    if g.chance(0.15):  # a near miss: scales that vary along the depth
        axis = 1 if conv else -2
        each, w_zero = [w.shape[axis]], None
    a = g.op("DequantizeLinear", x, scales(g, []), g.maybe(x_zero), hidden=g.chance(0.8))
    b = g.op("DequantizeLinear", w, scales(g, each), g.maybe(w_zero), axis=axis, hidden=True)
    if not conv and g.chance(0.2):
        a, b = (g.op("Transpose", y, perm=[*range(y.rank - 2), y.rank - 1, y.rank - 2], hidden=True) for y in (b, a))
    y = g.op("Conv" if conv else "MatMul", a, b, **attributes)
    if g.chance():
        y = g.op("Relu", y) if g.chance() else y
        g.op("QuantizeLinear", y, scales(g, [], size=0.3), _zero_point(g, g.one(U8, I8), []))


@recipe("Pack Unpack", 0.3)
def pack(g, op):
    require(g.opset >= 29)
    bits, radix = g.randint(1, 8), g.one(3, 5, 11)
    digits = g.one({"bits": bits}, {"radix": radix, "group_size": g.randint(1, 6)})
    shape = g.shape(g.randint(1, 3), 300)
    x, axis = g.integers(shape, 0, digits.get("radix", 1 << bits), U8, True), g.axis(len(shape))
    y = g.op("Pack", x, axis=axis, output_type=g.maybe(code_of(U32)), **digits)
    if op == "Unpack":
        g.op(op, y, g.op("Gather", g.sizes(shape), g.known(axis), hidden=True), axis=axis, **digits)


@recipe("DequantizePacked", 0.2)
def gguf(g, op):
    name, elements, size = g.one(
        ("q4_0", 32, 18), ("q8_0", 32, 34), ("q4_1", 32, 20), ("q4_k", 256, 144), ("q6_k", 256, 210)
    )
    shape = [g.one(1, 3), elements * g.one(1, 2)]
    # Without its second highest bit, no byte starts an infinite float16.
    x = g.given(lambda _: g.numpy.integers(0, 256, math.prod(shape) // elements * size).astype(U8) & np.uint8(0xBF))
    g.op(op, x, format=f"gguf:{name}", shape=shape)
