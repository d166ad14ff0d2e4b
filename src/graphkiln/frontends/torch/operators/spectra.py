"""The three transforms into which PyTorch decomposes torch.fft and torch.stft, and their frequencies."""

from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, DType
from graphkiln.frontends.torch.complexes import Complex, from_pairs, to_pairs
from graphkiln.frontends.torch.operators.operands import Ints, aten
from graphkiln.frontends.torch.registry import complex_op
from graphkiln.graph import Value
from graphkiln.ops.math import fourier
from graphkiln.symbolic import Dim, Shape

# Torch's numbers for the ways to normalise. The third is not to.
_BY_ROOT, _BY_LENGTH = 1, 2


def _transform(pairs: Value, axes: Ints, sign: int, bins: Dim | None = None) -> Value:
    """Along each of the axes, which count from the front. The last axis holds one part or two."""
    for axis in axes:
        spectrum = fourier.dft(ops.move_axis(pairs, axis, -2), pairs.shape[axis] if bins is None else bins, sign)
        pairs = ops.move_axis(spectrum, -2, axis)
    return pairs


def _normalised(x: Value, how: int, shape: Shape, axes: Ints) -> Value:
    length = ops.lift(sym.product(shape[axis] for axis in axes), x.dtype)
    if how == _BY_ROOT:
        return x / ops.sqrt(length)
    return x / length if how == _BY_LENGTH else x


@complex_op("aten._fft_r2c")
def real_to_complex(x: Value, axes: Ints, normalisation: int, onesided: bool) -> Complex:
    *others, last = axes
    pairs = _transform(ops.unsqueeze(x, [-1]), [last], -1, x.shape[last] // 2 + 1 if onesided else None)
    return from_pairs(_normalised(_transform(pairs, others, -1), normalisation, x.shape, axes))


@complex_op("aten._fft_c2c")
def complex_to_complex(z: Complex, axes: Ints, normalisation: int, forward: bool) -> Complex:
    pairs = _transform(to_pairs(z), axes, -1 if forward else 1)
    return from_pairs(_normalised(pairs, normalisation, pairs.shape, axes))


@complex_op("aten._fft_c2r")
def complex_to_real(z: Complex, axes: Ints, normalisation: int, length: Dim) -> Value:
    *others, last = axes
    half = ops.move_axis(_transform(to_pairs(z), others, 1), last, -2)
    signal = fourier.dft(fourier.mirrored(half, length), length, 1, parts=1)
    x = ops.squeeze(ops.move_axis(signal, -2, last), [-1])
    return _normalised(x, normalisation, x.shape, axes)


@aten("fft_fftfreq")
def frequencies(length: Dim, spacing: float = 1.0, *, result: DType, **_: Any) -> Value:
    cycles = ops.iota([length], lambda k: (k + length // 2) % length - length // 2)
    return ops.cast(ops.cast(cycles, F64) / length / spacing, result)


@aten("fft_rfftfreq")
def half_frequencies(length: Dim, spacing: float = 1.0, *, result: DType, **_: Any) -> Value:
    return ops.cast(ops.cast(ops.iota([length // 2 + 1]), F64) / length / spacing, result)
