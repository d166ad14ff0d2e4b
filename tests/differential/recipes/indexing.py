"""Gathers, scatters, and operators whose results' sizes depend on data."""

import math

import numpy as np
from differential.arrays import BOOL, F32, I32, I64
from differential.builder import in_feed, is_fixed, least
from differential.recipes import recipe
from differential.undefined import require

RANKED = (1, 2, 2, 3, 3, 4)


def _indices(g, shape, size, dtype=None):
    low = g.each(int.__neg__, size) if g.opset >= 11 and g.chance() else 0
    return g.integers(shape, low, size, dtype or g.one(I64, I64, I32))


@recipe("Gather", 4)
def gather(g, op):
    x = g.pick(op, RANKED)
    axis = g.axis(x.rank)
    g.op(op, x, _indices(g, g.shape(g.one(0, 0, 1, 1, 2), 40), x.shape[axis]), axis=axis)


def _reduction(g):
    return g.one(None, *["add", "mul"] * (g.opset >= 16), *["max", "min"] * (g.opset >= 18))


@recipe("GatherElements ScatterElements Scatter", 1.3)
def by_elements(g, op):
    x = g.pick(op, RANKED, lambda x: x.size < 2000)
    axis, reduction = g.axis(x.rank), _reduction(g)
    shape = [size if g.chance(0.8) else g.randint(min(least(size), 1), least(size)) for size in x.shape]
    size = x.shape[axis]
    if op == "GatherElements" or reduction:
        shape[axis] = g.size(9)
        indices = _indices(g, shape, size)
    else:
        # Which of two updates to one place wins is not defined.
        def distinct(feed):
            sizes = [in_feed(n, feed) for n in shape]
            sizes[axis] = in_feed(size, feed)
            return np.take(g.numpy.random(sizes).argsort(axis), range(in_feed(shape[axis], feed)), axis)

        indices = g.given(distinct, None if is_fixed(size) else True)
    updates = [] if op == "GatherElements" else [g.fresh(x.dtype, shape)]
    g.op(op, x, indices, *updates, axis=axis, reduction=reduction)


@recipe("GatherND ScatterND", 1.3)
def by_coordinates(g, op):
    x = g.pick(op, RANKED, lambda x: x.is_full)
    batch = g.randrange(x.rank) if op == "GatherND" and g.opset >= 12 and g.chance(0.4) else 0
    depth, reduction = g.randint(1, x.rank - batch), _reduction(g)
    space, repeats = x.shape[batch : batch + depth], op == "GatherND" or reduction
    outer = x.shape[:batch] + g.shape(g.one(0, 1, 1, 2), 20 if repeats else min(20, math.prod(map(least, space))))

    def coordinates(feed):
        sizes, shape = ([in_feed(n, feed) for n in part] for part in (space, outer))
        require(repeats or math.prod(shape) <= math.prod(sizes))
        flat = g.numpy.choice(math.prod(sizes), math.prod(shape), replace=bool(repeats))
        found = np.stack(np.unravel_index(flat, sizes), -1).reshape(*shape, depth)
        return found - sizes * (g.numpy.random(found.shape) < 0.3)

    updates = [] if op == "GatherND" else [g.fresh(x.dtype, outer + x.shape[depth:])]
    indices = g.given(coordinates, None if is_fixed(*space) else True)
    g.op(op, x, indices, *updates, batch_dims=batch or None, reduction=reduction)


@recipe("TensorScatter", 0.7)
def cache(g, op):
    x = g.pick(op, (2, 3, 4), lambda x: x.is_full)
    axis, mode = g.randrange(1, x.rank), g.maybe("linear", "circular")
    count = g.randint(1, least(x.shape[axis]))
    last = 50 if mode == "circular" else g.each(lambda n: n - count + 1, x.shape[axis])
    update = g.fresh(x.dtype, [*x.shape[:axis], count, *x.shape[axis + 1 :]])
    g.op(op, x, update, g.integers(x.shape[:1], 0, last) if g.chance(0.8) else None, axis=axis, mode=mode)


@recipe("ReverseSequence", 0.7)
def reverse(g, op):
    x, time = g.pick(op, (2, 3, 4)), g.one(0, 1)
    lengths = g.integers([x.shape[1 - time]], 1, g.each(lambda n: n + 1, x.shape[time]))
    g.op(op, x, lengths, time_axis=time, batch_axis=1 - time)


@recipe("OneHot")
def one_hot(g, op):
    depth, shape = g.size(40, 1, fixed=True), g.shape(g.randint(1, 3), 100)
    indices = g.integers(shape, -depth - 1 if g.opset >= 11 else 0, depth + 1, g.one(I64, I32, F32))
    values = g.fresh(g.dtype(op, 2), [2], "plain")
    g.op(op, indices, g.known(depth, g.one(I64, F32), g.chance(0.2)), values, axis=g.maybe(g.axis(len(shape) + 1)))


@recipe("NonZero")
def non_zero(g, op):
    x = g.pick(op, RANKED)
    g.op(op, g.op("Greater", x, g.partner(x)) if x.dtype != BOOL and g.chance() else x)


@recipe("Compress")
def compress(g, op):
    x = g.pick(op, RANKED)
    axis = g.maybe(g.axis(x.rank))
    size = g.each(lambda *sizes: math.prod(sizes), *x.shape) if axis is None else x.shape[axis]
    g.op(op, x, g.fresh(BOOL, [g.one(size, size, least(size) // 2)]), axis=axis)


@recipe("Unique", 0.7)
def unique(g, op):
    x = g.pick(op, RANKED, lambda x: x.size < 2000)
    g.op(op, x, axis=g.maybe(g.axis(x.rank)), sorted=g.maybe(0, 1), outputs=g.one(1, 4, 4))


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 0.5)
def loss(g, op):
    x = g.pick(op, (2, 3, 4), lambda x: x.is_full)
    labels = g.integers([x.shape[0], *x.shape[2:]], 0, x.shape[1], g.one(I64, I32))
    weights = g.fresh(x.dtype, x.shape[1:2], "positive") if g.chance() else None
    outputs = g.one(1, 2) if op == "SoftmaxCrossEntropyLoss" else 1
    g.op(op, x, labels, weights, reduction=g.maybe("none", "sum", "mean"), ignore_index=g.maybe(0, -1), outputs=outputs)


@recipe("ArrayFeatureExtractor Binarizer LabelEncoder", 0.3)
def classical(g, op):
    domain = "ai.onnx.ml"
    x = g.pick(op, (1, 2, 3), lambda x: x.dtype in (F32, I64), domain=domain)
    if op == "LabelEncoder":
        keys = {"keys_floats": [0.5, 1.0, -2.0]} if x.dtype == F32 else {"keys_int64s": [1, 2, -3]}
        values = g.one({"values_floats": [3.0, 4.0, 5.5], "default_float": 9.0}, {"values_int64s": [7, 8, 9]})
        g.op(op, x, domain=domain, **keys, **values)
    else:
        indices = [g.integers([g.size(9, 1)], 0, x.shape[-1])] if op == "ArrayFeatureExtractor" else []
        g.op(op, x, *indices, threshold=g.maybe(0.5, -1.0), domain=domain)


@recipe("TfIdfVectorizer", 0.2)
def ngrams(g, op):
    g.op(
        op,
        g.integers(g.shape(g.one(1, 2), 60, 1), 0, 4, g.one(I32, I64), fed=True),
        mode=g.one("TF", "IDF", "TFIDF"),
        min_gram_length=g.one(1, 2),
        max_gram_length=2,
        max_skip_count=g.one(0, 1, 3),
        ngram_counts=[0, 2],
        ngram_indexes=g.sample(range(5), 5),
        pool_int64s=[1, 3, 0, 1, 2, 2, 3, 1],
    )
