"""The updates of torch.optim's SGD, Adam and AdamW. Their state and learning rates become variables."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphkiln import ops
from graphkiln.base.dtypes import F64
from graphkiln.base.errors import RunError, UnsupportedError
from graphkiln.frontends.torch.storage import Values
from graphkiln.frontends.torch.tensors import to_array
from graphkiln.graph import Value, label_new_nodes
from graphkiln.ops import optimisers
from graphkiln.ops.control.variables import State
from graphkiln.ops.primitives.core import concrete


@dataclass(frozen=True)
class _Update:
    """One parameter's step. `saved` is what the optimiser holds for it, and `step` counts those since compiling."""

    name: str
    like: Value
    state: State
    settings: Mapping[str, Any]
    saved: Mapping[str, Any]
    rate: Value
    step: Value

    def read(self, slot: str) -> Value:
        """One of the optimiser's tensors for this parameter."""
        name, like, first = f"optimizer.{slot}.{self.name}", self.like, self.saved.get(slot)
        zeros = np.broadcast_to(np.zeros((), like.dtype.numpy), concrete(like.shape, {}))
        return ops.widen(self.state.declare(name, zeros if first is None else to_array(first), True))

    def write(self, slot: str, new: Value) -> None:
        self.state[f"optimizer.{slot}.{self.name}"] = ops.cast(new, self.like.dtype)

    def steps_before(self) -> Value:
        """Those before compiling are a variable too, so that a checkpoint holds them."""
        earlier = int(self.saved.get("step", self.saved.get("momentum_buffer") is not None))
        return self.step + self.state.declare(f"optimizer.earlier_steps.{self.name}", np.array(earlier), auxiliary=True)


def _sgd(update: _Update, x: Value, gradient: Value) -> Value:
    decay, momentum, dampening = (float(update.settings[key]) for key in ("weight_decay", "momentum", "dampening"))
    direction = gradient = gradient + decay * x if decay else gradient
    if momentum:
        share = ops.lift(1 - dampening, x.dtype)
        if dampening:
            share = ops.where(ops.equal(update.steps_before(), 0), 1, share)  # the first gradient is not dampened
        old, nesterov = update.read("momentum_buffer"), update.settings["nesterov"]
        direction, velocity = optimisers.momentum(gradient, old, momentum, share, nesterov)
        update.write("momentum_buffer", velocity)
    return x - ops.cast(update.rate, x.dtype) * direction


def _adam(update: _Update, x: Value, gradient: Value) -> Value:
    (beta1, beta2), decay = map(float, update.settings["betas"]), float(update.settings["weight_decay"])
    if decay and update.settings["decoupled_weight_decay"]:
        x *= ops.cast(1 - update.rate * decay, x.dtype)
    elif decay:
        gradient += decay * x
    slots = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if update.settings["amsgrad"] else [])]
    old, count = [*map(update.read, slots)], ops.cast(update.steps_before() + 1, F64)
    rate, root_scale = (
        ops.cast(y, x.dtype) for y in (update.rate / (1 - beta1**count), 1 / ops.sqrt(1 - beta2**count))
    )
    averages = optimisers.interpolated, optimisers.blended
    adam = optimisers.Adam(beta1, beta2, float(update.settings["eps"]), averages, root_scale=root_scale)
    step, *state = adam.step(gradient, rate, *old)
    for slot, new in zip(slots, state):
        update.write(slot, new)
    return x - step


_RULES: dict[type, Callable[[_Update, Value, Value], Value]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
}


def check_optimiser(optimizer: object) -> None:
    """A subclass is refused too, since it may take other steps."""
    if type(optimizer) not in _RULES:
        known = ", ".join(f"torch.optim.{kind.__name__}" for kind in _RULES)
        raise UnsupportedError(f"the optimizer {type(optimizer).__name__} is not supported. Use one of {known}.")
    if (step := vars(optimizer).get("step")) and not hasattr(step, "_wrapped_by_lr_sched"):
        raise UnsupportedError("the optimizer's step method has been replaced, and a compiled step would not call it")


class LearningRates:
    """Reads what a scheduler, or the program, has set in the optimiser since the step was compiled."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)  # a step must not keep the module's parameters alive
        keys = optimizer.defaults.keys() - {"lr"}
        self._compiled_in = [{key: group[key] for key in keys} for group in optimizer.param_groups]
        self.first = self.read()
        # Or a scheduler would warn that it is stepped before its optimiser.
        vars(optimizer)["_opt_called"] = True

    def read(self) -> dict[str, float]:
        if (optimizer := self._optimizer()) is None:
            return {}
        if len(groups := optimizer.param_groups) != len(self._compiled_in):
            raise RunError("the optimizer has gained parameters since the step was compiled. Compile it again.")
        for group, settings in zip(groups, self._compiled_in):
            for key, value in settings.items():
                if group[key] != value:
                    raise RunError(
                        f"the optimizer's {key} has changed from {value} to {group[key]}, and a compiled step follows "
                        "only the learning rate. Compile it again, or give a cyclic scheduler cycle_momentum=False."
                    )
        return {_rate_name(number): float(group["lr"]) for number, group in enumerate(groups)}


def _rate_name(group: int) -> str:
    return f"optimizer.lr.{group}" if group else "optimizer.lr"


def apply_gradients(
    optimizer: torch.optim.Optimizer,
    names: Mapping[torch.Tensor, str],
    gradients: Mapping[torch.Tensor, Any],
    values: Values,
    state: State,
) -> None:
    """A parameter that has no gradient stays as it is."""
    step = state.declare("optimizer.step", np.zeros((), np.int64), auxiliary=True)
    state["optimizer.step"] = step + 1
    for number, group in enumerate(optimizer.param_groups):
        rate = state.declare(_rate_name(number), np.array(float(group["lr"])), auxiliary=True)
        for parameter in (p for p in group["params"] if p in gradients):
            old, gradient = values.get(parameter), gradients[parameter]
            assert isinstance(old, Value)
            update = _Update(names[parameter], old, state, group, optimizer.state.get(parameter, {}), rate, step)
            new = _RULES[type(optimizer)](
                update, ops.widen(old), ops.widen(-gradient if group["maximize"] else gradient)
            )
            label_new_nodes([new := ops.cast(new, old.dtype)], f"update {names[parameter]}")
            values.set(parameter, new)
