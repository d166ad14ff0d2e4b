"""Pooling and its gradients, in two and three dimensions, with or without a batch. Torch spells 1-d pools as 2-d."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import DType
from graphkiln.frontends.common.adapters import A
from graphkiln.frontends.torch.operators.convolution import windows_of
from graphkiln.frontends.torch.operators.operands import Ints, aten, per_axis, typed
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn import adaptive_pooling, convolution_gradients, pooling
from graphkiln.symbolic import Shape


def _pool(name: str) -> Callable[[A], A]:
    """Register a rule for both ranks, which stand for the {} in the name. It gets the rank first."""

    def register(rule: A) -> A:
        for rank in (2, 3):
            aten(name.format(f"{rank}d"))(partial(rule, rank))
        return rule

    return register


def _batched(x: Value, rank: int) -> Value:
    return ops.unsqueeze(x, range(rank + 2 - x.rank))


def _to_last(x: Value, rank: int) -> Value:
    return ops.move_axis(_batched(x, rank), 1, -1)


def _from_last(y: Value, like: Value) -> Value:
    return ops.squeeze(ops.move_axis(ops.cast(y, like.dtype), -1, 1), range(y.rank - like.rank))


def _windows(
    space: Shape, kernel: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
) -> list[Window]:
    windows = windows_of(tuple(per_axis(kernel, len(space))), stride or kernel, padding, dilation)
    return list(map(pooling.round_up, windows, space)) if ceil_mode else windows


@_pool("max_pool{}_with_indices")
def max_pool(rank: int, x: Value, *settings: Any) -> tuple[Value, Value]:
    space = x.shape[-rank:]
    windows = _windows(space, *settings)
    y = _from_last(ops.pool("max", _to_last(x, rank), windows), x)
    offsets = pooling.offsets_of_maxima(_batched(x, rank), _batched(y, rank), windows)
    return y, ops.reshape(ops.remainder(offsets, sym.product(space)), y.shape)


@_pool("max_pool{}_with_indices_backward")
def max_pool_backward(rank: int, dy: Value, x: Value, *settings: Any) -> Value:
    # The last setting is the indices. Finding the maxima again is cheaper than keeping those.
    windows = _windows(x.shape[-rank:], *settings[:-1])
    return _from_last(convolution_gradients.max_pool_gradient(_to_last(x, rank), _to_last(dy, rank), windows), x)


def _averaging(
    space: Shape,
    dtype: DType,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> tuple[list[Window], Value]:
    """The windows of an average pool, and what their sums are divided by."""
    stated, windows = (_windows(space, kernel, stride, padding, ceil_mode=mode) for mode in (False, ceil_mode))
    if divisor:
        return windows, typed(divisor, dtype)
    return windows, pooling.cell_counts(space, windows, dtype, stated if count_include_pad else ())


@_pool("avg_pool{}")
def average_pool(rank: int, x: Value, *settings: Any) -> Value:
    wide = _to_last(ops.widen(x), rank)
    windows, counts = _averaging(x.shape[-rank:], wide.dtype, *settings)
    return _from_last(ops.pool("add", wide, windows) / counts, x)


@_pool("avg_pool{}_backward")
def average_pool_backward(rank: int, dy: Value, x: Value, *settings: Any) -> Value:
    wide = _to_last(ops.widen(dy), rank)
    windows, counts = _averaging(x.shape[-rank:], wide.dtype, *settings)
    return _from_last(convolution_gradients.sum_pool_gradient(wide / counts, windows, x.shape[-rank:]), x)


@_pool("_adaptive_avg_pool{}")
def adaptive_average_pool(rank: int, x: Value, counts: Shape) -> Value:
    return adaptive_pooling.average_pool(x, tuple(counts))


@_pool("_adaptive_avg_pool{}_backward")
def adaptive_average_pool_backward(rank: int, dy: Value, x: Value) -> Value:
    # The bins that hold a cell are that cell's bin in the pool that goes the other way.
    return adaptive_pooling.average_pool_gradient(dy, x.shape[-rank:])


@_pool("adaptive_max_pool{}")
def adaptive_max_pool(rank: int, x: Value, counts: Shape) -> Sequence[Value]:
    return adaptive_pooling.max_pool(x, tuple(counts))


@_pool("adaptive_max_pool{}_backward")
def adaptive_max_pool_backward(rank: int, dy: Value, x: Value, offsets: Value) -> Value:
    return adaptive_pooling.max_pool_gradient(dy, offsets, x.shape[-rank:])
