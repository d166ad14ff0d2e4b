"""Checks on operands. The onnx package has no schemas for these operators, so nothing else checks their types."""

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Value
from graphkiln.symbolic import Shape

DOMAIN = "com.microsoft"


def required(x: Value | None, name: str) -> Value:
    """An input that needs a default in Python only because it comes after an optional one."""
    if x is None:
        raise ModelError(f"the input `{name}` is missing")
    return x


def refuse(**given: Value | int | None) -> None:
    for name, x in given.items():
        if isinstance(x, Value) or x:
            raise UnsupportedError(f"`{name}` is not supported")


def floating(x: Value) -> Value:
    if not x.dtype.is_float or x.dtype.is_coded:
        raise ModelError(f"the input cannot be {x.dtype}")
    return x


def shaped(x: Value, shape: Shape, name: str) -> Value:
    return ops.with_shape(x, shape, f"`{name}` must have the shape {list(shape)}, not {list(x.shape)}")


def with_rank(x: Value, rank: int, name: str) -> Value:
    if x.rank != rank:
        raise ModelError(f"`{name}` must have {rank} axes, not the shape {list(x.shape)}")
    return x


def plus(x: Value, other: Value | None) -> Value:
    return x if other is None else x + ops.broadcast_to(other, x.shape)
