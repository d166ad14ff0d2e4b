"""Assignments and optimisers: the operators that write parameters."""

from typing import Any

from graphkiln import ops
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.registry import Ref, Values, mindir_op
from graphkiln.graph import Value


def _like(w: Ref, *tensors: Value) -> list[Value]:
    """In the weights' type, and with rank 0 if there is one element."""
    return [ops.cast(ops.reshape(x, ()) if x.size == 1 else x, w.value.dtype) for x in tensors]


@mindir_op("Assign")
def assign(x: Ref, value: Value) -> Value:
    return x.store(value)


@mindir_op("AssignAdd")
def assign_add(x: Ref, value: Value) -> Value:
    return x.store(x.value + ops.cast(value, x.value.dtype))


@mindir_op("AssignSub")
def assign_sub(x: Ref, value: Value) -> Value:
    return x.store(x.value - ops.cast(value, x.value.dtype))


@mindir_op("SGD")
def sgd(
    w: Ref,
    g: Value,
    rate: Value,
    velocity: Ref,
    momentum: Value,
    fresh: Ref,
    *,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> Value:
    g, rate, momentum = _like(w, g, rate, momentum)
    g = g + w.value * weight_decay if weight_decay else g
    moving = ops.where(fresh.value > 0, g, velocity.value * momentum + g * (1 - dampening))
    velocity.store(ops.where(momentum > 0, moving, velocity.value))
    fresh.store(ops.where(momentum > 0, 0, fresh.value))
    return w.store(w.value - rate * ops.where(momentum > 0, g + moving * momentum if nesterov else moving, g))


@mindir_op("ApplyMomentum")
def apply_momentum(
    w: Ref, velocity: Ref, rate: Value, g: Value, momentum: Value, *, use_nesterov: bool = False
) -> Value:
    rate, g, momentum = _like(w, rate, g, momentum)
    velocity.store(velocity.value * momentum + g)
    return w.store(w.value - rate * (g + velocity.value * momentum if use_nesterov else velocity.value))


def _settings(w: Ref, settings: Values, count: int) -> list[Value]:
    if len(settings) != count:
        raise ModelError(f"it needs {count} inputs after those that it updates, not {len(settings)}")
    return _like(w, *settings)


def _follow(average: Ref, x: Value, decay: Value) -> Value:
    return average.store(average.value + (x - average.value) * (1 - decay))


@mindir_op("Adam")
def adam(w: Ref, m: Ref, v: Ref, *settings: Value, use_nesterov: bool = False) -> Values:
    power1, power2, rate, beta1, beta2, epsilon, g = _settings(w, settings, 7)
    step, square = _follow(m, g, beta1), _follow(v, g * g, beta2)
    step = step * beta1 + g * (1 - beta1) if use_nesterov else step
    w.store(w.value - rate * ops.sqrt(1 - power2) / (1 - power1) * step / (ops.sqrt(square) + epsilon))
    return w.value, m.value, v.value


@mindir_op("ApplyAdamWithAmsgradV2")
def amsgrad(w: Ref, m: Ref, v: Ref, top: Ref, *settings: Value) -> Values:
    power1, power2, rate, beta1, beta2, epsilon, g = _settings(w, settings, 7)
    step = _follow(m, g, beta1)
    top.store(ops.maximum(top.value, _follow(v, g * g, beta2)))
    w.store(w.value - rate * ops.sqrt(1 - power2) / (1 - power1) * step / (ops.sqrt(top.value) + epsilon))
    return w.value, m.value, v.value, top.value


@mindir_op("AdamWeightDecay")
def adam_weight_decay(
    w: Ref,
    m: Ref,
    v: Ref,
    rate: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    decay: Value,
    g: Value,
    _: Any = None,
) -> Values:
    """The weights may be narrower than their moments."""
    rate, beta1, beta2, epsilon, decay, g, old = _like(m, rate, beta1, beta2, epsilon, decay, g, w.value)
    w.store(old - rate * (_follow(m, g, beta1) / (ops.sqrt(_follow(v, g * g, beta2)) + epsilon) + decay * old))
    return w.value, m.value, v.value


@mindir_op("ApplyAdaMax")
def adamax(w: Ref, m: Ref, v: Ref, *settings: Value) -> Values:
    power1, rate, beta1, beta2, epsilon, g = _settings(w, settings, 6)
    v.store(ops.maximum(v.value * beta2, abs(g)))
    return w.store(w.value - rate / (1 - power1) * _follow(m, g, beta1) / (v.value + epsilon)), m.value, v.value


@mindir_op("ApplyRMSProp")
def rms_prop(w: Ref, square: Ref, velocity: Ref, *settings: Value) -> Value:
    rate, g, decay, momentum, epsilon = _settings(w, settings, 5)
    velocity.store(velocity.value * momentum + rate * g / ops.sqrt(_follow(square, g * g, decay) + epsilon))
    return w.store(w.value - velocity.value)


@mindir_op("ApplyCenteredRMSProp")
def centred_rms_prop(w: Ref, mean: Ref, square: Ref, velocity: Ref, *settings: Value) -> Value:
    g, rate, decay, momentum, epsilon = _settings(w, settings, 5)
    variance = _follow(square, g * g, decay) - _follow(mean, g, decay) ** 2 + epsilon
    velocity.store(ops.where(variance > 0, velocity.value * momentum + rate * g / ops.sqrt(variance), velocity.value))
    return w.store(ops.where(variance > 0, w.value - velocity.value, w.value))


@mindir_op("ApplyAdagrad")
def adagrad(w: Ref, total: Ref, rate: Value, g: Value, *, update_slots: bool = True) -> Values:
    rate, g = _like(w, rate, g)
    if update_slots:
        total.store(total.value + g * g)
    return w.store(w.value - rate * g / ops.sqrt(total.value)), total.value


@mindir_op("ApplyAdadelta")
def adadelta(w: Ref, square: Ref, steps: Ref, *settings: Value) -> Values:
    rate, decay, epsilon, g = _settings(w, settings, 4)
    step = ops.sqrt(steps.value + epsilon) / ops.sqrt(_follow(square, g * g, decay) + epsilon) * g
    return w.store(w.value - rate * step), square.value, _follow(steps, step * step, decay)
