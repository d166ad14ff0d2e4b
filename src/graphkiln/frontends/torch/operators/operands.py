"""What the adapters share: torch's rules for element types, and for axes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F8E4M3FN, F8E8M0, F32, F64, I32, I64, U8, U32, U64, DType, dtype_of
from graphkiln.frontends.common.adapters import A
from graphkiln.frontends.torch.registry import aten_op
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand

Axes: TypeAlias = int | Sequence[int] | None
Ints: TypeAlias = Sequence[int]
Results: TypeAlias = list[Value | None]
# The types of a node's results, with None for those that it does not give.
DTypes: TypeAlias = Sequence[DType | None]


def aten(names: str) -> Callable[[A], A]:
    """`aten_op` for names that are divided by spaces. One with no namespace is ATen's."""
    return aten_op(*(name if name.startswith("prims.") else f"aten.{name}" for name in names.split()))


def typed(x: Operand, dtype: DType) -> Value:
    """Torch's conversion, which differs from `ops.cast` for a number that the type cannot hold."""
    value = ops.lift(x, F64 if isinstance(x, float) else None)
    if value.dtype is dtype:
        return value
    if value.dtype.is_float and dtype.is_integer:
        return _truncated(ops.cast(value, working_type(value.dtype)), dtype)
    if dtype in (F8E4M3FN, F8E8M0):
        # The first saturates. The second has neither a sign nor a zero, and takes the nearest size.
        value = ops.cast(value, F32)
        value = (
            ops.clip(value, -dtype.largest, dtype.largest) if dtype is F8E4M3FN else ops.maximum(abs(value), 2.0**-127)
        )
    return ops.convert(value, dtype)


def _truncated(x: Value, dtype: DType) -> Value:
    """As torch does on x86: to an int32 or int64, which is the lowest if the float does not fit, and on by wrapping."""
    wide = I64 if dtype in (I64, U32, U64) or (dtype is U8 and x.dtype is F64) else I32
    whole = ops.cast(ops.where(x < -float(wide.lowest), ops.cast(x, wide), wide.lowest), dtype)
    return ops.where(x > 0, ops.cast(x, U64), whole) if dtype is U64 else whole


def working_type(dtype: DType) -> DType:
    """The type in which torch does the arithmetic for a result of this one."""
    return U8 if dtype is BOOL else F32 if dtype.is_float and dtype.bits < 32 else dtype


def common_type(*operands: Operand) -> DType:
    """Floats outrank integers, and those bools. Among equals, tensors outrank scalar tensors, and those numbers."""

    def standing(x: Operand) -> tuple[bool, bool, int]:
        dtype = ops.lift(x).dtype
        return dtype.is_float, dtype is not BOOL, min(x.rank, 1) if isinstance(x, Value) else -1

    best = max(map(standing, operands))
    dtypes = {ops.lift(x).dtype for x in operands if standing(x) == best}
    if len(dtypes) == 1:
        return dtypes.pop()
    if best[0]:
        return F64 if F64 in dtypes else F32
    bits = max(dtype.bits * (2 if dtype.kind == "uint" else 1) for dtype in dtypes)
    return dtype_of(f"int{bits}") if bits < 64 else I64


def pointwise(names: str) -> Callable[[A], A]:
    """Register a rule whose positional tensors and numbers all come as tensors of the result's working type."""

    def register(rule: A) -> A:
        @aten(names)
        def adapter(*operands: Any, result: DType, **options: Any) -> Value:
            dtype = working_type(result)
            values = (x if x is None or isinstance(x, str) else typed(x, dtype) for x in operands)
            return ops.cast(rule(*values, **options), result)

        return rule

    return register


def scaled(x: Value, factor: Operand) -> Value:
    factor = typed(factor, x.dtype)
    return x if factor.rank == 0 and ops.scalar_of(factor) == 1 else x * factor


def converted(values: Sequence[Value | None], dtypes: DTypes) -> Results:
    return [None if x is None or dtype is None else ops.cast(x, dtype) for x, dtype in zip(values, dtypes)]


def axes_in(x: Value, dims: Axes) -> list[int]:
    """No axes stand for all of them. A scalar lets itself be called a vector."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(ops.normalize_axis(axis, x.rank) for axis in chosen) if x.rank else []


def at_least_vector(x: Value) -> Value:
    return x if x.rank else ops.unsqueeze(x, [0])


def per_axis(items: int | Ints, rank: int) -> list[int]:
    """One number stands for every axis."""
    items = [items] if isinstance(items, int) else list(items)
    return items * rank if len(items) == 1 else items


def from_front(indices: Value, limit: sym.Dim) -> Value:
    """For operators whose indices cannot count from the end: a negative one becomes one that is out of range."""
    indices = ops.cast(indices, I64)
    return ops.where(indices < 0, limit, indices)
