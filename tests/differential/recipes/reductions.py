"""Reductions, running totals, norms and matrix products."""

import numpy as np
from differential.arrays import I32, I64, is_float
from differential.builder import is_fixed, least
from differential.recipes import recipe

RANKED = (1, 2, 2, 3, 3, 4, 5)


@recipe("ReduceSum ReduceMean ReduceMax", 3)
@recipe("ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare")
def reduce(g, op):
    x = g.pick(op)
    axes = g.one(g.axes(x.rank), [g.axis(x.rank)], [x.rank - 1]) if x.rank and g.chance(0.85) else None
    axes = [] if axes is None and g.opset >= 18 and g.chance() else axes
    g.op(op, x, axes=axes, keepdims=g.maybe(0, 1), noop_with_empty_axes=g.maybe(0, 1))


@recipe("ArgMax ArgMin")
def extreme(g, op):
    x = g.pick(op, RANKED)
    axis = g.choice([axis for axis in range(x.rank) if least(x.shape[axis])] or [0])
    g.op(op, x, axis=g.signed(axis, x.rank), keepdims=g.maybe(0, 1), select_last_index=g.maybe(0, 1))


@recipe("Softmax", 3)
@recipe("LogSoftmax Hardmax LpNormalization")
def along_axis(g, op):
    x = g.pick(op, RANKED)
    g.op(op, x, axis=None if x.rank > 1 and g.chance(0.3) else g.axis(x.rank), p=g.maybe(1, 2))


@recipe("CumSum CumProd LogCumSumExp")
def running(g, op):
    x = g.pick(op, RANKED)
    g.op(op, x, axis=np.array(g.axis(x.rank), g.one(I32, I64)), exclusive=g.maybe(0, 1), reverse=g.maybe(0, 1))


@recipe("TopK", 1.5)
def top(g, op):
    x = g.pick(op, RANKED)
    axis = g.axis(x.rank)
    count = g.randint(min(1, least(x.shape[axis])), least(x.shape[axis]))
    g.op(op, x, k=count, K=[count], axis=axis, largest=g.maybe(0, 1), outputs=2)


@recipe("LayerNormalization", 2)
@recipe("RMSNormalization")
def layer_norm(g, op):
    x = g.pick(op, RANKED)
    axis = g.one(-1, -1, g.axis(x.rank))
    shape, layer = g.one(x.shape[axis:], x.shape[axis:], x.shape[-1:]), op == "LayerNormalization"
    operands = [g.fresh(x.dtype, shape) for _ in range(g.one(1, 2) if layer else 1)]
    g.op(op, x, *operands, axis=axis, epsilon=g.maybe(1e-6, 0.01), outputs=g.one(1, 1, 3) if layer else 1)


@recipe("BatchNormalization", 2)
def batch_norm(g, op, x=None):
    x = x or g.pick(op, (2, 3, 4, 4, 5))
    fed, training = g.chance(0.15), g.opset >= 14 and x.is_full and g.chance(0.1)
    operands = [g.fresh(x.dtype, x.shape[1:2], style, fed) for style in (None, None, None, "positive")]
    mode = {"training_mode": 1, "momentum": g.maybe(0.5), "outputs": 3} if training else {}
    y = g.op(op, x, *operands, epsilon=g.maybe(1e-3), **mode)
    return y[0] if training else y


@recipe("InstanceNormalization GroupNormalization")
def group_norm(g, op):
    x = g.pick(op, (3, 4, 4, 5), lambda x: is_fixed(x.shape[1]) and x.shape[1])
    groups = g.choice([n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0])
    size = groups if op == "GroupNormalization" and g.opset < 21 else x.shape[1]
    g.op(op, x, g.fresh(x.dtype, [size]), g.fresh(x.dtype, [size]), num_groups=groups, epsilon=g.maybe(0.01))


@recipe("MeanVarianceNormalization", 0.5)
def mean_variance(g, op):
    x = g.pick(op, RANKED, lambda x: x.is_full)
    g.op(op, x, axes=None if x.rank == 4 and g.chance() else sorted(axis % x.rank for axis in g.axes(x.rank)))


def weights(g, dtype, shape, depth=1):
    """Most often a constant, scaled to keep sums near 1."""
    scale = max(least(depth), 1) ** -0.5 if is_float(dtype) else None
    return g.fresh(dtype, shape, None if g.chance(0.3) else "plain", g.chance(0.3), scale)


@recipe("MatMul", 7)
def matmul(g, op):
    x = g.pick(op, RANKED)
    batch = (
        [g.one(size, size, 1) for size in x.shape[:-2]] if g.chance(0.3) else g.one([], [], [], [], [2] * (x.rank < 3))
    )
    free = [g.size(min(300, 20_000 // max(x.size, 1) * 8))] if batch or g.chance(0.9) else []
    if g.chance(0.75):
        old = [y for y in g.pool if y.dtype == x.dtype and y.shape[-2:-1] == x.shape[-1:]]
        depth = x.shape[-1]
        g.op(op, x, g.choice(old) if old and g.chance() else weights(g, x.dtype, [*batch, depth, *free], depth))
    elif x.rank > 1 and g.chance(0.4):
        flipped = g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        g.op(op, *g.sample([x, flipped], 2))
    else:
        depth = x.shape[-2:][0]
        g.op(op, weights(g, x.dtype, [*batch, *free, depth], depth), x)


@recipe("Gemm", 3)
def gemm(g, op):
    x, turn_a, turn_b, columns = g.pick(op, [2]), g.maybe(0, 1), g.maybe(0, 1), g.size()
    rows, depth = x.shape[:: -1 if turn_a else 1]
    b = weights(g, x.dtype, [depth, columns][:: -1 if turn_b else 1], depth)
    shape = g.one([], [1], [columns], [columns], [1, columns], [rows, 1], [rows, columns])
    c = g.fresh(x.dtype, shape) if g.opset < 11 or g.chance(0.7) else None
    factors = (0.5, -1.0, 2.0) if is_float(x.dtype) else (1.0, 2.0)
    g.op(op, x, b, c, transA=turn_a, transB=turn_b, alpha=g.maybe(*factors), beta=g.maybe(*factors))


@recipe("Einsum", 2)
def einsum(g, op):
    x = g.pick(op, (1, 2, 2, 3, 3, 4))
    sizes = dict(zip(g.sample("abcdE", x.rank), x.shape))
    terms, operands = ["".join(sizes)], [x]
    if x.rank > 1 and x.shape[-1] == x.shape[-2] and g.chance():
        terms = [terms[0][:-1] + terms[0][-2]]
        sizes.popitem()
    for letter in "yz"[: g.one(0, 1, 1, 1, 2)]:
        sizes[letter] = g.size(20)
        terms.append("".join(g.sample(list(sizes), g.randint(1, min(len(sizes), 3)))))
        operands.append(g.fresh(x.dtype, [sizes[name] for name in terms[-1]], "plain"))
    used = sorted(set("".join(terms)))
    equation = ",".join(terms) + ("->" + "".join(g.sample(used, g.randint(0, len(used)))) if g.chance(0.85) else "")
    first = terms[0][0]
    dots = g.chance(0.3) and first in equation.partition("->")[2] and terms[0].count(first) == 1
    g.op(op, *operands, equation=equation.replace(first, "...") if dots else equation)
