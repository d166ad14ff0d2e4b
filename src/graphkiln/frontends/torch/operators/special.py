"""Special functions, from their series in float64."""

import math
from collections.abc import Sequence

from graphkiln import ops
from graphkiln.base.dtypes import F64
from graphkiln.frontends.torch.operators.operands import pointwise
from graphkiln.graph import Value

# B(2), B(4) and so on, which suffice for float64 once the argument has been raised by _SHIFT.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_SHIFT = 10


def _in_inverse_square(z: Value, coefficients: Sequence[float]) -> Value:
    total = ops.lift(0, F64)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) / (z * z)
    return total


def _reflected(x: Value) -> tuple[Value, Value]:
    """`x`, or 1 - x for one that is not positive, and the angle in the formula that reflects it."""
    x = ops.cast(x, F64)
    return ops.where(x > 0, x, 1 - x), math.pi * (x - ops.rint(x))


@pointwise("lgamma prims.lgamma")
def log_gamma(x: Value) -> Value:
    z, angle = _reflected(x)
    far = ops.where(z < _SHIFT, z + _SHIFT, z)
    steps = ops.where(z < _SHIFT, math.prod((z + n for n in range(1, _SHIFT)), start=z), 1)
    series = _in_inverse_square(far, [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) * far
    y = (far - 0.5) * ops.log(far) - far + math.log(math.tau) / 2 + series - ops.log(steps)
    y = ops.where(ops.equal(z, 1) | ops.equal(z, 2), 0, y)
    return ops.where(ops.equal(z, math.inf), z, ops.where(x > 0, y, ops.log(math.pi / abs(ops.sin(angle))) - y))


@pointwise("digamma prims.digamma")
def digamma(x: Value) -> Value:
    z, angle = _reflected(x)
    far, steps = z + _SHIFT, sum(1 / (z + n) for n in range(_SHIFT))
    y = ops.log(far) - 0.5 / far - _in_inverse_square(far, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)]) - steps
    pole = ops.where(ops.equal(x, 0), -1 / ops.cast(x, F64), math.nan)
    return ops.where(x > 0, y, ops.where(ops.equal(angle, 0), pole, y - math.pi / ops.tan(angle)))


@pointwise("erfc prims.erfc")
def erfc(x: Value) -> Value:
    """In the tail, where 1 - erf would cancel, by Laplace's continued fraction."""
    fraction = z = ops.cast(x, F64)
    for n in range(24, 0, -1):
        fraction = z + n / 2 / fraction
    return ops.where(z > 3, ops.exp(-z * z) / (math.sqrt(math.pi) * fraction), 1 - ops.erf(z))


@pointwise("erfinv prims.erf_inv")
def erf_inverse(x: Value) -> Value:
    """Winitzki's approximation, refined by Halley's method."""
    size, a = abs(ops.cast(x, F64)), 0.147
    gap = ops.log1p(-size * size)
    middle = 2 / (math.pi * a) + gap / 2
    y = ops.sqrt(-gap / a / (ops.sqrt(middle * middle - gap / a) + middle))
    for _ in range(2):
        step = (ops.erf(y) - size) * ops.exp(y * y) * (math.sqrt(math.pi) / 2)
        y -= step / (1 + y * step)
    y = ops.where(ops.equal(size, 1), math.inf, y)
    return ops.where(x < 0, -y, y)
