"""Convolutions are finite, infinite or NaN exactly where the direct ones of PyTorch are."""

import numpy as np
import pytest
import torch
from oracle import NARROW, WIDE, Choosing, graph_of, kinds, normal
from torch.nn import functional

import graphkiln as gk
from graphkiln import ops
from graphkiln.ops.nn import convolution_gradients, transposed_convolution
from graphkiln.targets.cpu.choices import Choice

SAME = [ops.Window(3, 1, 1, 1, 1)] * 2
tiles = pytest.mark.parametrize(("target", "tile"), [(NARROW, 4), (WIDE, 2)], ids=["4 x 4", "2 x 2"])


def channels_first(x):
    return torch.tensor(x).double().movedim(-1, 1)


def assert_alike(actual, expected):
    """Each image's finite results are measured against its largest."""
    for got, want in zip(actual, expected.movedim(1, -1).numpy(), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want[np.isfinite(want)]).max(initial=0))


def spoilt(*shape):
    """Five images: finite, with infinities, with NaN, with an infinity in a corner, and with huge values."""
    x = normal(5, *shape).reshape(5, -1)
    x[1, x.shape[1] // 2], x[1, x.shape[1] // 2 + 1], x[2, x.shape[1] // 3], x[3, -1] = np.inf, -np.inf, np.nan, np.inf
    x[4, :: shape[-1]] = np.copysign(np.float32(3e38), x[4, :: shape[-1]])
    return x.reshape(5, *shape)


def filters(*shape):
    """Small enough that huge inputs do not overflow, with some that are zero and some that rounding would swallow."""
    weights = normal(*shape) / 64
    weights.flat[::7], weights.flat[::11] = 0, weights.flat[::11] * 1e-12
    return weights


@tiles
def test_winograd(target, tile):
    x, weights, residual = spoilt(9, 10, 12), filters(19, 3, 3, 12), normal(5, 9, 10, 19)
    infinite = weights.copy()
    infinite[3, 1, 1, 2], infinite[4, 0, 2, 5], infinite[18, 2, 2, 0] = np.inf, -np.inf, np.nan

    def function(x, given, residual):
        # A computed residual, which the epilogue may overwrite.
        known = ops.conv(x, ops.constant(weights), SAME) + ops.conv(
            residual, ops.constant(np.ones((19, 1, 1, 19), np.float32)), [ops.Window(1)] * 2
        )
        return [known, ops.conv(x, given, SAME), ops.conv(x, ops.constant(infinite), SAME)]

    def direct(weights):
        return functional.conv2d(channels_first(x), channels_first(weights), padding=1)

    graph = graph_of(function, [x, weights, residual])
    model = gk.compile(graph, target=Choosing(target, Choice(winograd=tile)), checked=True)
    assert kinds(model).count("winograd_product") == 2
    for given in (weights, infinite):
        expected = direct(weights) + channels_first(residual).sum(1, keepdim=True), direct(given), direct(infinite)
        for pair in zip(model.run([x, given, residual]).values(), expected, strict=True):
            assert_alike(*pair)


@pytest.mark.slow
@tiles
def test_winograd_gradients(target, tile):
    xs, dys, weights = spoilt(7, 9, 12), spoilt(7, 9, 10), filters(10, 3, 3, 12)

    def function(x, dy, weights):
        return [
            convolution_gradients.conv_weight_gradient(x, dy, SAME),
            convolution_gradients.conv_input_gradient(dy, weights, SAME, 1, (7, 9)),
        ]

    graph = graph_of(function, [xs[:2], dys[:2], weights])
    model = gk.compile(graph, target=Choosing(target, Choice(winograd=tile)), checked=True)
    assert "winograd_filter_gradient" in kinds(model)
    for image in range(5):
        for x, dy in ((xs[[0, image]], dys[[0, 0]] / 256), (xs[[0, 0]] / 256, dys[[image, 0]])):
            dw, dx = model.run([x, dy, weights]).values()
            x, dy, w = map(channels_first, (x, dy, weights))
            assert_alike(dw, torch.nn.grad.conv2d_weight(x, w.shape, dy, padding=1))
            assert_alike(dx, torch.nn.grad.conv2d_input(x.shape, w, dy, padding=1))


@pytest.mark.parametrize(
    ("space", "sizes", "strides", "dilations", "pads", "groups"),
    [
        ([7], [5], [3], [2], [1], 1),
        ([6], [3], [4], [6], [0], 4),
        ([5, 4], [3, 3], [2, 2], [1, 1], [1, 0], 2),
        ([4, 5], [1, 4], [2, 2], [1, 3], [0, 2], 1),
        ([3, 2, 3], [2, 3, 2], [1, 2, 3], [2, 1, 1], [0, 1, 0], 1),
    ],
)
def test_transposed_convolution(space, sizes, strides, dilations, pads, groups):
    x, weights, bias = spoilt(*space, 4), filters(4, *sizes, 3), normal(3 * groups)
    infinite = weights.copy()
    infinite.flat[0], infinite.flat[-1] = np.inf, np.nan
    windows = list(map(ops.Window, sizes, strides, dilations, pads, pads))

    def function(x, given):
        choices = ops.constant(weights), ops.constant(infinite), given
        return [transposed_convolution.conv_transpose(x, w, windows, groups, ops.constant(bias)) for w in choices]

    def direct(weights):
        operands = channels_first(x), channels_first(weights), torch.tensor(bias).double()
        return getattr(functional, f"conv_transpose{len(space)}d")(*operands, strides, pads, 0, groups, dilations)

    model = gk.compile(graph_of(function, [x, weights]), checked=True)
    for given in (weights, infinite):
        for actual, used in zip(model.run([x, given]).values(), (weights, infinite, given), strict=True):
            assert_alike(actual, direct(used))


def test_transposed_convolution_into_few_channels():
    x, weights, bias = spoilt(5, 6, 32), filters(32, 3, 3, 3), normal(3)
    windows = [ops.Window(3, 2, 1, 1, 1)] * 2

    def function(x):
        return transposed_convolution.conv_transpose(x, ops.constant(weights), windows, 1, ops.constant(bias))

    (actual,) = gk.compile(graph_of(function, [x]), checked=True).run([x]).values()
    operands = channels_first(x), channels_first(weights), torch.tensor(bias).double()
    assert_alike(actual, functional.conv_transpose2d(*operands, 2, 1))


@pytest.mark.parametrize("channels", [2, 8])
def test_the_gradient_of_resizing_keeps_an_infinity_to_its_cells(channels):
    class Gradient(torch.nn.Module):
        def forward(self, dy):
            shape = [1, channels, 5, 4]
            return (
                torch.ops.aten.upsample_nearest2d_backward(dy, [12, 9], shape),
                torch.ops.aten.upsample_bilinear2d_backward(dy, [12, 9], shape, False),
            )

    dy = torch.tensor(normal(1, channels, 12, 9))
    dy[0, 1, 5, 3] = torch.inf
    results = gk.compile(torch.export.export(Gradient(), (dy,))).run([dy]).values()
    for actual, expected in zip(results, Gradient()(dy), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=0, atol=1e-5)
