"""Arithmetic on sizes and tuples. An integer stays a size, and any other unknown number is a tensor of rank 0."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL, F32, I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.operators.codes import TypeCode, dtype_or, positive, promote
from graphkiln.frontends.mindir.operators.creation import scalar
from graphkiln.frontends.mindir.registry import Items, Shape, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.control.measured_sizes import NotKnownError

# For each scalar operator: its tensor form, and its form for sizes if it has one.
_SCALAR: dict[str, tuple[str, Callable[[Any, Any], Any] | None]] = {
    "Add": ("Add", operator.add),
    "Sub": ("Sub", operator.sub),
    "Mul": ("Mul", operator.mul),
    "FloorDiv": ("FloorDiv", operator.floordiv),
    "Mod": ("FloorMod", operator.mod),
    "Max": ("Maximum", sym.maximum),
    "Min": ("Minimum", sym.minimum),
    "Div": ("Div", None),
    "Pow": ("Pow", None),
    "Eq": ("Equal", None),
    "Gt": ("Greater", None),
    "Ge": ("GreaterEqual", None),
    "Lt": ("Less", None),
    "Le": ("LessEqual", None),
}


def _is_size(x: Any) -> bool:
    return isinstance(x, int | sym.Expr)


@mindir_op("TensorToScalar")
def to_host(x: Value) -> Any:
    x = ops.reshape(x, ())
    if (known := ops.scalar_of(x)) is not None:
        return known
    return sizes[0] if x.dtype.is_integer and (sizes := ops.sizes_of(x)) else x


def _register(name: str, tensor_form: str, size_form: Callable[[Any, Any], Any] | None) -> None:
    @mindir_op(f"Scalar{name}")
    def adapter(a: Any, b: Any) -> Any:
        if size_form and _is_size(a) and _is_size(b) and (name not in ("FloorDiv", "Mod") or sym.nonnegative(b)):
            if sym.is_modest(result := size_form(a, b)):
                return result
        return to_host(mindir_op.adapters[tensor_form, None](a, b))


for _name, _forms in _SCALAR.items():
    _register(_name, *_forms)


@mindir_op("ScalarUsub")
def negate(x: Value | sym.Dim | float) -> Any:
    return -x


@mindir_op("ScalarBool")
def truth(x: Any) -> Any:
    return to_host(scalar(x, BOOL))


@mindir_op("BoolNot")
def falsity(x: Any) -> Any:
    return to_host(~scalar(x, BOOL))


@mindir_op("ScalarCast")
def convert(x: Any, dtype: TypeCode) -> Any:
    return to_host(scalar(x, dtype_or(dtype, F32)))


@mindir_op("ScalarToTensor")
def to_tensor(x: Any, dtype: TypeCode = None) -> Value:
    return scalar(x, dtype_or(dtype, promote(x)[0].dtype))


@mindir_op("TupleToTensor", "ListToTensor")
def to_vector(items: Items, code: TypeCode = None) -> Value:
    dtype = dtype_or(code, promote(*items)[0].dtype if items else I64)
    if all(map(_is_size, items)):
        return ops.cast(ops.sizes(items), dtype)
    return ops.concat([ops.unsqueeze(scalar(x, dtype), [0]) for x in items], 0)


@mindir_op("TensorToTuple", "TensorToList")
def to_tuple(x: Value) -> tuple[Any, ...]:
    if not isinstance(count := x.size, int):
        raise NotKnownError("the length of the tuple must be known at compile time", [ops.sizes([count])])
    limits.parts(count)
    return tuple(to_host(part) for part in ops.split(ops.reshape(x, [count]), 0, [1] * count))


@mindir_op("Shape")
def shape(x: Value) -> Shape:
    return x.shape


@mindir_op("TensorShape")
def tensor_shape(x: Value) -> Value:
    return ops.sizes(x.shape)


@mindir_op("Size")
def size(x: Value) -> Any:
    return x.size


@mindir_op("Rank")
def rank(x: Value) -> int:
    return x.rank


@mindir_op("SequenceAdd")
def join(a: Items, b: Items) -> Any:
    return a + b


@mindir_op("SequenceMul")
def repeat(items: Items, count: int) -> Any:
    limits.parts(max(len(items), 1) * count)
    return items * max(count, 0)


@mindir_op("SequenceSlice")
def cut(items: Items, start: int | None, stop: int | None, step: int | None) -> Any:
    if step == 0:
        raise ModelError("the step of a slice cannot be 0")
    return items[start:stop:step]


@mindir_op("SequenceMax")
def largest(items: Shape) -> Any:
    positive(len(items), "the number of items")
    return reduce(sym.maximum, items)


@mindir_op("SequenceMin")
def smallest(items: Shape) -> Any:
    positive(len(items), "the number of items")
    return reduce(sym.minimum, items)


@mindir_op("TupleToList", "ListToTuple")
def same_items(items: Any) -> Any:
    return items
