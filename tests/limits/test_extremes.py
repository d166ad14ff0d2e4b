"""Below the limits everything works, with no recursion that follows the graph and no blow-up."""

import resource
from functools import partial

import numpy as np
from capped import as_tests, limited
from extreme_models import OPSETS, Net, build, call, calling, declare, in_a_branch, in_a_loop, ones, repeated
from onnx import helper
from oracle import assert_close, normal

import graphkiln as gk
from graphkiln.base import limits

# Past Python's limit on recursion.
LONG = 1100
# Past the number at which a concatenation goes in batches.
MANY = 260
X = np.float32([1, 2, 3, 4])


def agrees(source, feed, *expected, **options):
    model = gk.compile(source, **options)
    results = model.run(feed if isinstance(feed, list) else [feed])
    for actual, wanted in zip(results.values(), expected, strict=True):
        assert_close(actual, np.asarray(wanted), 1e-4)
    return model


def highest_rank():
    x = normal(2, *[1] * 30, 3, *[1] * 30, 2, 2)

    def function(net, x):
        return [
            net.Add(net.Transpose(x), net.Transpose(net.Tile(x, [1] * 64))),
            net.Tile(x, [1, 2] + [1] * 62),
            net.ReduceSum(net.Concat(x, x, axis=5), [5, 31]),
            net.MatMul(x, x),
            net.Gather(x, [2, 0, 1], axis=31),
            net.Softmax(x, axis=0),
        ]

    expected = [2 * x.T, np.concatenate([x, x], 1), 2 * x.sum(31, keepdims=True), x @ x, x.take([2, 0, 1], 31)]
    agrees(build(function, ["n", *x.shape[1:]]), x, *expected, np.exp(x) / np.exp(x).sum(0))


def deepest_calls():
    agrees(calling(limits.CALL_DEPTH, lambda net, level: call(net, level, "x")), X, -X)


def deepest_regions(body):
    agrees(calling(limits.REGION_DEPTH + 1, body), X, -X)


def views_of_views():
    def shuffle(net, x):
        return net.Reshape(net.Transpose(net.Reshape(net.Transpose(x), [15, 2])), [6, 5])

    x = y = normal(6, 5)
    for _ in range(LONG // 4):
        y = y.T.reshape(15, 2).T.reshape(6, 5)
    agrees(build(lambda net, _: [repeated(shuffle, LONG // 4)(net, start) for start in ("x", x)], x.shape), x, y, y)


def elementwise_chain():
    agrees(build(repeated(lambda net, x: net.Neg(x), 2 * LONG + 1)), X, -X)


def crops_of_a_symbolic_size():
    x = normal(500)
    agrees(build(repeated(lambda net, x: net.Slice(x, [1], [-1]), 20), ["n"]), x, x[20:-20])


def shape_arithmetic():
    """As formulas, these would double at each step, or nest without end."""

    def function(net, x):
        squares = repeated(lambda net, n: net.Add(net.Mul(n, n), [1]), 40)(net, net.Shape(x))
        nested = repeated(lambda net, n: net.Div(net.Add(net.Mul(n, [3]), [5]), [4]), 150)(net, net.Shape(x))
        return [squares, ones(net, nested)]

    square, size = np.array([4]), 4
    for step in range(150):
        square, size = square * square + 1 if step < 40 else square, (3 * size + 5) // 4
    agrees(build(function, ["n"]), X, square, np.ones(size, np.float32))


def many_inputs_and_outputs():
    net, names = Net(), [f"x{number}" for number in range(MANY)]
    joined = net.Concat(*names, axis=1)
    outputs = [net.Sum(*names), joined, *net.Split(net.Neg(joined), results=MANY, num_outputs=MANY, axis=0)]
    graph = net.graph([declare(name, (MANY, 1)) for name in names], *outputs)
    x = normal(MANY, MANY)
    agrees(helper.make_model(graph, opset_imports=OPSETS), list(x.T[..., None]), x.sum(1)[:, None], x, *-x[:, None])


def a_tensor_that_grows():
    def function(net, x):
        whole = piece = net.MatMul(x, swap)
        for _ in range(120):
            whole = net.Concat(whole, piece := net.MatMul(piece, swap), axis=0)
        return [whole]

    x, swap = X[None], np.eye(4, dtype=np.float32)[::-1]
    agrees(build(function, x.shape), x, np.resize([X[::-1], X], (121, 4)))


def long_streams_that_never_meet():
    swap = np.eye(4, dtype=np.float32)[::-1]
    towers = [repeated(lambda net, x, w=w: net.MatMul(x, w), 501) for w in (swap, -swap)]
    model = agrees(build(lambda net, x: [t(net, x) for t in towers], (1, 4)), X[None], [X[::-1]], [-X[::-1]], streams=2)
    assert model.memory.arena_bytes <= 4 * 64


def constants_too_large_to_fold():
    """They are computed when the model runs, or never."""

    def function(net, x):
        far = net.MaxPool(X.reshape(1, 1, 4), kernel_shape=[1 << 30], pads=[1 << 29] * 2, strides=[1 << 40])
        picked = net.Gather(net.Tile(np.int64([1, 0]), [1 << 35]), [0, 3, 4])
        return [far, net.Gather(x, picked)]

    agrees(build(function), X, np.float32([[[4]]]), X[[1, 0, 1]])


def empty_with_huge_axes():
    def function(net, x):
        return [net.Softmax(x), net.Transpose(x), net.Concat(x, x, axis=1), net.ReduceSum(x), net.CumSum(x, 1)]

    x = np.empty((1 << 40, 0), np.float32)
    for shape in (x.shape, ("a", "b")):
        agrees(build(function, shape), x, x, x.T, x, np.float32([[0]]), x)


def offsets_past_32_bits():
    """Pages that are never written take no memory."""
    with limited(resource.RLIMIT_AS, resource.getrlimit(resource.RLIMIT_AS)[1]):
        x = np.zeros((3, (1 << 31) + 5), np.uint8)
        x[:, -3:] = np.arange(9).reshape(3, 3)

        def function(net, x):
            last = net.Gather(net.Reshape(x, [-1]), [-1, -3, (1 << 32) + 9])
            return [net.Transpose(net.Slice(x, [-3], [1 << 62], [1])), last, net.ReduceMax(x, [1], keepdims=0)]

        agrees(build(function, ["a", "b"], np.uint8), x, x[:, -3:].T, np.uint8([8, 6, 5]), x[:, -1])


CASES = {
    case.__name__: case
    for case in (
        highest_rank,
        deepest_calls,
        views_of_views,
        elementwise_chain,
        crops_of_a_symbolic_size,
        shape_arithmetic,
        many_inputs_and_outputs,
        a_tensor_that_grows,
        long_streams_that_never_meet,
        constants_too_large_to_fold,
        empty_with_huge_axes,
        offsets_past_32_bits,
    )
} | {f"deepest {body.__name__}": partial(deepest_regions, body) for body in (in_a_branch, in_a_loop)}
test_in_a_capped_process = as_tests(__file__, CASES)
