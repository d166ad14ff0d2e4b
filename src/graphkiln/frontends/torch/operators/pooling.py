"""Pooling and its gradients, in two and three dimensions, with or without a batch. Torch spells 1-d pools as 2-d."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphkiln import ops
from graphkiln.frontends.common.adapters import A
from graphkiln.frontends.torch.operators.convolution import windows_of
from graphkiln.frontends.torch.operators.operands import Ints, aten, per_axis
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn import adaptive_pooling, pooling, spatial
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


def _like(y: Value, x: Value) -> Value:
    """Without a batch, if `x` has none."""
    return ops.squeeze(y, range(y.rank - x.rank))


def _windows(
    space: Shape, kernel: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
) -> list[Window]:
    windows = windows_of(tuple(per_axis(kernel, len(space))), stride or kernel, padding, dilation)
    return pooling.rounded_up(windows, space, ceil_mode)


@_pool("max_pool{}_with_indices")
def max_pool(rank: int, x: Value, *settings: Any) -> list[Value]:
    return [_like(y, x) for y in spatial.max_pool_with_indices(_batched(x, rank), _windows(x.shape[-rank:], *settings))]


@_pool("max_pool{}_with_indices_backward")
def max_pool_backward(rank: int, dy: Value, x: Value, *settings: Any) -> Value:
    windows = _windows(x.shape[-rank:], *settings[:-1])  # The last setting is the indices.
    return _like(spatial.max_pool_gradient(_batched(dy, rank), _batched(x, rank), windows), x)


def _averaging(
    space: Shape,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> tuple[list[Window], bool, bool, int | None]:
    return _windows(space, kernel, stride, padding), ceil_mode, count_padding, divisor


@_pool("avg_pool{}")
def average_pool(rank: int, x: Value, *settings: Any) -> Value:
    return _like(spatial.average_pool(_batched(x, rank), *_averaging(x.shape[-rank:], *settings)), x)


@_pool("avg_pool{}_backward")
def average_pool_backward(rank: int, dy: Value, x: Value, *settings: Any) -> Value:
    averaging, shape = _averaging(x.shape[-rank:], *settings), _batched(x, rank).shape
    return _like(spatial.average_pool(_batched(dy, rank), *averaging, gradient_for=shape), x)


@_pool("_adaptive_avg_pool{}")
def adaptive_average_pool(rank: int, x: Value, counts: Shape) -> Value:
    return adaptive_pooling.average_pool(x, tuple(counts))


@_pool("_adaptive_avg_pool{}_backward")
def adaptive_average_pool_backward(rank: int, dy: Value, x: Value) -> Value:
    return adaptive_pooling.average_pool_gradient(dy, x.shape[-rank:])


@_pool("adaptive_max_pool{}")
def adaptive_max_pool(rank: int, x: Value, counts: Shape) -> Sequence[Value]:
    return adaptive_pooling.max_pool(x, tuple(counts))


@_pool("adaptive_max_pool{}_backward")
def adaptive_max_pool_backward(rank: int, dy: Value, x: Value, offsets: Value) -> Value:
    return adaptive_pooling.max_pool_gradient(dy, offsets, x.shape[-rank:])
