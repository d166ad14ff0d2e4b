"""Convolution of complex signals of any length, by fast Fourier transforms of a power of two chosen at run time.

The forward transform decimates in frequency and the inverse in time. The spectrum between them is in bit-reversed
order, which a pointwise product does not mind, so nothing is ever permuted.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, I64, Array
from graphkiln.graph import Type, Value
from graphkiln.kernel import Builder, Pointer, Reg, fma
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.symbolic import Dim

# Each block of signals computes the twiddle factors and the filter's spectrum, which cost as much as a signal or two.
_SIGNALS_IN_A_BLOCK, _MOST_BLOCKS = 8, 32

Complex = tuple[Reg, Reg]


@dataclass(frozen=True)
class EvenConvolution(Routine):
    """(x [signals, n, 2], h [n, 2]) -> y with y[k] the sum of x[j] h[|k - j|]. The last axis is (real, imaginary)."""

    @property
    def label(self) -> str:
        return "fft_convolution"

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        x, h = (array.astype(np.float64) @ np.array([1, 1j]) for array in arrays)
        circular = np.concatenate([h, [0], h[:0:-1]])
        y = np.fft.ifft(np.fft.fft(x, len(circular)) * np.fft.fft(circular))[:, : len(h)]
        return np.stack([y.real, y.imag], -1).astype(arrays[0].dtype)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (x, h), (y,) = context.k, inputs, outputs
        (signals, n, _), dtype = x.shape, x.data.dtype
        lanes = context.lanes * 32 // dtype.bits
        room = 4 * n + 2 * lanes
        twiddles, response, work = (
            _Planes(context.tile(dtype, room), context.tile(dtype, room), lanes) for _ in range(3)
        )
        blocks = sym.minimum(sym.ceildiv(signals, _SIGNALS_IN_A_BLOCK), _MOST_BLOCKS)
        for (block,) in context.items([blocks], 64 * _SIGNALS_IN_A_BLOCK * n):
            size = k.variable(2 * lanes, I64)
            with k.loop():
                k.break_if(size.value >= 2 * n - 1)
                size.value *= 2
            m = k.index(size.value, 2 * lanes)
            _fill_twiddles(context, twiddles, m)
            _read(k, response, h.data, n, m)
            for lag in k.range(1, n):
                response.real[m - lag], response.imaginary[m - lag] = response.real[lag], response.imaginary[lag]
            _wide_stages(k, response, twiddles, m, inverse=False)
            scale = 1 / k.value(m).to(dtype)
            for at in k.range(0, m, lanes):
                real, imaginary = _narrow_stages(k, response[at], inverse=False)
                response[at] = real * scale, imaginary * scale
            for signal in k.range(k.index(block * signals // blocks), k.index((block + 1) * signals // blocks)):
                _read(k, work, x.data + 2 * n * signal, n, m)
                _wide_stages(k, work, twiddles, m, inverse=False)
                for at in k.range(0, m, lanes):
                    product = _multiply(_narrow_stages(k, work[at], inverse=False), response[at])
                    work[at] = _narrow_stages(k, product, inverse=True)
                _wide_stages(k, work, twiddles, m, inverse=True)
                for at, live in k.tiles(n, lanes):
                    pairs = k.shuffle(*work[at], [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)])
                    y.data.store(2 * (n * signal + at), pairs, 2 * live)


@dataclass(frozen=True)
class _Planes:
    """Complex numbers with their parts apart, read and written a vector at a time."""

    real: Pointer
    imaginary: Pointer
    lanes: int

    def __getitem__(self, at: Dim) -> Complex:
        return self.real.load(at, self.lanes), self.imaginary.load(at, self.lanes)

    def __setitem__(self, at: Dim, z: Complex) -> None:
        self.real.store(at, z[0])
        self.imaginary.store(at, z[1])


def _multiply(a: Complex, b: Complex, conjugate: bool = False) -> Complex:
    real, imaginary = b[0], -b[1] if conjugate else b[1]
    return fma(a[0], real, -(a[1] * imaginary)), fma(a[0], imaginary, a[1] * real)


def _read(k: Builder, planes: _Planes, pairs: Pointer, n: Dim, m: Dim) -> None:
    """A signal of `n` samples, padded with zeros to `m`."""
    lanes = planes.lanes
    for at in k.range(n // lanes * lanes, m, lanes):
        planes[at] = (k.constant(0.0, pairs.dtype, lanes),) * 2
    for at, live in k.tiles(n, lanes):
        both = pairs.load(2 * at, 2 * lanes, 2 * live)
        planes[at] = k.shuffle(both, both, range(0, 2 * lanes, 2)), k.shuffle(both, both, range(1, 2 * lanes, 2))


def _fill_twiddles(context: KernelContext, twiddles: _Planes, m: Dim) -> None:
    """Element half + j is exp(-i pi j / half), for each power of two `half` from a vector's length up to m / 2."""
    k, lanes = context.k, twiddles.lanes
    step = 2 * math.pi / k.value(m).to(F64)
    for at in k.range(0, m // 2, lanes):
        angles = (k.iota(lanes, F64) + k.value(at).to(F64)) * step
        real, imaginary = (context.compute(name, angles).to(twiddles.real.dtype) for name in ("cos", "sin"))
        twiddles[m // 2 + at] = real, -imaginary
    for number in k.range(1, m // 2 // lanes):
        at, even = m // 2 - number * lanes, range(0, 2 * lanes, 2)
        low, high = twiddles[2 * at], twiddles[2 * at + lanes]
        twiddles[at] = k.shuffle(low[0], high[0], even), k.shuffle(low[1], high[1], even)


def _wide_stages(k: Builder, data: _Planes, twiddles: _Planes, m: Dim, inverse: bool) -> None:
    """The butterflies whose two ends lie in different vectors."""
    distance = k.variable(data.lanes if inverse else m // 2, I64)
    with k.loop():
        k.break_if((distance.value < data.lanes) | (distance.value >= m))
        half = k.index(distance.value, 1)
        for number in k.range(0, m // 2, data.lanes):
            offset = k.index(k.value(number) & k.value(half - 1))
            at, twiddle = 2 * number - offset, twiddles[half + offset]
            a, b = data[at], _multiply(data[at + half], twiddle, conjugate=True) if inverse else data[at + half]
            difference = a[0] - b[0], a[1] - b[1]
            data[at], data[at + half] = (
                (a[0] + b[0], a[1] + b[1]),
                (difference if inverse else _multiply(difference, twiddle)),
            )
        distance.value = distance.value * 2 if inverse else distance.value >> 1


def _narrow_stages(k: Builder, z: Complex, inverse: bool) -> Complex:
    """The butterflies within one vector."""
    dtype, lanes = z[0].dtype, range(z[0].lanes)
    halves = [1 << power for power in range(len(lanes).bit_length() - 1)]
    for half in halves if inverse else reversed(halves):
        angles = [-math.pi * (lane % half) / half if lane & half else 0.0 for lane in lanes]
        twiddle = k.constant([*map(math.cos, angles)], dtype), k.constant([*map(math.sin, angles)], dtype)
        signs = k.constant([-1.0 if lane & half else 1.0 for lane in lanes], dtype)
        z = _multiply(z, twiddle, conjugate=True) if inverse and half > 1 else z
        real, imaginary = (fma(part, signs, k.shuffle(part, part, [lane ^ half for lane in lanes])) for part in z)
        z = (real, imaginary) if inverse or half == 1 else _multiply((real, imaginary), twiddle)
    return z
