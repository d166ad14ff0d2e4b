"""Strings. Generated code sees each as an int64 code, which it can move and compare like any number.

The model's own strings are numbered as it is read, from 0 for the empty one. In a run, the host numbers any others
after those, and turns codes back into strings. Whatever needs a string's characters is a function that the host
computes: see `runtime/core/strings.py`.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from graphkiln.base.dtypes import F64, I64, STRING, U64, Array, DType
from graphkiln.graph import Op, Type, Value
from graphkiln.ops.control.measured_sizes import Scope
from graphkiln.ops.primitives import core
from graphkiln.ops.primitives.elementwise import bitcast, cast, maximum, rounded
from graphkiln.ops.primitives.movement import concat
from graphkiln.ops.primitives.reductions import reduce
from graphkiln.ops.primitives.views import broadcast_shapes, broadcast_to, reshape, split
from graphkiln.symbolic import Dim


@dataclass(frozen=True)
class TextFunction(Op):
    """An int64 vector -> another. `call` is the code of a string that has the function's name and settings, as JSON."""

    call: int
    length: Dim
    foldable = False

    @property
    def label(self) -> str:
        return "text"

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, (self.length,))


def numbers(texts: Iterable[str] | Array, scope: Scope) -> Array:
    """The codes of some strings, in the same shape."""
    array, table = np.array(texts, object), scope.strings
    return np.array([table.setdefault(x, len(table)) for x in array.flat], np.int64).reshape(array.shape)


def constant(texts: Iterable[str] | Array, scope: Scope) -> Value:
    return core.constant(numbers(texts, scope).view(STRING.numpy))


def codes(x: Value) -> Value:
    return bitcast(x, I64)


def _call(scope: Scope, name: str, operands: Iterable[Value], length: Dim, **settings: object) -> Value:
    joined = concat([reshape(bitcast(x, I64), [x.size]) for x in operands], 0)
    return core.apply(TextFunction(int(numbers(json.dumps([name, settings]), scope)), length), joined)


def each(name: str, x: Value, dtype: DType, scope: Scope, /, **settings: object) -> Value:
    """A function of the host's that takes and gives 64 bits for each element."""
    return bitcast(reshape(_call(scope, name, [x], x.size, **settings), x.shape), dtype)


def joined(a: Value, b: Value, scope: Scope) -> Value:
    shape = broadcast_shapes(a.shape, b.shape)
    a, b = broadcast_to(a, shape), broadcast_to(b, shape)
    return bitcast(reshape(_call(scope, "join", [a, b], a.size), shape), STRING)


def _widest(dtype: DType) -> DType:
    return F64 if dtype.is_float else U64 if dtype is U64 else I64


def formatted(x: Value, scope: Scope, floats: str = ".8g") -> Value:
    """Floats get eight digits, as in ONNX Runtime, unless `floats` has another format."""
    spec = floats if (wide := _widest(x.dtype)) is F64 else "d"
    return each("format", cast(rounded(x), wide), STRING, scope, dtype=wide.name, spec=spec)


def parsed(x: Value, like: DType, scope: Scope) -> Value:
    """The numbers that some strings spell, in the widest type of that kind."""
    return each("parse", x, wide := _widest(like), scope, dtype=wide.name)


def ranks(x: Value, scope: Scope) -> Value:
    """Integers that are in the same order as the strings."""
    return each("rank", x, I64, scope)


def pieces(name: str, x: Value, padding: str, scope: Scope, **settings: object) -> tuple[Value, Value]:
    """What a function of the host's cuts each string into, padded along a new last axis, and how many there are."""
    lists, counts = split(_call(scope, name, [x], 2 * x.size, **settings), 0, [x.size, x.size])
    (width,) = scope.measure(maximum(reduce("max", counts), 0))
    table = _call(scope, "spread", [core.sizes([width]), lists], x.size * width, padding=padding)
    return bitcast(reshape(table, (*x.shape, width)), STRING), reshape(counts, x.shape)
