"""MindSpore's integer codes for options, and its rules for the types of results."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias, TypeVar

from graphkiln import ops
from graphkiln.base.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, DType
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Value
from graphkiln.ops.nn.losses import Reduction
from graphkiln.symbolic import Dim

# Primitives with attributes spell an option, and those with arguments give its number.
Code: TypeAlias = int | str
TypeCode: TypeAlias = int | DType | None

T = TypeVar("T")

_DTYPES = {30: BOOL, 32: I8, 33: I16, 34: I32, 35: I64, 37: U8, 38: U16, 39: U32, 40: U64}
_DTYPES |= {42: F16, 43: F32, 44: F64, 45: BF16}
_CHANNELS_LAST: dict[Code, bool] = {0: False, "NCHW": False, 14: False, "NCDHW": False, 1: True, "NHWC": True}
_REDUCTIONS: dict[Code, Reduction] = {0: "sum", 1: "mean", 2: "none", "sum": "sum", "mean": "mean", "none": "none"}
_KINDS = {"bool": 0, "uint": 1, "int": 1, "float": 2}


def decode(table: Mapping[Any, T], code: Any, what: str) -> T:
    if code not in table:
        raise UnsupportedError(f"the {what} {code!r} is not supported")
    return table[code]


def dtype_or(code: TypeCode, default: DType) -> DType:
    return default if code is None else code if isinstance(code, DType) else decode(_DTYPES, code, "element type")


def reduction_of(code: Code) -> Reduction:
    return decode(_REDUCTIONS, code, "reduction")


def channel_axis(code: Code) -> int:
    return -1 if decode(_CHANNELS_LAST, code, "data format") else 1


def length_of(x: Value, axis: int) -> Dim:
    return x.shape[ops.normalize_axis(axis, x.rank)]


def positive(number: T, what: str) -> T:
    if isinstance(number, int) and number < 1:
        raise ModelError(f"{what} must be positive, not {number}")
    return number


def paired(**lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The items of lists that must be equally long."""
    if len({len(items) for items in lists.values()}) > 1:
        lengths = ", ".join(f"`{name}` has {len(items)}" for name, items in lists.items())
        raise ModelError(f"these must have as many items as each other, but {lengths}")
    return list(zip(*lists.values()))


def _wider(a: DType, b: DType) -> DType:
    if {a, b} == {F16, BF16}:
        return F32
    if {a.kind, b.kind} == {"int", "uint"}:
        bits = max(x.bits * (2 if x.kind == "uint" else 1) for x in (a, b))
        return {16: I16, 32: I32}.get(bits, I64)
    return max(a, b, key=lambda x: (_KINDS[x.kind], x.bits))


def promote(*operands: Any) -> list[Value]:
    """Tensors of one type. A host number matters only if it is of a higher kind than the tensors."""
    tensors = [x.dtype for x in operands if isinstance(x, Value)]
    dtype = reduce(_wider, tensors, BOOL)
    for x in operands:
        own = BOOL if isinstance(x, Value | bool) else F32 if isinstance(x, float) else I64
        dtype = own if _KINDS[own.kind] > _KINDS[dtype.kind] else dtype
    return [ops.cast(ops.lift(x, dtype), dtype) for x in operands]


def real(x: Value) -> Value:
    return x if x.dtype.is_float else ops.cast(x, F32)
