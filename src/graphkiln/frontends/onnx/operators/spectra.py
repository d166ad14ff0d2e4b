"""Fourier transforms, their windows and the mel scale."""

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.common.adapters import single
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.math import fourier
from graphkiln.symbolic import Dim, Shape


def _signal(x: Value) -> Value:
    problem = f"{list(x.shape)} is not a signal, whose last axis is a real part and perhaps an imaginary one"
    if x.rank < 2:
        raise ModelError(problem)
    x = ops.require(x, sym.one_of(sym.equal(x.shape[-1], 1), sym.equal(x.shape[-1], 2)), problem)
    if not isinstance(parts := x.shape[-1], int):
        x = ops.narrow(ops.pad(x, [(0, 0)] * (x.rank - 1) + [(0, 2 - parts)]), -1, 0, 2)
    return ops.widen(x)


@onnx_op("DFT", until=20)
def dft_by_attribute(x: Value, dft_length: Shape = (), *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Value:
    signal = _signal(x)
    if (axis := ops.normalize_axis(axis, x.rank)) == x.rank - 1:
        raise ModelError("the last axis holds the parts of each number, and cannot be transformed")
    to_real = inverse and onesided
    default = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    n = single(dft_length, "`dft_length`") if dft_length else default
    signal = ops.require(ops.move_axis(signal, axis, -2), sym.at_most(1, n), f"a transform cannot have length {n}")
    if to_real:
        result = fourier.dft(fourier.mirrored(signal, n), n, 1, parts=1)
    else:
        result = fourier.dft(fourier.fit(signal, n), n // 2 + 1 if onesided else n, 1 if inverse else -1)
    return ops.move_axis(ops.cast(result / ops.lift(n, result.dtype) if inverse else result, x.dtype), -2, axis)


@onnx_op("DFT", since=20)
def dft(x: Value, dft_length: Shape = (), axis: Ints = (-2,), *, inverse: int = 0, onesided: int = 0) -> Value:
    single(axis, "`axis`")
    return dft_by_attribute(x, dft_length, axis=axis[0], inverse=inverse, onesided=onesided)


@onnx_op("STFT")
def stft(
    x: Value, frame_step: Shape, window: Value | None = None, frame_length: Shape = (), *, onesided: int = 1
) -> Value:
    # Exporters leave out the last axis of a real signal.
    signal = _signal(ops.unsqueeze(x, [2]) if x.rank == 2 else x)
    if signal.rank != 3:
        raise ModelError(f"{list(x.shape)} is not a batch of signals")
    (batch, length, parts), step = signal.shape, single(frame_step, "`frame_step`")
    n = single(frame_length, "`frame_length`") if frame_length else length if window is None else window.size
    if window is not None and isinstance(window.size, int):
        signal = ops.require(signal, sym.equal(n, window.size), f"a window of {window.size} cannot cover {n} samples")
        n = window.size
    for condition in (sym.at_most(1, step), sym.at_most(1, n), sym.at_most(n, length)):
        signal = ops.require(signal, condition, f"cannot take frames of {n} every {step} from {length} samples")
    frames = ops.reindex(signal, (batch, (length - n) // step + 1, n, parts), lambda b, f, j, p: (b, f * step + j, p))
    frames = frames if window is None else frames * ops.reshape(ops.widen(window), (n, 1))
    spectra = fourier.dft(frames, n // 2 + 1 if onesided else n)
    inexact = parts == 1 and isinstance(n, int) and n.bit_count() > 1
    return ops.cast(_above_the_cut(spectra, n) if inexact else spectra, x.dtype)


def _above_the_cut(spectra: Value, n: Dim) -> Value:
    """Give a real signal's first and middle bins, where they are negative, an imaginary part far below rounding.

    Exporters spell atan2 so that an exact zero there makes the phase -pi, but vocoders were trained on +pi. They get
    away with it in ONNX Runtime, which leaves rounding noise in those bins unless the length is a power of two.
    """
    is_zero = ops.equal(ops.iota(spectra.shape[-2:], lambda k, part: 2 * k % n + 1 - part), 0)
    return ops.where(is_zero, ops.maximum(-ops.narrow(spectra, -1, 0, 1), 0) * 2.0**-60, spectra)


def _cosine_window(size: Shape, periodic: int, output_datatype: int, *coefficients: float) -> Value:
    n = single(size, "`size`")
    zero = ops.require(ops.lift(0, F64), sym.at_most(0, n), f"a window cannot have {n} samples")
    period = sym.maximum(n if periodic else n - 1, 1)
    terms = (c * fourier.cosines(n, period, harmonic) for harmonic, c in enumerate(coefficients))
    return ops.cast(sum(terms, zero), element_type(output_datatype))


@onnx_op("HannWindow")
def hann_window(size: Shape, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@onnx_op("HammingWindow", until=29)
def exact_hamming_window(size: Shape, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_window(size, periodic, output_datatype, 25 / 46, -21 / 46)


@onnx_op("HammingWindow", since=29)
def hamming_window(
    size: Shape, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Value:
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@onnx_op("BlackmanWindow")
def blackman_window(size: Shape, *, output_datatype: int = 1, periodic: int = 1) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@onnx_op("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Shape, dft_length: Shape, sample_rate: Value, lower: Value, upper: Value, *, output_datatype: int = 1
) -> Value:
    bands, n = single(num_mel_bins, "`num_mel_bins`"), single(dft_length, "`dft_length`")
    rate, lower, upper = (ops.cast(ops.reshape(v, ()), F64) for v in (sample_rate, lower, upper))
    for size in (bands, n):
        rate = ops.require(rate, sym.at_most(0, size), f"cannot make {bands} bands of {n} samples")
    # The mel scale's constant factor cancels on the way back to hertz.
    low, high = ops.log1p(lower / 700), ops.log1p(upper / 700)
    mels = low + ops.cast(ops.iota([bands + 2]), F64) * (high - low) / ops.lift(bands + 2, F64)
    edges = ops.floor(700 * ops.expm1(mels) * ops.lift(n + 1, F64) / rate)
    left, centre, right = (ops.narrow(edges, 0, start, bands) for start in range(3))
    at = ops.cast(ops.iota([n // 2 + 1, 1], lambda k, _: k), F64)
    slopes = ops.where(at < centre, (at - left) / (centre - left), (right - at) / (right - centre))
    return ops.cast(ops.where(ops.equal(at, centre), 1, ops.maximum(slopes, 0)), element_type(output_datatype))
