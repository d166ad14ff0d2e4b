"""What the passes recognise and the tuned kernels serve, as exporters write it, and near misses of it."""

import math

from differential.arrays import F32, F64, FLOATS
from differential.recipes import recipe
from differential.recipes.reductions import batch_norm, weights
from differential.recipes.shapes import concat
from differential.recipes.windows import conv, image, pool
from differential.undefined import require


def real(g, ranks=(1, 2, 2, 3, 3, 4)):
    return g.pick("Sqrt", ranks, lambda x: x.dtype in FLOATS and x.is_full)


def nearly(g, usual, *others):
    return g.choice(others) if g.chance(0.1) else usual


def either_way(g, op, a, b):
    """A commutative operator. `b` may be a number."""
    return g.op(op, *g.sample([a, g.known(b, a.dtype) if isinstance(b, int | float) else b], 2))


@recipe("softmax")
def softmax(g, op):
    x = real(g)
    axes = [g.axis(x.rank)]
    shifted = g.op("Sub", x, g.op(nearly(g, "ReduceMax", "ReduceMin"), x, axes=nearly(g, axes, g.axes(x.rank))))
    powers = g.op("Exp", shifted)
    total = g.op("ReduceSum", powers, axes=nearly(g, axes, g.axes(x.rank)), keepdims=nearly(g, 1, 0))
    g.op("Div", nearly(g, powers, x), total)


@recipe("layer_norm rms_norm")
def layer_norm(g, op):
    x = real(g)
    axes = g.one([x.rank - 1], g.axes(x.rank))
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes=axes, keepdims=nearly(g, 1, 0))) if op == "layer_norm" else x
    squares = g.op("Pow", centred, g.known(2, x.dtype)) if g.chance() else g.op("Mul", centred, nearly(g, centred, x))
    variance = g.op(nearly(g, "ReduceMean", "ReduceSum"), squares, axes=nearly(g, axes, g.axes(x.rank)))
    y = g.op("Div", centred, g.op("Sqrt", either_way(g, "Add", variance, g.one(1e-5, 1e-3, 0.0, -0.5))))
    if g.chance():
        either_way(g, "Add", either_way(g, "Mul", y, g.fresh(x.dtype, x.shape[-1:])), g.fresh(x.dtype, x.shape[-1:]))


@recipe("gelu gelu_tanh", 0.7)
def gelu(g, op):
    x = real(g)
    # The formula makes NaN of -inf, and may overflow on the way to a result that does not.
    require(not any((abs(array.astype(F64)) > 1e4).any() for array in x.arrays))
    if op == "gelu":
        root = nearly(g, math.sqrt(2), 1.4, -math.sqrt(2))
        curve = g.op("Erf", g.op("Div", x, g.known(root, x.dtype)) if g.chance() else either_way(g, "Mul", x, 1 / root))
    else:
        cube = g.op("Pow", x, g.known(nearly(g, 3, 2), x.dtype))
        inner = either_way(g, "Add", x, either_way(g, "Mul", cube, nearly(g, 0.044715, 0.04)))
        curve = g.op("Tanh", either_way(g, "Mul", inner, math.sqrt(2 / math.pi)))
    gate = either_way(g, "Add", curve, nearly(g, 1, 2))
    first, *rest = g.sample([gate, nearly(g, x, g.fresh(x.dtype, x.shape))], 2)
    second, third = g.sample([*rest, nearly(g, 0.5, 0.25)], 2)
    either_way(g, "Mul", either_way(g, "Mul", first, second), third)


@recipe("GeGLU SwiGLU", 0.3)
def gated(g, op):
    x = g.pick(op)
    g.op(op, x, g.fresh(x.dtype, x.shape), alpha=g.maybe(0.5), approximate=g.maybe("tanh", "none"))


def _epilogue(g, y, channels):
    """Scales, shifts, a residual and an activation, in any order."""
    for step in g.sample(["Mul", "Add", "Add", "Sub", "Div", "Relu", "residual"], g.randint(1, 3)):
        if step == "Relu":
            y = g.op(g.one("Relu", "Relu", "Sigmoid", "LeakyRelu"), y)
        else:
            other = (
                g.partner(y, widen=False)
                if step == "residual"
                else g.fresh(y.dtype, nearly(g, channels, y.shape[-1:]), fed=False)
            )
            y = either_way(g, "Add" if step == "residual" else step, y, other)
    return y


@recipe("conv_block", 3)
def conv_block(g, op):
    x = image(g, "Conv", 4)
    if g.chance(0.25):
        x = g.op("Pad", x, pads=[0, 0, g.one(0, 1), 1, 0, 0, 1, g.one(0, 2)], mode=g.maybe("constant", "edge"))
    y = conv(g, "Conv", x)
    y = batch_norm(g, "BatchNormalization", y) if g.chance() else y
    y, end = _epilogue(g, y, [y.shape[1], 1, 1]), g.one("", "", "pool", "concat", "conv", "last")
    if end == "pool":
        pool(g, g.one("MaxPool", "AveragePool"), y)
    elif end == "concat":
        concat(g, "Concat", y, 1)
    elif end == "conv":
        conv(g, "Conv", y)
    elif end == "last":
        g.op("Transpose", y, perm=[0, 2, 3, 1])


@recipe("linear_block", 2)
def linear_block(g, op):
    x, columns = real(g, (2, 3)), g.size(200, 1, fixed=True)
    y = g.op("MatMul", x, g.fresh(x.dtype, [x.shape[-1], columns], "plain", fed=False))
    _epilogue(g, y, [columns])


def _convolved(g, x, channels, kernel=1, group=1, **attributes):
    shape = [channels, x.shape[1] // group, kernel, kernel]
    bias = g.maybe(g.fresh(F32, [channels], "plain"))
    return g.op("Conv", x, weights(g, F32, shape, math.prod(shape[1:])), bias, group=group, **attributes)


@recipe("winograd", 0.7)
def winograd(g, op):
    channels, results = (g.one(32, 33, 48, 64, 72) for _ in "ab")
    x = g.fresh(F32, [g.one(1, 1, g.size(2)), channels, g.size(30, 8), g.size(30, 8)], "plain", fed=True)
    y = _convolved(g, x, results, 3, pads=g.one([1] * 4, [1] * 4, [0] * 4, [g.randint(0, 2) for _ in range(4)]))
    if g.chance():
        _epilogue(g, y, [results, 1, 1])


@recipe("inverted_residual", 0.15)
def chain(g, op):
    """Large enough that the wide tensor does not fit L2, so that the three may become a chain."""
    narrow, wide = g.one(3, 8, 16), g.one(64, 72, 96)
    x = g.fresh(F32, [1, narrow, g.randint(56, 64), g.randint(56, 64)], "plain", fed=True)
    y, stride = g.op("Relu", _convolved(g, x, wide), hidden=True), g.one(1, 2)
    if g.chance(0.7):
        y = _convolved(g, y, wide, 3, wide, pads=[1] * 4, strides=[stride] * 2, hidden=True)
    else:
        y = g.op("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2, hidden=True)
    y = _convolved(g, y, narrow)
    if stride == 1:
        g.op("Add", x, y)


@recipe("long_reduction", 0.3)
def long_reduction(g, op):
    """Long enough to be split among threads."""
    shape = g.sample([g.each(lambda _: g.randint(60_000, 130_000), 0) if g.chance() else 131_073, g.one(1, 2, 3)], 2)
    x = g.fresh(g.dtype("ReduceSum"), shape, fed=True)
    op = g.one("ReduceSum", "ReduceMax", "ReduceMean", "ReduceLogSumExp", "ArgMax", "Softmax", "CumSum")
    axis = 0 if shape[1] in (1, 2, 3) else 1
    g.op(op, x, axes=g.maybe([axis]), axis=axis)
