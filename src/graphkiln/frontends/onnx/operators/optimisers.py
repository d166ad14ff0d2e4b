"""The steps of ai.onnx.preview.training. Each takes all its weights, then all their gradients, then their state."""

from collections.abc import Callable, Sequence
from typing import Literal

from graphkiln import ops
from graphkiln.base.dtypes import F64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops import optimisers

TRAINING = "ai.onnx.preview.training"


def _each(update: Callable[..., Sequence[Value]], tensors: Sequence[Value], kinds: int) -> list[Value]:
    count, spare = divmod(len(tensors), kinds)
    if spare or not count:
        raise ModelError(f"it takes {kinds} tensors for each weight, and has {len(tensors)}")
    results = [update(*tensors[number::count]) for number in range(count)]
    return [x for kind in zip(*results) for x in kind]


@onnx_op("Momentum", domain=TRAINING)
def momentum(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[Value]:
    def update(x: Value, gradient: Value, velocity: Value) -> list[Value]:
        gradient, share = gradient + norm_coefficient * x, ops.where(step > 0, ops.lift(beta, x.dtype), 1)
        direction, velocity = optimisers.momentum(gradient, velocity, alpha, share, mode == "nesterov")
        return [x - ops.cast(rate, x.dtype) * direction, velocity]

    return _each(update, tensors, 3)


@onnx_op("Adagrad", domain=TRAINING)
def adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    rate /= 1 + ops.cast(step, rate.dtype) * decay_factor

    def update(x: Value, gradient: Value, squares: Value) -> list[Value]:
        change, squares = optimisers.adagrad(gradient + norm_coefficient * x, ops.cast(rate, x.dtype), squares, epsilon)
        return [x - change, squares]

    return _each(update, tensors, 3)


@onnx_op("Adam", domain=TRAINING)
def adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    t, rate = ops.cast(step, F64), ops.cast(rate, F64)
    rate = ops.where(step > 0, optimisers.corrected_rate(rate, alpha**t, beta**t), rate)
    rule = optimisers.Adam(alpha, beta, epsilon, (optimisers.blended, optimisers.blended))

    def update(x: Value, gradient: Value, *old: Value) -> list[Value]:
        change, *state = rule.step(gradient + norm_coefficient * x, ops.cast(rate, x.dtype), *old)
        return [(1 - norm_coefficient_post) * (x - change), *state]

    return _each(update, tensors, 4)
