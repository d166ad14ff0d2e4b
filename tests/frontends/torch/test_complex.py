"""Fourier transforms and complex arithmetic, against eager PyTorch."""

import pytest
import torch
from frontends.torch.test_operators import Module, compiled, run
from torch import fft
from torch.testing import assert_close

import graphkiln as gk


def pairs(*results):
    return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]


def agree(function, *inputs, also=(), **options):
    with compiled(function, inputs, **options) as executor:
        for feed in (inputs, *also):
            assert_close(run(executor, feed), function(*feed), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_transforms():
    def function(x):
        half, window = fft.rfft2(x, norm="ortho"), torch.hann_window(8)
        return pairs(
            *(
                half,
                fft.irfft2(half * 1j, (4, 7)),
                fft.fftshift(fft.fft(x, 8, 1)),
                fft.ifft(half, dim=0),
                fft.hfft(half),
            ),
            torch.stft(x.flatten(1), 8, 3, window=window, return_complex=True).abs(),
        )

    agree(function, torch.randn(2, 5, 6))


@pytest.mark.slow
def test_arithmetic_with_a_stored_complex_table():
    table = torch.polar(torch.ones(3, 4), torch.randn(3, 4))

    def function(x):
        z = torch.view_as_complex(x)
        pointwise = [z * table, 2j - z / table, z.conj() + x[..., 0], z.exp(), z.log(), z**2, z**0.5, 1 / z, z.sgn()]
        pointwise += [z.sqrt(), torch.ones_like(z) * fft.fftfreq(4, 0.5) + fft.rfftfreq(7), z / z.norm(dim=0)]
        joined = torch.cat([z[1:].t(), torch.complex(z.imag, z.angle())[:1].t() * 2], 1)
        return pairs(
            torch.stack(pointwise),
            joined.sum(0),
            torch.nn.functional.linear(z, table, z[:, 0]),
            z @ joined,
            torch.where(z.real > 0, z, 0),
            z.bool(),
        )

    agree(function, torch.randn(3, 4, 2))


@pytest.mark.slow
def test_the_batch_and_the_length_may_be_symbols():
    free = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    agree(lambda x: pairs(fft.rfft(x)), torch.randn(2, 6), also=[[torch.randn(3, 9)]], dynamic_shapes=[(free,)])


@pytest.mark.slow
def test_complex_tensors_cross_between_the_passes_of_torch_compile():
    def function(x, w):
        spectrum = torch.einsum("bi,io->bo", fft.rfft(x), w.conj())
        return fft.irfft(spectrum).sum() + spectrum.abs().sum(), spectrum.t()

    inputs = torch.randn(2, 6, requires_grad=True), torch.randn(3, 4, dtype=torch.cfloat).t().requires_grad_()
    actual, expected = torch.compile(function, backend="graphkiln")(*inputs), function(*inputs)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual[0], inputs), torch.autograd.grad(expected[0], inputs))


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (torch.abs, torch.cfloat, "input .*view_as_real"),
        (fft.fft, torch.float32, "output .*view_as_real"),
        (lambda x: fft.fft(x).sin().real, torch.float32, "aten.sin.default of complex numbers"),
    ],
)
def test_what_is_not_supported_is_named(function, dtype, message):
    with pytest.raises(gk.UnsupportedError, match=message):
        gk.compile(torch.export.export(Module(function), (torch.ones(4, dtype=dtype),)))
