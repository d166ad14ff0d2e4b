"""Operators that move, join, cut or make tensors."""

import math
from itertools import pairwise

import numpy as np
from differential.arrays import I32, I64, code_of, is_float, random_array
from differential.builder import allowed_types, is_fixed, least
from differential.recipes import recipe
from differential.undefined import require
from onnx import numpy_helper

RANKED = (1, 2, 2, 3, 3, 4, 5)
_HUGE = (1 << 63) - 1


@recipe("Transpose", 6)
def transpose(g, op):
    x = g.pick(op, RANKED)
    g.op(op, x, perm=g.sample(range(x.rank), x.rank) if g.chance(0.9) else None)


def _factors(g, size):
    part = g.choice([n for n in range(1, size + 1) if size % n == 0] or [3])
    return g.sample([part, size // part], 2)


@recipe("Reshape", 6)
def reshape(g, op):
    x = g.pick(op)
    shape = list(x.shape)
    for _ in range(g.randint(1, 3)):
        at, way = g.randint(0, len(shape)), g.one("merge", "merge", "split", "split", "swap", "one")
        if way == "merge" and shape[at:]:
            shape[at : at + 2] = [g.each(lambda *sizes: math.prod(sizes), *shape[at : at + 2])]
        elif way == "split" and shape[at:] and is_fixed(shape[at]):
            shape[at : at + 1] = _factors(g, shape[at])
        elif way == "swap":
            shape[at : at + 2] = shape[at : at + 2][::-1]
        elif way == "one":
            shape.insert(at, 1)
    literal = g.opset >= 14 and g.chance(0.7 if not x.is_full else 0.1)
    if not literal:
        # docs/onnx.md says that a symbol never stands for "copy this size".
        pairs = ((size, old) for size, old in zip(shape, x.shape) if not is_fixed(size))
        require(all(g.each(lambda size, old: size > 0 or old == 0, *pair) is True for pair in pairs))
        shape = [0 if x.shape[at : at + 1] == [size] and g.chance(0.4) else size for at, size in enumerate(shape)]
    if shape and x.is_full and g.chance():
        shape[g.choice([at for at, size in enumerate(shape) if not is_fixed(size)] or range(len(shape)))] = -1
    g.op(op, x, g.sizes(shape), allowzero=1 if literal else None)


@recipe("Flatten")
def flatten(g, op):
    x = g.pick(op, RANKED)
    g.op(op, x, axis=g.one(None, x.rank, g.axis(x.rank), g.axis(x.rank)))


@recipe("Squeeze", 1.5)
def squeeze(g, op):
    x = g.pick(op, where=lambda x: 1 in x.shape)
    ones = [g.signed(axis, x.rank) for axis, size in enumerate(x.shape) if size == 1]
    every = g.feeds == 1 and not any(y.name in node.input for node in g.nodes for y in g.inputs) and g.chance(0.4)
    g.op(op, x, axes=None if every else g.sample(ones, g.randint(1, len(ones))))


@recipe("Unsqueeze", 2)
def unsqueeze(g, op):
    x, count = g.pick(op, range(5)), g.one(1, 1, 2)
    g.op(op, x, axes=[g.signed(axis, x.rank + count) for axis in g.sample(range(x.rank + count), count)])


@recipe("Expand", 3)
def expand(g, op):
    x = g.pick(op, range(5), lambda x: x.size < 3000)
    shape = [g.size(17) if size == 1 else g.one(size, 1) for size in [1] * g.one(0, 1) + x.shape]
    g.op(op, x, g.sizes(shape[g.one(0, 0, 0, 1) :]))


@recipe("Tile")
def tile(g, op):
    x = g.pick(op, RANKED, lambda x: x.size < 2000)
    g.op(op, x, g.sizes([g.one(1, 1, g.size(3)) for _ in x.shape]))


@recipe("Concat", 6)
def concat(g, op, x=None, axis=None):
    x = x or g.pick(op, RANKED)
    axis, parts = g.randrange(x.rank) if axis is None else axis, [x]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    old = [
        y for y in g.pool if (y.dtype, y.rank, y.shape[:axis], y.shape[axis + 1 :]) == (x.dtype, x.rank, before, after)
    ]
    for _ in range(g.one(0, 1, 1, 1, 2, 3)):
        parts.append(g.choice(old) if old and g.chance(0.6) else g.fresh(x.dtype, [*before, g.size(33), *after]))
    return g.op(op, *g.sample(parts, len(parts)), axis=g.signed(axis, x.rank))


@recipe("Split", 3)
def split(g, op):
    x = g.pick(op, RANKED)
    axis, count = g.axis(x.rank), g.one(1, 2, 2, 3)
    size = x.shape[axis]
    if g.chance(0.4) and (g.opset >= 18 or g.each(lambda n: n % count, size) == 0):
        require(g.each(lambda n: -(-n // count) * (count - 1) < n, size) is True)
        g.op(op, x, axis=axis, num_outputs=count, outputs=count)
        return
    cuts = [0, *sorted(g.randint(0, least(size)) for _ in range(count - 1))]
    parts = [b - a for a, b in pairwise(cuts)] + [g.each(lambda n: n - cuts[-1], size)]
    require(g.opset >= 13 or is_fixed(size))
    g.op(op, x, axis=axis, split=g.sizes(parts) if g.opset >= 13 else parts, outputs=count)


@recipe("Slice", 6)
def slice_(g, op):
    x = g.pick(op, RANKED)
    axes, dtype = g.axes(x.rank)[:2], g.one(I64, I64, I64, I32) if g.opset >= 10 else I64
    huge, starts, ends, steps = _HUGE if dtype == I64 else (1 << 31) - 1, [], [], []
    for axis in axes:
        size, step = least(x.shape[axis]), g.one(1, 1, 1, 2, 3, -1, -1, -2, 7) if g.opset >= 10 else 1
        low, high = g.randint(0, size // 2), g.randint(size // 2 + 1, size + 2)
        low, high = g.one(low, low, low - size - 1, 0, -huge), g.one(high, high, huge, -1 if size > 2 else huge)
        start, end = (low, high) if (step > 0) != (g.has_empties and g.chance(0.2)) else (high, low)
        starts, ends, steps = [*starts, start], [*ends, end], [*steps, step]
    starts, ends, steps, axes = (np.array(numbers, dtype) for numbers in (starts, ends, steps, axes))
    if g.opset >= 10 and dtype == I64 and g.chance(0.1):
        ends = g.sizes([g.choice(x.shape) for _ in axes])
    in_order, plain = axes.tolist() == list(range(x.rank)), np.all(steps == 1) and g.chance()
    g.op(op, x, starts=starts, ends=ends, axes=None if in_order else axes, steps=None if plain else steps)


@recipe("Pad", 4)
def pad(g, op):
    x = g.pick(op, RANKED)
    mode = g.one(None, "constant", "constant", "reflect", "edge", "wrap" if g.opset >= 19 else None)
    axes = g.axes(x.rank) if g.opset >= 18 and g.chance(0.3) else None
    sizes, filled = [least(x.shape[axis]) for axis in axes or range(x.rank)], mode in (None, "constant")
    most = [3 if filled else min(3, max(size - (mode == "reflect"), 0)) for size in sizes]
    pads = [g.one(0, g.randint(-(filled and size > 2), top)) for size, top in zip(sizes * 2, most * 2)]
    value = g.maybe(1.0, -2.0, 0.0)
    fill = None if value is None else np.array(value).astype(x.dtype)
    g.op(op, x, pads=pads, mode=mode, axes=axes, value=value, constant_value=fill)


@recipe("CenterCropPad", 0.7)
def crop(g, op):
    x = g.pick(op, (1, 2, 3))
    axes = g.maybe(g.axes(x.rank))
    g.op(op, x, g.sizes([g.size(20, 1) for _ in axes or x.shape], g.one(I64, I32)), axes=axes)


@recipe("DepthToSpace SpaceToDepth")
def blocks(g, op):
    block = g.one(1, 2, 2, 3)
    factors = [1, block * block, 1, 1] if op == "DepthToSpace" else [1, 1, block, block]
    shape = [g.each(int.__mul__, size, factor) for size, factor in zip(g.shape(4, 300), factors)]
    x = g.pick(op, [4], lambda x: all(g.each(int.__mod__, *pair) == 0 for pair in zip(x.shape, factors)), shape=shape)
    g.op(op, x, blocksize=block, mode=g.maybe("DCR", "CRD"))


@recipe("Trilu")
def triangle(g, op):
    g.op(op, g.pick(op, (2, 3, 4)), k=g.maybe(0, 1, -1, 3, -4, 100), upper=g.maybe(0, 1))


@recipe("EyeLike", 0.5)
def eye(g, op):
    g.op(op, g.pick(op, [2]), k=g.maybe(0, 1, -2), dtype=g.maybe(code_of(g.dtype(op, "result"))))


@recipe("Shape Size")
def measure(g, op):
    y = g.op(op, g.pick(op), start=g.maybe(0, 1, -1, -9), end=g.maybe(1, 2, -1, 9))
    if g.chance():
        g.op(g.one("Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "Equal"), y, g.known(g.one(2, 3, -2, 1, 16)))


@recipe("Constant ConstantOfShape", 0.7)
def constant(g, op):
    dtype = g.choice(allowed_types(op, g.opset, "result")) if g.chance(0.3) else g.dtype(op, "result")
    if op == "ConstantOfShape":
        value = numpy_helper.from_array(random_array(g.numpy, dtype, [1], "plain"))
        g.op(op, g.sizes(g.shape(g.randint(0, 3))), value=g.maybe(value))
    elif g.opset >= 12 and g.chance(0.3):
        g.op(op, **g.one({"value_float": 1.5}, {"value_floats": [1.0, -0.0]}, {"value_int": 3}, {"value_ints": [2, 5]}))
    else:
        shape = [g.size(9, fixed=True) for _ in range(g.randint(0, 3))]
        g.op(op, value=numpy_helper.from_array(random_array(g.numpy, dtype, shape, "plain")))


@recipe("Range")
def arange(g, op):
    dtype = g.one(I64, g.dtype(op))
    step = g.one(1, 1, 2, -1, -3, 0.5 if is_float(dtype) else 5)
    start = g.randint(-3, 3)
    stop = g.known(start + g.randint(-2 * g.has_empties + 1, 40) * np.sign(step), dtype, g.chance(0.3))
    if dtype == I64 and g.pool and g.pool[-1].rank and g.chance():
        stop = g.op("Gather", g.op("Shape", g.pool[-1], hidden=True), g.known(0), hidden=True)
    g.op(op, g.known(start, dtype, g.chance(0.1)), stop, g.known(step, dtype, g.chance(0.1)))
