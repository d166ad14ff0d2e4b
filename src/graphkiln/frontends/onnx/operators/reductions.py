"""Reductions, running totals, and the positions of extremes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.frontends.common.adapters import single
from graphkiln.frontends.onnx.operators.arithmetic import as_float
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.extremes import log_sum_exp, nonempty, position_of

# A reduction that keeps its axes, and may give a wider type than it takes.
Reduction: TypeAlias = Callable[[Value, Sequence[int]], Value]


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce("add", ops.widen(x), axes)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(_sum(as_float(x) ** 2, axes)),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(as_float(x), axes)),
    "ReduceLogSumExp": lambda x, axes: log_sum_exp(as_float(x), axes),
    "ReduceMax": partial(ops.reduce, "max"),
    "ReduceMean": ops.mean,
    "ReduceMin": partial(ops.reduce, "min"),
    "ReduceProd": lambda x, axes: ops.reduce("mul", ops.widen(x), axes),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(ops.widen(x) ** 2, axes),
}


def _register(op_type: str, reduction: Reduction) -> None:
    @onnx_op(op_type)
    def reduce(x: Value, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        # Over no axes, what comes before and after the reduction still applies: ReduceL1 is then Abs.
        along = axes if axes or noop_with_empty_axes else range(x.rank)
        result = ops.cast(reduction(x, along), x.dtype)
        return result if keepdims else ops.squeeze(result, along)


for _op_type in _REDUCTIONS:
    _register(_op_type, _REDUCTIONS[_op_type])


@onnx_op("CumSum")
def cum_sum(x: Value, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return ops.cumulate("add", x, single(axis, "`axis`"), bool(exclusive), bool(reverse))


@onnx_op("CumProd")
def cum_prod(x: Value, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return ops.cumulate("mul", x, single(axis, "`axis`"), bool(exclusive), bool(reverse))


@onnx_op("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return ops.cumulate("logaddexp", x, axis)


@onnx_op("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    axis = ops.normalize_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    # Before opset 13 a row is all the axes from `axis` on.
    rows = x if opset >= 13 else ops.reshape(x, (*x.shape[:axis], sym.product(x.shape[axis:])))
    chosen = ops.equal(ops.iota(rows.shape, lambda *i: i[axis]), position_of("max", rows, axis, True, False))
    return ops.reshape(ops.cast(chosen, x.dtype), x.shape)


@onnx_op("ArgMax")
def arg_max(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return position_of("max", nonempty(x, [axis]), axis, bool(keepdims), bool(select_last_index))


@onnx_op("ArgMin")
def arg_min(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return position_of("min", nonempty(x, [axis]), axis, bool(keepdims), bool(select_last_index))
