"""NumPy's elementwise functions. NumPy itself chooses the types, and the rules here compute in them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, F64, U64, dtype_of
from graphkiln.base.errors import ModelError
from graphkiln.frontends.jit.operands import Like, Rules, element_type, promote, tensor, weak_type
from graphkiln.frontends.jit.products import matmul
from graphkiln.graph import Value
from graphkiln.ops.math import arithmetic
from graphkiln.ops.math.arithmetic import floor_divmod
from graphkiln.ops.math.functions import named

implements = Rules()


def _power(x: Value, exponent: Value) -> Value:
    known = ops.array_of(exponent)
    if x.dtype.is_integer and known is not None and (known < 0).any():
        raise ModelError("integers cannot be raised to a negative power. Convert them with astype.")
    n = ops.scalar_of(exponent) if exponent.rank == 0 else None
    return ops.sqrt(x) if n == 0.5 else 1 / x if n == -1 else x**exponent


def _logical(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: rule(*(ops.cast(x, BOOL) for x in xs))


COMPARISONS: dict[str, Callable[..., Value]] = {
    "equal": ops.equal,
    "not_equal": ops.not_equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}

# By name, so that SciPy's need no import.
UFUNCS: dict[str, Callable[..., Any]] = COMPARISONS | {
    **named("copysign square sqrt reciprocal hypot maximum minimum fmax fmin floor ceil trunc rint exp exp2 expm1 log"),
    **named("log2 log10 log1p logaddexp sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh"),
    **named("arctanh erf isnan isinf isfinite"),
    "add": lambda a, b: a | b if a.dtype is BOOL else a + b,
    "subtract": operator.sub,
    "multiply": lambda a, b: a & b if a.dtype is BOOL else a * b,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: floor_divmod(a, b)[0],
    "remainder": lambda a, b: floor_divmod(a, b)[1],
    "divmod": floor_divmod,
    "fmod": arithmetic.fmod,
    "power": _power,
    "float_power": _power,
    "matmul": matmul,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": lambda x: x if x.dtype.kind in ("bool", "uint") else abs(x),
    "fabs": abs,
    "sign": arithmetic.sign,
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    "expit": ops.sigmoid,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": ops.shift_left,
    "right_shift": ops.shift_right,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
}


def apply_ufunc(ufunc: np.ufunc, operands: Like, dtype: Any = None) -> Value | tuple[Value, ...]:
    name, rule = ufunc.__name__, UFUNCS[ufunc.__name__]
    given = [weak_type(x) or tensor(x).dtype.numpy for x in operands]
    fixed: dict[str, Any] = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout}
    )
    types = [dtype_of(t) for t in ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), **fixed)]
    if name in COMPARISONS and types[0].is_integer:
        # Integers compare by value, even where no one type holds both.
        outside = [type(x) is int and not t.lowest <= x <= t.highest for x, t in zip(operands, types)]
        if any(outside):
            ends = (math.copysign(math.inf, x) if far else x for x, far in zip(operands, outside))
            return ops.cast(rule(*(tensor(x, F64) for x in ends)), BOOL)
        if types[0] is not types[1]:
            a, b = map(tensor, operands, types)
            return ops.where((a < 0) | (b < 0), rule(b < 0, a < 0), rule(ops.cast(a, U64), ops.cast(b, U64)))
    results = rule(*(tensor(x, t) for x, t in zip(operands, types)))
    return ops.cast(results, types[-1]) if ufunc.nout == 1 else tuple(ops.cast(x, types[-1]) for x in results)


def apply_in_place(ufunc: np.ufunc, x: Value, other: Like) -> Value:
    """What `x` would hold afterwards: it keeps its type and shape."""
    result = tensor(apply_ufunc(ufunc, [x, other]))
    if not np.can_cast(result.dtype.numpy, x.dtype.numpy, "same_kind"):
        raise ModelError(f"cannot store {result.dtype} in {x.dtype} in place. Write x = x + y, not x += y.")
    return ops.broadcast_to(ops.cast(result, x.dtype), x.shape)


@implements(np.astype)
def astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    return ops.convert(x, element_type(dtype))


@implements(np.where)
def where(condition: Value, x: Like = None, y: Like = None) -> Value:
    if x is None or y is None:
        raise ModelError("the shape of np.where(mask) depends on the data. Use np.where(mask, a, b).")
    return ops.where(ops.cast(condition, BOOL), *promote(x, y))


@implements(np.clip)
def clip(a: Value, a_min: Like = None, a_max: Like = None, *, min: Like = None, max: Like = None) -> Value:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None and not (type(low) is int and a.dtype.is_integer and low <= a.dtype.lowest):
        a = ops.maximum(*promote(a, low))
    if high is not None and not (type(high) is int and a.dtype.is_integer and high >= a.dtype.highest):
        a = ops.minimum(*promote(a, high))
    return a


@implements(np.round, np.around)
def round_(a: Value, decimals: int = 0) -> Value:
    return arithmetic.round_to(a, decimals)


@implements(np.nan_to_num)
def nan_to_num(x: Value, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Value:
    return arithmetic.nan_to_num(x, nan, posinf, neginf)
