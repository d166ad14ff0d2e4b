"""Vectors that have one number for each channel of a tensor."""

from typing import Any

from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.primitives.core import normalize_axis
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.views import reshape


def per_channel(vector: Value, x: Value, axis: int = 1) -> Value:
    """Shaped to broadcast against `x`, whose channels lie along `axis`."""
    if vector.rank != 1 or not -x.rank <= axis < x.rank:
        raise ModelError(f"{list(vector.shape)} is not one number for each channel of {list(x.shape)}")
    return reshape(vector, (x.shape[axis], *[1] * (x.rank - axis % x.rank - 1)))


def each_per_channel(x: Value, *vectors: Value | None, axis: int = 1) -> list[Any]:
    """None stays None."""
    return [None if vector is None else per_channel(vector, x, axis) for vector in vectors]


def other_axes(x: Value, axis: int = 1) -> list[int]:
    return [other for other in range(x.rank) if other != normalize_axis(axis, x.rank)]


def add_bias(x: Value, bias: Value | None, axis: int = 1) -> Value:
    return x if bias is None else x + per_channel(bias, x, axis)


def bias_gradient(dy: Value, axis: int = 1) -> Value:
    return cast(reduce("add", widen(dy), other_axes(dy, axis), keepdims=False), dy.dtype)
