"""Reductions, running totals and sorting."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, DType
from graphkiln.frontends.torch.operators.operands import Axes, at_least_vector, aten, axes_in, working_type
from graphkiln.graph import Value
from graphkiln.ops.math import statistics
from graphkiln.ops.math.arranging import flat
from graphkiln.ops.math.extremes import arg_extreme, attains, log_sum_exp, nonempty, position_of
from graphkiln.symbolic import Dim


def _kept(y: Value, axes: Sequence[int], keepdim: bool, dtype: DType) -> Value:
    return ops.cast(y if keepdim else ops.squeeze(y, axes), dtype)


def _register_total(names: str, rule: Callable[[Value, Sequence[int]], Value]) -> None:
    @aten(names)
    def total(x: Value, dims: Axes = None, keepdim: bool = False, *, result: DType, **_: Any) -> Value:
        axes = axes_in(x, dims)
        return _kept(rule(ops.cast(ops.cast(x, result), working_type(result)), axes), axes, keepdim, result)


_register_total("sum prims.sum", lambda x, axes: ops.reduce("add", x, axes))
_register_total("prod prims.prod", lambda x, axes: ops.reduce("mul", x, axes))
_register_total("mean", ops.mean)
_register_total("logsumexp", log_sum_exp)


def _register_extreme(extreme: Literal["max", "min"], quantifier: str) -> None:
    @aten(f"a{extreme} {extreme}.default prims.a{extreme}")
    def value(x: Value, dims: Axes = None, keepdim: bool = False, **_: Any) -> Value:
        return ops.reduce(extreme, nonempty(x, axes_in(x, dims)), axes_in(x, dims), keepdim)

    @aten(f"arg{extreme}")
    def position(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        return arg_extreme(extreme, x, dim, keepdim)

    @aten(f"{extreme}.dim")
    def both(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
        return value(x, dim, keepdim), position(x, dim, keepdim)

    @aten(f"cum{extreme}")
    def running(x: Value, dim: int) -> list[Value]:
        rows = at_least_vector(ops.cast(x, working_type(x.dtype)))
        best = ops.cumulate(extreme, rows, dim)
        found = ops.where(attains(rows, best), ops.iota(rows.shape, lambda *i: i[dim]), 0)
        return [ops.reshape(y, x.shape) for y in (ops.cast(best, x.dtype), ops.cumulate("max", found, dim))]

    @aten(quantifier)
    def holds(x: Value, dims: Axes = None, keepdim: bool = False, *, result: DType) -> Value:
        # Here alone, an empty list stands for no axes.
        return ops.cast(ops.reduce(extreme, ops.cast(x, BOOL), [] if dims == [] else axes_in(x, dims), keepdim), result)


_register_extreme("max", "any")
_register_extreme("min", "all")


@aten("var_mean.correction")
def var_mean(x: Value, dims: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> list[Value]:
    axes = axes_in(x, dims)
    variance = statistics.variance(x, axes, 1 if correction is None else correction)
    return [_kept(y, axes, keepdim, x.dtype) for y in (variance, ops.mean(ops.widen(x), axes))]


@aten("var.correction prims.var")
def var(x: Value, dims: Axes = None, correction: float | None = None, *, keepdim: bool = False, **_: Any) -> Value:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@aten("linalg_vector_norm")
def vector_norm(x: Value, p: float = 2, dims: Axes = None, keepdim: bool = False, *, result: DType, **_: Any) -> Value:
    axes = axes_in(x, dims)
    return _kept(statistics.vector_norm(ops.cast(x, working_type(result)), p, axes), axes, keepdim, result)


def _register_running(name: str, step: Literal["add", "mul", "logaddexp"]) -> None:
    @aten(name)
    def running(x: Value, dim: int, *, result: DType, **_: Any) -> Value:
        rows = at_least_vector(ops.cast(ops.cast(x, result), working_type(result)))
        return ops.reshape(ops.cast(ops.cumulate(step, rows, dim), result), x.shape)


_register_running("cumsum", "add")
_register_running("cumprod", "mul")
_register_running("logcumsumexp", "logaddexp")


@aten("topk")
def top_k(x: Value, count: Dim | None, dim: int = -1, largest: bool = True, ordered: bool = True) -> Sequence[Value]:
    return [y if x.rank else ops.reshape(y, ()) for y in ops.sort(at_least_vector(x), dim, largest, count)]


@aten("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Sequence[Value]:
    return top_k(x, None, dim, descending)


@aten("kthvalue")
def kth_value(x: Value, rank: Dim, dim: int = -1, keepdim: bool = False) -> list[Value]:
    found = (ops.narrow(y, dim, rank - 1, 1) for y in ops.sort(at_least_vector(x), dim, False, rank))
    return [y if keepdim and x.rank else ops.squeeze(y, [dim]) for y in found]


@aten("median.dim")
def median_along(x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """The lower of the two in the middle, or the first NaN."""
    rows = nonempty(at_least_vector(x), [dim])
    value, position = kth_value(rows, (rows.shape[dim] + 1) // 2, dim, True)
    top = ops.reduce("max", rows, [dim])
    pairs = ((top, value), (position_of("max", rows, dim, True), position))
    return [_kept(ops.where(ops.is_nan(top), a, b), [dim], keepdim and x.rank > 0, a.dtype) for a, b in pairs]


@aten("median.default")
def median(x: Value) -> Value:
    return median_along(flat(x), 0)[0]


@aten("mode")
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> list[Value]:
    """The least of the commonest values, and where it last appears."""
    values, positions = ops.sort(at_least_vector(x), dim)
    places = ops.iota(values.shape, lambda *i: i[dim])
    previous = ops.along(values, dim, values.shape[dim], lambda i: sym.maximum(i - 1, 0))
    runs = places - ops.cumulate("max", ops.where(ops.equal(values, previous), 0, places), dim)
    best, axis = position_of("max", runs, dim, True), ops.normalize_axis(dim, values.rank)
    found = (ops.gather(y, best.shape, lambda *i: (*i[:axis], best, *i[axis + 1 :])) for y in (values, positions))
    return [_kept(y, [dim], keepdim and x.rank > 0, y.dtype) for y in found]
