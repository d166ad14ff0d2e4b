"""Special functions, from their series. Each gives float64."""

import math
from collections.abc import Sequence

from graphkiln.base.dtypes import F64
from graphkiln.graph import Value
from graphkiln.ops.math.trigonometry import tan
from graphkiln.ops.primitives.elementwise import cast, equal, erf, exp, lift, log, log1p, rint, sin, sqrt, where

# B(2), B(4) and so on, which suffice for float64 once the argument has been raised by _SHIFT.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
_SHIFT = 10


def _in_inverse_square(z: Value, coefficients: Sequence[float]) -> Value:
    total = lift(0, F64)
    for coefficient in reversed(coefficients):
        total = (total + coefficient) / (z * z)
    return total


def _reflected(x: Value) -> tuple[Value, Value]:
    """`x`, or 1 - x for one that is not positive, and the angle in the formula that reflects it."""
    x = cast(x, F64)
    return where(x > 0, x, 1 - x), math.pi * (x - rint(x))


def log_gamma(x: Value) -> Value:
    z, angle = _reflected(x)
    far = where(z < _SHIFT, z + _SHIFT, z)
    steps = where(z < _SHIFT, math.prod((z + n for n in range(1, _SHIFT)), start=z), 1)
    series = _in_inverse_square(far, [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]) * far
    y = (far - 0.5) * log(far) - far + math.log(math.tau) / 2 + series - log(steps)
    y = where(equal(z, 1) | equal(z, 2), 0, y)
    is_infinite = equal(z, math.inf) | ((x <= 0) & equal(angle, 0))
    return where(is_infinite, math.inf, where(x > 0, y, log(math.pi / abs(sin(angle))) - y))


def digamma(x: Value) -> Value:
    z, angle = _reflected(x)
    far, steps = z + _SHIFT, sum(1 / (z + n) for n in range(_SHIFT))
    y = log(far) - 0.5 / far - _in_inverse_square(far, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)]) - steps
    pole = where(equal(x, 0), -1 / cast(x, F64), math.nan)
    return where(x > 0, y, where(equal(angle, 0), pole, y - math.pi / tan(angle)))


def erfc(x: Value) -> Value:
    """In the tail, where 1 - erf would cancel, by Laplace's continued fraction."""
    fraction = z = cast(x, F64)
    for n in range(24, 0, -1):
        fraction = z + n / 2 / fraction
    return where(z > 3, exp(-z * z) / (math.sqrt(math.pi) * fraction), 1 - erf(z))


def erf_inverse(x: Value) -> Value:
    """Winitzki's approximation, refined by Halley's method."""
    size, a = abs(cast(x, F64)), 0.147
    gap = log1p(-size * size)
    middle = 2 / (math.pi * a) + gap / 2
    y = sqrt(-gap / a / (sqrt(middle * middle - gap / a) + middle))
    for _ in range(2):
        step = (erf(y) - size) * exp(y * y) * (math.sqrt(math.pi) / 2)
        y -= step / (1 + y * step)
    y = where(equal(size, 1), math.inf, y)
    return where(x < 0, -y, y)
