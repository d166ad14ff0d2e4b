"""Codes of a few bits, packed into words."""

import math
from typing import Literal

from graphkiln import ops
from graphkiln.base.dtypes import BF16, F16, F32, F64
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.gguf import FORMATS
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.math import bit_packing
from graphkiln.symbolic import Shape


def _digits(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int]:
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        return 1 << bits, 1
    if bits is None and radix is not None and group_size is not None:
        if 2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63:
            return radix, group_size
    raise ModelError("it needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size that fit 63 bits")


@onnx_op("Pack")
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: Literal[2, 12] = 2,
    radix: int | None = None,
) -> Value:
    words = bit_packing.pack(ops.move_axis(x, axis, -1), *_digits(bits, radix, group_size), element_type(output_type))
    return ops.move_axis(words, -1, axis)


@onnx_op("Unpack")
def unpack(
    x: Value,
    count: Shape,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Value:
    if len(count) != 1:
        raise ModelError(f"count must be one number, not {len(count)}")
    codes = bit_packing.unpack(ops.move_axis(x, axis, -1), *_digits(bits, radix, group_size), count[0])
    return ops.move_axis(codes, -1, axis)


@onnx_op("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, output_dtype: int = 1, shape: Ints) -> Value:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        raise UnsupportedError(f"the format {format!r} is not supported")
    layout, dtype = FORMATS[name], element_type(output_dtype)
    if dtype not in (F16, BF16, F32, F64):
        raise ModelError(f"the result cannot be {dtype}")
    if x.rank != 1 or not shape or min(shape) < 0 or shape[-1] % layout.elements:
        raise ModelError(f"{x.type} cannot hold {list(shape)} in blocks of {layout.elements}")
    blocks = ops.reshape(x, (math.prod(shape) // layout.elements, layout.size))
    return ops.convert(ops.reshape(layout.decode(blocks), shape), dtype)
