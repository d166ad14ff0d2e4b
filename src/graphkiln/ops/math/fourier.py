"""Discrete Fourier transforms, in O(n log n) time and O(n) memory.

A signal is [*batch, samples, parts]: one part if it is real, and two if it is complex. A known length is factorised
into short matrix products. A large prime, or a symbolic length, becomes a convolution.
"""

import math
from collections.abc import Callable

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, DType
from graphkiln.graph import Value
from graphkiln.ops.math.fft_convolution import EvenConvolution
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import apply
from graphkiln.ops.primitives.elementwise import cast, cos, lift, sin, where
from graphkiln.ops.primitives.movement import concat, pad
from graphkiln.ops.primitives.views import along, iota, move_axis, narrow, reindex, reshape, unsqueeze
from graphkiln.symbolic import Dim, Shape

# Up to this length, one product on the tuned kernel is worth more than the operations that factorising saves.
DIRECT = 512


def cosines(count: Dim, period: Dim, step: int = 1) -> Value:
    """cos(2 pi step i / period) in float64. The angle is reduced in integers, so zeros and symmetries are exact."""

    def quarters(i: Dim) -> Dim:
        phase = step * i % period
        return period - 4 * sym.minimum(phase, period - phase)

    return sin(cast(iota([count], quarters), F64) / lift(period, F64) * (math.pi / 2))


def _rotations(shape: Shape, steps: Callable[..., Dim], period: Dim, sign: int, dtype: DType) -> Value:
    """[*shape, 2, 2]: the matrices that multiply a row of two parts by exp(sign 2 pi i steps / period)."""
    table = cast(cosines(4 * period, 4 * period), dtype)

    def angle(*i: Dim) -> Shape:
        return ((4 * steps(*i[:-2]) + (4 - sign * (i[-1] - i[-2])) * period) % (4 * period),)

    return reindex(table, (*shape, 2, 2), angle)


def _rotate(x: Value, rotations: Value) -> Value:
    first, *rest = (
        narrow(x, -1, part, 1) * reshape(narrow(rotations, -2, part, 1), (*rotations.shape[:-2], 2))
        for part in range(1 if x.shape[-1] == 1 else 2)
    )
    return sum(rest, first)


def fit(x: Value, length: Dim) -> Value:
    """The signal cut or padded with zeros to this length."""
    kept = sym.minimum(x.shape[-2], length)
    return pad(narrow(x, -2, 0, kept), [(0, 0)] * (x.rank - 2) + [(0, length - kept)])


def dft(x: Value, bins: Dim, sign: int = -1, parts: int = 2) -> Value:
    """The first `bins` sums of x[j] exp(sign 2 pi i j k / n), or for one part their real parts. It does not scale."""
    *batch, n, given = x.shape
    if not isinstance(n, int) or n > DIRECT:
        factor = next(f for f in range(math.isqrt(n), 0, -1) if n % f == 0) if isinstance(n, int) else 1
        whole = _bluestein(x, sign) if factor == 1 else _cooley_tukey(x, factor, n // factor, sign)
        if given == 1 and parts == 2:
            # A real signal's first and middle bins are real. Rounding there would give their phases a random sign.
            whole = where(iota([n, 2], lambda k, part: 2 * k % n + 1 - part) > 0, whole, 0)
        return narrow(narrow(whole, -2, 0, bins), -1, 0, parts)
    rotations = _rotations((n, bins), lambda j, k: j * k, n, sign, x.dtype)
    matrix = reindex(rotations, (n, given, bins, parts), lambda j, a, k, b: (j, k, a, b))
    rows = reshape(x, (sym.product(batch), n * given))
    return reshape(matmul(rows, reshape(matrix, (n * given, bins * parts))), (*batch, bins, parts))


def _cooley_tukey(x: Value, p: int, q: Dim, sign: int) -> Value:
    batch = x.shape[:-2]
    columns = dft(move_axis(reshape(x, (*batch, p, q, x.shape[-1])), -3, -2), p, sign)
    turned = _rotate(columns, _rotations((q, p), lambda j, k: j * k, p * q, sign, x.dtype))
    return reshape(move_axis(dft(move_axis(turned, -3, -2), q, sign), -3, -2), (*batch, p * q, 2))


def _bluestein(x: Value, sign: int) -> Value:
    """As 2jk = j² + k² - (k - j)², a transform is a convolution with a chirp, between two products with one."""
    *batch, n, _ = x.shape
    # Reduced in integers, so that a long signal loses no accuracy.
    angles = cast(iota([n, 1], lambda j, _: j * j % (2 * n)), F64) / lift(n, F64) * (sign * math.pi)
    real, imaginary = (cast(part(angles), x.dtype) for part in (cos, sin))
    chirp = reshape(concat([real, imaginary, -imaginary, real], 1), (n, 2, 2))
    signals = reshape(_rotate(x, chirp), (sym.product(batch), n, 2))
    return _rotate(reshape(apply(EvenConvolution(), signals, concat([real, -imaginary], 1)), (*batch, n, 2)), chirp)


def mirrored(x: Value, length: Dim) -> Value:
    """The whole spectrum of a real signal of this length, from its first half."""
    whole = along(fit(x, length // 2 + 1), -2, length, lambda k: sym.minimum(k, length - k))
    return where(unsqueeze(iota([length], lambda k: 2 * k - length), [1]) * iota([x.shape[-1]]) > 0, -whole, whole)
