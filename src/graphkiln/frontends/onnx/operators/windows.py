"""Convolution and pooling."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Required, TypeAlias, TypedDict, Unpack

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn import spatial, transposed_convolution
from graphkiln.ops.nn.channels import add_bias
from graphkiln.ops.nn.pooling import offsets_of_maxima, rounded_up
from graphkiln.ops.vision import grid_sampling
from graphkiln.symbolic import Shape

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


class Steps(TypedDict, total=False):
    dilations: Ints
    pads: Ints
    strides: Ints


class ConvAttributes(Steps, total=False):
    auto_pad: AutoPad
    kernel_shape: Ints


class PoolAttributes(Steps, total=False):
    auto_pad: AutoPad
    kernel_shape: Required[Ints]


def sliding_windows(
    x: Value, kernel_shape: Shape, strides: Ints = (), dilations: Ints = (), pads: Ints = (), auto_pad: AutoPad = ""
) -> list[Window]:
    rank = len(kernel_shape)
    if not rank or x.rank != rank + 2:
        raise ModelError(f"the window {list(kernel_shape)} cannot slide over {list(x.shape)}")
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
    for name, items, count, least in (
        ("strides", strides, rank, 1),
        ("dilations", dilations, rank, 1),
        ("pads", pads, 2 * rank, 0),
    ):
        if len(items) != count or min(items) < least:
            raise ModelError(f"{name} must be {count} numbers of at least {least}, not {list(items)}")
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise ModelError(f"it cannot have both pads and auto_pad={auto_pad}")
    windows = list(map(Window, kernel_shape, strides, dilations, pads[:rank], pads[rank:]))
    return spatial.same_padding(windows, x.shape[2:], auto_pad == "SAME_LOWER") if "SAME" in auto_pad else windows


def conv_windows(x: Value, weights: Value, kernel_shape: Ints = (), **sliding: Any) -> tuple[Value, list[Window]]:
    """The weights, checked against the attributes, and how they slide."""
    if kernel_shape:
        problem = f"kernel_shape {list(kernel_shape)} does not match the filters {list(weights.shape)}"
        if len(kernel_shape) != weights.rank - 2:
            raise ModelError(problem)
        for stated, size in zip(kernel_shape, weights.shape[2:]):
            weights = ops.require(weights, sym.equal(stated, size), problem)
    return weights, sliding_windows(x, weights.shape[2:], **sliding)


@onnx_op("Conv")
def conv(
    x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **sliding: Unpack[ConvAttributes]
) -> Value:
    weights, windows = conv_windows(x, weights, **sliding)
    return spatial.conv(x, weights, bias, windows, group)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **sliding: Unpack[ConvAttributes],
) -> Value:
    auto_pad, space = sliding.pop("auto_pad", ""), x.shape[2:]
    if output_shape:
        sliding["pads"] = ()
    weights, windows = conv_windows(x, weights, **sliding)
    extras = output_padding or (0,) * len(space)
    # Some exporters put the batch and the channels in output_shape.
    wanted: Shape = output_shape[2:] if len(output_shape) == x.rank else output_shape
    if len(extras) != len(space) or min(extras) < 0 or len(wanted) not in (0, len(space)):
        raise ModelError(f"output_padding and output_shape must each be {len(space)} sizes")
    if not wanted and auto_pad.startswith("SAME"):
        wanted = tuple(n * w.stride for n, w in zip(space, windows))
    for axis, length in enumerate(wanted):
        total = transposed_convolution.spread_length(windows[axis], space[axis]) + extras[axis] - length
        before = sym.maximum((total if auto_pad == "SAME_UPPER" else total + 1) // 2, 0)
        windows[axis] = replace(windows[axis], before=before, after=total - before)
    return spatial.conv_transpose(x, weights, bias, windows, extras, group)


@onnx_op("DeformConv")
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    **steps: Unpack[Steps],
) -> Value:
    weights, windows = conv_windows(x, weights, kernel_shape, **steps)
    return add_bias(grid_sampling.deform_conv(x, weights, offsets, mask, windows, group, offset_group), bias)


@onnx_op("Col2Im")
def col2im(x: Value, image_shape: Shape, block_shape: Shape, **steps: Unpack[Steps]) -> Value:
    problem = f"cannot fold {list(x.shape)} into {list(image_shape)} with blocks of {list(block_shape)}"
    if x.rank != 3:
        raise ModelError(problem)
    image = ops.full((1, 1, *image_shape), 0, x.dtype)
    windows = sliding_windows(image, block_shape, **steps)
    positions = [w.positions(n) for w, n in zip(windows, image_shape)]
    for size in (*block_shape, *positions):
        x = ops.require(x, sym.at_most(1, size), problem)
    x = ops.require(x, sym.equal(x.shape[2], sym.product(positions)), problem)
    blocks = ops.reshape(x, (x.shape[0], x.shape[1] // sym.product(block_shape), *block_shape, *positions))
    return transposed_convolution.overlap_add(blocks, windows, image_shape)


def pool_windows(x: Value, ceil_mode: int, **sliding: Any) -> tuple[Value, list[Window]]:
    """ONNX Runtime rounds toward zero, so a window that is too large by less than a stride has one position."""
    windows = sliding_windows(x, **sliding)
    for axis, (w, length) in enumerate(() if ceil_mode else zip(windows, x.shape[2:])):
        slack = length + w.before + w.after - w.reach
        if w.stride > 1 and not sym.nonnegative(slack - length + sym.maximum(length, 1)):
            problem = f"a window of {w.reach} does not fit in {slack + w.reach} cells"
            x = ops.require(x, sym.at_most(1 - w.stride, slack), problem)
            windows[axis] = replace(w, after=w.after + sym.maximum(slack, 0) - slack)
    return x, windows


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
    output_count: int,
    **sliding: Unpack[PoolAttributes],
) -> list[Value]:
    x, windows = pool_windows(x, ceil_mode, **sliding)
    windows = rounded_up(windows, x.shape[2:], ceil_mode)
    result = spatial.max_pool(x, windows)
    if output_count == 1:
        return [result]
    offsets = offsets_of_maxima(x, result, windows)
    if storage_order:
        by_column = ops.iota(x.shape, lambda n, c, *i: sym.flatten((n, c, *i[::-1]), x.shape[:2] + x.shape[:1:-1]))
        offsets = ops.take(ops.reshape(by_column, [x.size]), offsets, 0)
    return [result, offsets]


@onnx_op("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Shape = (), *, kernel_shape: Ints, pads: Ints = (), strides: Ints = ()
) -> Value:
    windows = sliding_windows(x, kernel_shape, strides, (), pads)
    shape = output_shape or (*x.shape[:2], *map(transposed_convolution.spread_length, windows, x.shape[2:]))
    problem = f"cannot unpool {list(x.shape)} at {list(indices.shape)} into {list(shape)}"
    if len(shape) != x.rank:
        raise ModelError(problem)
    indices = ops.with_shape(indices, x.shape, problem)
    flat = ops.scatter(ops.full([sym.product(shape)], 0, x.dtype), x, lambda *_: [indices])
    return ops.reshape(flat, shape)


@onnx_op("AveragePool")
def average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, opset: int = 0, **sliding: Unpack[PoolAttributes]
) -> Value:
    stated, (x, windows) = sliding_windows(x, **sliding), pool_windows(x, ceil_mode, **sliding)
    if not count_include_pad or opset < 19 or windows == stated:
        return spatial.average_pool(x, windows, ceil_mode, count_include_pad)
    # From this opset on, ONNX Runtime does not count the cells by which a window is too large.
    cells = (sym.minimum(w.size, sym.ceildiv(n + w.before + w.after, w.dilation)) for w, n in zip(stated, x.shape[2:]))
    return spatial.average_pool(x, windows, divisor=sym.product(cells))


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce("max", x, range(2, x.rank))


def _lp_norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    if p < 1:
        raise ModelError(f"p must be positive, not {p}")
    powers = total(abs(ops.widen(x)) ** p)
    return ops.cast(ops.sqrt(powers) if p == 2 else powers ** (1 / p), x.dtype)


@onnx_op("LpPool", since=2)
def lp_pool(x: Value, *, ceil_mode: int = 0, p: int = 2, **sliding: Unpack[PoolAttributes]) -> Value:
    x, windows = pool_windows(x, ceil_mode, **sliding)
    windows = rounded_up(windows, x.shape[2:], ceil_mode)
    return _lp_norm(x, p, lambda powers: spatial.channels_last(lambda x: ops.pool("add", x, windows), powers))


@onnx_op("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return _lp_norm(x, p, lambda powers: ops.reduce("add", powers, range(2, x.rank)))
