"""Convolutions and pools."""

import math

from differential.arrays import I64
from differential.builder import is_fixed, least
from differential.recipes import recipe
from differential.recipes.reductions import weights


def image(g, op, rank=None, most=6000):
    """A batch of images with a fixed number of channels."""
    rank = rank or g.one(3, 4, 4, 4, 4, 4, 5)
    channels = g.size(65, 1, fixed=True)
    shape = [g.one(1, 1, g.size(3)), channels, *g.shape(rank - 2, min(most // channels, 400), 1)]

    def suits(x):
        return is_fixed(x.shape[1]) and all(map(least, x.shape[1:])) and x.size <= 5 * most

    return g.pick(op, [rank], suits, shape=shape)


def window(g, x, dilated=True, pool=False):
    """Attributes of a window that fits."""
    square, axes = g.chance(0.6), []
    auto_pad = g.one("SAME_UPPER", "SAME_LOWER", "VALID") if g.chance(0.15) else None
    for size in map(least, x.shape[2:]):
        kernel, dilation = g.one(1, 2, 3, 3, 3, 5), g.one(1, 1, 1, 1, 2) if dilated and not auto_pad else 1
        pads = (
            [0, 0] if auto_pad else g.one([0, 0], [kernel // 2] * 2, [g.randrange(kernel + (not pool)) for _ in "ab"])
        )
        axis = axes[0] if square and axes else (kernel, dilation, g.one(1, 1, 1, 2, 2, 3), *pads)
        axes.append(axis if (axis[0] - 1) * axis[1] < size + sum(axis[3:]) else (min(size, 2), 1, axis[2], 0, 0))
    kernel, dilations, strides, before, after = map(list, zip(*axes))
    return {
        "kernel_shape": kernel,
        "dilations": dilations if max(dilations) > 1 else None,
        "strides": strides if max(strides) > 1 or g.chance() else None,
        "pads": None if auto_pad else before + after,
        "auto_pad": auto_pad,
    }


def grouping(g, x):
    """The number of groups, and of results in each."""
    channels = x.shape[1]
    group = g.one(1, 1, 1, channels, g.choice([n for n in range(1, channels + 1) if channels % n == 0]))
    return group, g.one(1, 1, 1, 2) if 1 < group == channels else g.size(70 // group + 1, 1, fixed=True)


@recipe("Conv", 7)
def conv(g, op, x=None):
    x = x or image(g, op)
    attributes, (group, each) = window(g, x), grouping(g, x)
    shape = [group * each, x.shape[1] // group, *attributes["kernel_shape"]]
    attributes["kernel_shape"] = g.maybe(attributes["kernel_shape"])
    bias = g.fresh(x.dtype, shape[:1]) if g.chance() else None
    return g.op(op, x, weights(g, x.dtype, shape, math.prod(shape[1:])), bias, group=group, **attributes)


@recipe("ConvTranspose", 1.5)
def conv_transpose(g, op):
    x = image(g, op, most=1500)
    attributes, (group, each) = window(g, x, pool=True), grouping(g, x)
    extra = g.maybe([g.randrange(stride) for stride in attributes["strides"] or [1] * (x.rank - 2)])
    filters = weights(g, x.dtype, [x.shape[1], each, *attributes["kernel_shape"]], x.shape[1])
    bias = g.fresh(x.dtype, [group * each]) if g.chance() else None
    y = g.op(op, x, filters, bias, group=group, output_padding=extra, **attributes)
    if is_fixed(*y.shape[2:]) and g.opset >= 11 and g.chance(0.2):
        attributes |= {"pads": None, "output_shape": [max(size - g.one(0, 1, 2), 1) for size in y.shape[2:]]}
        g.op(op, x, filters, bias, group=group, output_padding=extra, **attributes)


@recipe("MaxPool AveragePool", 2.5)
@recipe("LpPool", 0.5)
def pool(g, op, x=None):
    x = x or image(g, op)
    attributes = window(g, x, g.opset >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op], pool=True)
    attributes |= {"count_include_pad": g.maybe(0, 1), "p": g.maybe(1, 2, 3), "storage_order": g.maybe(0, 1)}
    outputs = 2 if op == "MaxPool" and g.opset >= 8 and g.chance(0.15) else 1
    y = g.op(op, x, ceil_mode=None if attributes["auto_pad"] else g.maybe(0, 1), outputs=outputs, **attributes)
    return y if outputs == 1 else y[0]


@recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(g, op):
    g.op(op, image(g, op), p=g.maybe(1, 2, 3))


@recipe("LRN", 0.7)
def response_norm(g, op):
    g.op(op, image(g, op, 4), size=g.one(1, 3, 5, 4), alpha=g.maybe(0.5), beta=g.maybe(0.5, 1.25), bias=g.maybe(2.0))


@recipe("MaxUnpool", 0.4)
def unpool(g, op):
    x = image(g, op, most=1500)
    kernel = [min(g.one(2, 3), least(size)) for size in x.shape[2:]]
    y, places = g.op("MaxPool", x, kernel_shape=kernel, strides=kernel, outputs=2)
    exact = all(g.each(int.__mod__, *pair) == 0 for pair in zip(x.shape[2:], kernel))
    g.op(op, y, places, None if exact else g.sizes(x.shape), kernel_shape=kernel, strides=kernel)


def _positions(g, sizes, attributes):
    ones, pads = [1] * len(sizes), attributes["pads"]
    steps = zip(attributes["kernel_shape"], attributes["dilations"] or ones, attributes["strides"] or ones)
    return [
        g.each(lambda n, k, d, s, pad: (n + pad - (k - 1) * d - 1) // s + 1, size, *step, sum(pads[at :: len(sizes)]))
        for at, (size, step) in enumerate(zip(sizes, steps))
    ]


def _explicit_window(g, x):
    while (attributes := window(g, x))["auto_pad"]:
        pass
    return attributes


@recipe("Col2Im", 0.4)
def fold(g, op):
    like = image(g, "Conv", g.one(4, 4, 5), 300)
    attributes = _explicit_window(g, like)
    count = g.each(lambda *sizes: math.prod(sizes), *_positions(g, like.shape[2:], attributes))
    x = g.fresh(like.dtype, [like.shape[0], g.one(1, 3) * math.prod(attributes["kernel_shape"]), count], fed=True)
    g.op(op, x, g.sizes(like.shape[2:]), g.known(attributes["kernel_shape"], I64), **attributes)


@recipe("DeformConv", 0.3)
def deform(g, op):
    x = image(g, op, 4, 300)
    attributes, (group, each) = _explicit_window(g, x), grouping(g, x)
    parts, places = g.one(1, group), _positions(g, x.shape[2:], attributes)
    taps = parts * math.prod(attributes["kernel_shape"])
    filters = weights(g, x.dtype, [group * min(each, 3), x.shape[1] // group, *attributes["kernel_shape"]])
    offsets, mask = (g.fresh(x.dtype, [x.shape[0], n * taps, *places], "plain") for n in (2, 1))
    bias = g.maybe(g.fresh(x.dtype, filters.shape[:1]))
    g.op(op, x, filters, offsets, bias, g.maybe(mask), group=group, offset_group=parts, **attributes)


@recipe("CausalConvWithState", 0.3)
def causal(g, op):
    x, taps, dilation = image(g, op, 3, 1000), g.one(1, 2, 4), g.one(1, 2) if g.opset >= 29 else 1
    filters, bias = g.fresh(x.dtype, [x.shape[1], 1, taps]), g.maybe(g.fresh(x.dtype, x.shape[1:2]))
    past = g.maybe(g.fresh(x.dtype, [*x.shape[:2], (taps - 1) * dilation]))
    g.op(op, x, filters, bias, past, dilation=dilation, activation=g.maybe("silu", "none"), outputs=2)
