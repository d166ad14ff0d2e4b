"""Convolution and pooling. ONNX has channels first and the primitives have them last, so each sits between views."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops import Window
from graphkiln.ops.nn import transposed_convolution
from graphkiln.ops.nn.channels import per_channel
from graphkiln.ops.nn.pooling import cell_counts, offsets_of_maxima, overhang, round_up
from graphkiln.ops.vision import grid_sampling
from graphkiln.symbolic import Shape

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


def sliding_windows(
    x: Value, kernel: Shape, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> list[Window]:
    rank = len(kernel)
    if not rank or x.rank != rank + 2:
        raise ModelError(f"the window {list(kernel)} cannot slide over {list(x.shape)}")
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
    windows = list(map(Window, kernel, strides, dilations, pads[:rank], pads[rank:]))
    if not auto_pad.startswith("SAME"):
        return windows
    totals = [overhang(w, n, sym.ceildiv(n, w.stride)) for w, n in zip(windows, x.shape[2:])]
    befores = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [replace(w, before=before, after=total - before) for w, before, total in zip(windows, befores, totals)]


def _pool(combiner: Literal["add", "max"], x: Value, windows: Sequence[Window]) -> Value:
    return ops.move_axis(ops.pool(combiner, ops.move_axis(x, 1, -1), windows), -1, 1)


def _with_kernel(weights: Value, kernel_shape: Ints) -> Value:
    if kernel_shape:
        problem = f"kernel_shape {list(kernel_shape)} does not match the filters {list(weights.shape)}"
        if len(kernel_shape) != weights.rank - 2:
            raise ModelError(problem)
        for stated, size in zip(kernel_shape, weights.shape[2:]):
            weights = ops.require(weights, sym.equal(stated, size), problem)
    return weights


def conv_windows(
    x: Value, weights: Value, kernel_shape: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> tuple[Value, list[Window]]:
    """The weights, checked against the attributes, and how they slide."""
    weights = _with_kernel(weights, kernel_shape)
    return weights, sliding_windows(x, weights.shape[2:], strides, dilations, pads, auto_pad)


@onnx_op("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    weights, windows = conv_windows(x, weights, kernel_shape, strides, dilations, pads, auto_pad)
    result = ops.move_axis(ops.conv(ops.move_axis(x, 1, -1), ops.move_axis(weights, 1, -1), windows, group), -1, 1)
    return result if bias is None else result + per_channel(bias, result)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    weights, space = _with_kernel(weights, kernel_shape), x.shape[2:]
    windows = sliding_windows(x, weights.shape[2:], strides, dilations, () if output_shape else pads, "NOTSET")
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
    windows = [replace(w, after=w.after - extra) for w, extra in zip(windows, extras)]
    result = transposed_convolution.conv_transpose(
        ops.move_axis(x, 1, -1), ops.move_axis(weights, 1, -1), windows, group, bias
    )
    return ops.move_axis(result, -1, 1)


@onnx_op("DeformConv")
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    weights = _with_kernel(weights, kernel_shape)
    windows = sliding_windows(x, weights.shape[2:], strides, dilations, pads, "NOTSET")
    result = grid_sampling.deform_conv(x, weights, offsets, mask, windows, group, offset_group)
    return result if bias is None else result + per_channel(bias, result)


@onnx_op("Col2Im")
def col2im(
    x: Value, image_shape: Shape, block_shape: Shape, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    problem = f"cannot fold {list(x.shape)} into {list(image_shape)} with blocks of {list(block_shape)}"
    if x.rank != 3:
        raise ModelError(problem)
    image = ops.full((1, 1, *image_shape), 0, x.dtype)
    windows = sliding_windows(image, block_shape, strides, dilations, pads, "NOTSET")
    positions = [w.positions(n) for w, n in zip(windows, image_shape)]
    for size in (*block_shape, *positions):
        x = ops.require(x, sym.at_most(1, size), problem)
    x = ops.require(x, sym.equal(x.shape[2], sym.product(positions)), problem)
    blocks = ops.reshape(x, (x.shape[0], x.shape[1] // sym.product(block_shape), *block_shape, *positions))
    return transposed_convolution.overlap_add(blocks, windows, image_shape)


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
    output_count: int,
) -> list[Value]:
    windows = sliding_windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = list(map(round_up, windows, x.shape[2:])) if ceil_mode else windows
    result = _pool("max", x, windows)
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
    windows = sliding_windows(x, kernel_shape, strides, (), pads, "NOTSET")
    shape = output_shape or (*x.shape[:2], *map(transposed_convolution.spread_length, windows, x.shape[2:]))
    problem = f"cannot unpool {list(x.shape)} at {list(indices.shape)} into {list(shape)}"
    if len(shape) != x.rank:
        raise ModelError(problem)
    indices = ops.with_shape(indices, x.shape, problem)
    flat = ops.scatter(ops.full([sym.product(shape)], 0, x.dtype), x, lambda *_: [indices])
    return ops.reshape(flat, shape)


@onnx_op("AveragePool")
def average_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    stated, space = sliding_windows(x, kernel_shape, strides, dilations, pads, auto_pad), x.shape[2:]
    windows = list(map(round_up, stated, space)) if ceil_mode else stated
    total = ops.pool("add", ops.move_axis(ops.widen(x), 1, -1), windows)
    counts = cell_counts(space, windows, total.dtype, stated if count_include_pad else ())
    return ops.move_axis(ops.cast(total / counts, x.dtype), -1, 1)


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
def lp_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    windows = sliding_windows(x, kernel_shape, strides, dilations, pads, auto_pad)
    windows = list(map(round_up, windows, x.shape[2:])) if ceil_mode else windows
    return _lp_norm(x, p, lambda powers: _pool("add", powers, windows))


@onnx_op("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return _lp_norm(x, p, lambda powers: ops.reduce("add", powers, range(2, x.rank)))
