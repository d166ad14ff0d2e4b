"""The update rules of optimisers. They are pure: each takes the old state and gives the new, which a front end stores.

`g` is a weight's gradient, to which the front end has added any weight decay.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphkiln.base.dtypes import F32
from graphkiln.graph import Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.primitives.elementwise import cast, maximum, minimum, sqrt, where
from graphkiln.ops.primitives.movement import concat
from graphkiln.ops.primitives.reductions import reduce
from graphkiln.ops.primitives.views import reshape


def interpolated(old: Value, decay: Operand, first: Value, *others: Value) -> Value:
    """The next moving average of a product, as a step toward it."""
    return old + (math.prod(others, start=first) - old) * (1 - decay)


def blended(old: Value, decay: Operand, first: Value, *others: Value) -> Value:
    """The same as a weighted sum, which rounds otherwise and keeps an infinity. Frameworks use both."""
    return old * decay + math.prod(others, start=first * (1 - decay))


def momentum(g: Value, velocity: Value, decay: Operand, share: Operand, nesterov: bool) -> tuple[Value, Value]:
    """The direction of the step, and the next velocity, which takes this `share` of the gradient."""
    velocity = velocity * decay + g * share
    return g + velocity * decay if nesterov else velocity, velocity


def corrected_rate(rate: Value, power1: Value, power2: Value) -> Value:
    """Adam's rate with its correction of bias, given the powers of its betas."""
    return rate * sqrt(1 - power2) / (1 - power1)


@dataclass(frozen=True)
class Adam:
    """`epsilon` is added to the root of the second moment, once that has been multiplied by `root_scale`."""

    beta1: Operand
    beta2: Operand
    epsilon: Operand
    averages: tuple[Callable[..., Value], Callable[..., Value]] = (interpolated, interpolated)
    nesterov: bool = False
    root_scale: Value | None = None

    def step(self, g: Value, rate: Value, mean: Value, square: Value, *largest: Value) -> list[Value]:
        """What to subtract from the weight, and the next state. AMSGrad also keeps the `largest` square."""
        mean, square = self.averages[0](mean, self.beta1, g), self.averages[1](square, self.beta2, g, g)
        state = [mean, square, *(maximum(old, square) for old in largest)]
        direction = blended(mean, self.beta1, g) if self.nesterov else mean
        root = sqrt(state[-1]) if self.root_scale is None else sqrt(state[-1]) * self.root_scale
        return [rate * direction / (root + self.epsilon), *state]


def adamax(g: Value, rate: Value, mean: Value, peak: Value, beta1: Value, beta2: Value, epsilon: Value) -> list[Value]:
    """This and those below give what to subtract from the weight, and then the next state."""
    mean, peak = interpolated(mean, beta1, g), maximum(peak * beta2, abs(g))
    return [rate * mean / (peak + epsilon), mean, peak]


def adagrad(g: Value, rate: Value, total: Value, epsilon: float = 0, accumulate: bool = True) -> list[Value]:
    total = total + g * g if accumulate else total
    return [rate * g / (sqrt(total) + epsilon if epsilon else sqrt(total)), total]


def adadelta(g: Value, rate: Value, square: Value, steps: Value, decay: Value, epsilon: Value) -> list[Value]:
    square = interpolated(square, decay, g, g)
    step = sqrt(steps + epsilon) / sqrt(square + epsilon) * g
    return [rate * step, square, interpolated(steps, decay, step, step)]


def rms_prop(
    g: Value, rate: Value, state: Sequence[Value], decay: Value, inertia: Value, epsilon: Value
) -> list[Value]:
    """The state is the mean square and the velocity. The centred form has the mean before them."""
    *means, square, old = state
    means, square = [interpolated(mean, decay, g) for mean in means], interpolated(square, decay, g, g)
    variance = (square - means[0] * means[0] if means else square) + epsilon
    velocity = old * inertia + rate * g / sqrt(variance)
    if not means:
        return [velocity, square, velocity]
    # A difference can round to zero or less, and then there is no step.
    return [where(variance > 0, velocity, 0), *means, square, where(variance > 0, velocity, old)]


def clip_by_norm(gradients: Sequence[Value], limit: float) -> list[Value]:
    """As torch.nn.utils.clip_grad_norm_."""
    squares = [reshape(reduce("add", (wide := cast(g, F32)) * wide), [1]) for g in gradients]
    factor = minimum(limit / (sqrt(reduce("add", concat(squares, 0), keepdims=False)) + 1e-6), 1)
    return [gradient * cast(factor, gradient.dtype) for gradient in gradients]
