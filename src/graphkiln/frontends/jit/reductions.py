"""NumPy's reductions, running totals and sorts."""

from typing import Any, Literal

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, F64, I64, U64
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.jit.operands import Rule, Rules, axes_of, element_type, flat_if_none
from graphkiln.graph import Value
from graphkiln.ops.math.extremes import nonempty, position_of
from graphkiln.ops.math.statistics import variance, vector_norm

implements = Rules()

Extreme = Literal["max", "min"]


def _as_total(a: Value, dtype: Any) -> Value:
    natural = a.dtype if a.dtype.is_float else U64 if a.dtype.kind == "uint" else I64
    return ops.cast(a, natural if dtype is None else element_type(dtype))


def _accumulation(combiner: Literal["add", "mul"]) -> Rule:
    def rule(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
        a = _as_total(a, dtype)
        return ops.cast(ops.reduce(combiner, ops.widen(a), axes_of(axis, a.rank), keepdims), a.dtype)

    return rule


def _running(step: Literal["add", "mul"]) -> Rule:
    def rule(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
        return ops.cumulate(step, *flat_if_none(_as_total(a, dtype), axis))

    return rule


def _sorting(result: int) -> Rule:
    def rule(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
        """Every kind of sort is stable here."""
        return ops.sort(*flat_if_none(a, axis))[result]

    return rule


def _extreme(combiner: Extreme) -> Rule:
    def rule(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        axes = axes_of(axis, a.rank)
        return ops.reduce(combiner, nonempty(a, axes), axes, keepdims)

    return rule


def _quantifier(combiner: Extreme) -> Rule:
    def rule(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return ops.reduce(combiner, ops.cast(a, BOOL), axes_of(axis, a.rank), keepdims)

    return rule


def _position(combiner: Extreme) -> Rule:
    def rule(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        x, along = flat_if_none(a, axis)
        first = position_of(combiner, nonempty(x, [along]), along, keepdims)
        return ops.reshape(first, [1] * a.rank) if keepdims and axis is None else first

    return rule


implements(np.sum)(_accumulation("add"))
implements(np.prod)(_accumulation("mul"))
implements(np.cumsum)(_running("add"))
implements(np.cumprod)(_running("mul"))
implements(np.sort)(_sorting(0))
implements(np.argsort)(_sorting(1))
implements(np.max, np.amax)(_extreme("max"))
implements(np.min, np.amin)(_extreme("min"))
implements(np.any)(_quantifier("max"))
implements(np.all)(_quantifier("min"))
implements(np.argmax)(_position("max"))
implements(np.argmin)(_position("min"))


def _as_float(a: Value, dtype: Any = None) -> Value:
    return ops.cast(a, element_type(dtype) if dtype is not None else a.dtype if a.dtype.is_float else F64)


@implements(np.count_nonzero)
def count_nonzero(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return ops.reduce("add", ops.cast(ops.cast(a, BOOL), I64), axes_of(axis, a.rank), keepdims)


@implements(np.mean)
def mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return ops.mean(_as_float(a, dtype), axes_of(axis, a.rank), keepdims)


@implements(np.var)
def var(a: Value, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    a, axes = _as_float(a, dtype), axes_of(axis, a.rank)
    result = ops.cast(variance(a, axes, ddof), a.dtype)
    return result if keepdims else ops.squeeze(result, axes)


@implements(np.std)
def std(a: Value, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    a = _as_float(a, dtype)
    return ops.cast(ops.sqrt(var(ops.widen(a), axis, ddof=ddof, keepdims=keepdims)), a.dtype)


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x, axes = _as_float(x), axes_of(axis, x.rank)
    euclidean = ord is None or (ord == "fro" and len(axes) == 2)
    if not euclidean and (len(axes) != 1 or isinstance(ord, str)):
        raise UnsupportedError(f"norm does not support ord={ord!r} over {len(axes)} axes. Give one axis.")
    result = ops.cast(vector_norm(x, 2 if euclidean else ord, axes), x.dtype)
    return result if keepdims else ops.squeeze(result, axes)
