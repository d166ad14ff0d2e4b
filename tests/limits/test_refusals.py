"""Past a limit there is an error that names it and the place, however small the file."""

import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from capped import as_tests
from extreme_models import build, call, calling, in_a_branch, in_a_loop, nested_in_memory, ones, repeated, sparse
from frontends.mindir import models as mindir

import graphkiln as gk
from graphkiln.base import limits

HUGE, ONE = 1 << 40, np.ones(1, np.float32)
IMAGE = (1, 1, 4, 4)


def of(function, shape=(4,)):
    return partial(build, function, shape)


def many_strides(net, x):
    """The size n becomes n // 2 + n // 3 + ..."""
    return net.Concat(*(net.Slice(x, [0], [1 << 62], [0], [step]) for step in range(2, 600)), axis=0)


# Each with the limit that it breaks.
MODELS = {
    "rank of an input": (of(lambda net, x: net.Neg(x), (1,) * 65), limits.RANK),
    "rank of a reshape": (of(lambda net, x: net.Reshape(x, [4] + [1] * 5000)), limits.RANK),
    "rank of an unsqueeze": (of(lambda net, x: net.Unsqueeze(x, np.arange(5000))), limits.RANK),
    "rank that grows": (of(repeated(lambda net, x: net.Unsqueeze(x, [0]), 100)), limits.RANK),
    "a billion sizes": (of(lambda net, x: net.Reshape(x, ones(net, [10**9], int))), limits.PARTS),
    "a billion axes": (of(lambda net, x: net.Unsqueeze(x, ones(net, [10**9], int))), limits.PARTS),
    "a billion parts": (of(lambda net, x: net.Split(x, ones(net, [10**9], int))), limits.PARTS),
    "functions that double": (partial(calling, 60, lambda net, n: call(net, n, call(net, n, "x"))), limits.NODES),
    "calls": (partial(calling, 2000, lambda net, n: call(net, n, "x")), limits.CALL_DEPTH),
    "branches": (partial(calling, limits.REGION_DEPTH + 2, in_a_branch), limits.REGION_DEPTH),
    "loops": (partial(calling, limits.REGION_DEPTH + 2, in_a_loop), limits.REGION_DEPTH),
    "subgraphs": (partial(nested_in_memory, 2000), limits.REGION_DEPTH),
    "an input": (of(lambda net, x: net.Neg(x), (HUGE, HUGE)), limits.ELEMENTS),
    "an empty input": (of(lambda net, x: net.Neg(x), (0, HUGE, HUGE)), limits.ELEMENTS),
    "ConstantOfShape": (of(lambda net, x: ones(net, [HUGE, HUGE])), limits.ELEMENTS),
    "ConstantOfShape in memory": (of(lambda net, x: ones(net, [10**6, 10**6])), limits.TENSOR_BYTES),
    "Range": (of(lambda net, x: net.Range(0, 1 << 62, 1)), limits.ELEMENTS),
    "Range in memory": (of(lambda net, x: net.Range(0, HUGE, 1)), limits.TENSOR_BYTES),
    "Expand": (of(lambda net, x: net.Expand(x, [1 << 62, 4])), limits.ELEMENTS),
    "Tile": (of(lambda net, x: net.Tile(x, [1 << 62])), limits.ELEMENTS),
    "OneHot": (of(lambda net, x: net.OneHot([1, 2], 1 << 60, np.float32([0, 1]))), limits.ELEMENTS),
    "Pad": (of(lambda net, x: net.Pad(x, [(1 << 63) - 1] * 2)), limits.ELEMENTS),
    "Resize": (of(lambda net, x: net.Resize(x, "", "", [1, 1, HUGE, HUGE]), IMAGE), limits.ELEMENTS),
    "a window": (
        of(lambda net, x: net.MaxPool(x, kernel_shape=[1 << 60] * 2, pads=[1 << 59] * 4), IMAGE),
        limits.ELEMENTS,
    ),
    "a constant that doubles": (
        of(lambda net, x: repeated(lambda net, y: net.Concat(y, y, axis=0), 70)(net, ONE)),
        limits.ELEMENTS,
    ),
    "a long formula": (of(many_strides, ["n"]), limits.FORMULA_LENGTH),
    "a sparse tensor": (partial(sparse, [1 << 18, 1 << 18]), limits.GENERATED_BYTES),
    "many sparse tensors": (partial(sparse, [1 << 26], 100), limits.ALL_GENERATED_BYTES),
}


def refused(make, limit):
    with pytest.raises(gk.UnsupportedError, match=f"limit is {limit:,}") as caught:
        gk.compile(make())
    assert re.search(r"(node|input|initializer|tensor) '", str(caught.value))


def check_refuses_functions_that_double():
    with pytest.raises(gk.UnsupportedError, match=f"limit is {limits.NODES:,}"):
        gk.check(MODELS["functions that double"][0]())


def mindir_calls():
    def nested(depth, body):
        graphs = [f"f{level} x; {body.format(f'f{level + 1}')}" for level in range(depth)]
        with tempfile.TemporaryDirectory() as folder:
            model = mindir.build([*graphs, f"f{depth} x; y = Neg x"], {"x": ("float32", [1])})
            return gk.compile(mindir.save(model, Path(folder)))

    refused(partial(nested, 60, "a = {0} x; y = {0} a"), limits.NODES)
    refused(partial(nested, limits.CALL_DEPTH + 1, "y = {} x"), limits.CALL_DEPTH)
    assert list(nested(limits.CALL_DEPTH, "y = {} x").run([ONE]).values()) == [-1]


def traced():
    x = np.ones(4, np.float32)
    for function, limit in (
        (lambda x: np.broadcast_to(x, (HUGE, HUGE, 4)).sum(), limits.ELEMENTS),
        (lambda x: np.array_split(x, 10**9), limits.PARTS),
        (lambda x: x.reshape((4,) + (1,) * 64), limits.RANK),
    ):
        with pytest.raises(gk.UnsupportedError, match=f"limit is {limit:,}"):
            gk.jit(function)(x)


def products_of_symbols_at_entry():
    """The count of n * n * n * n elements that never reach memory. For n = 65,536 it would wrap round to 0."""

    def function(net, x):
        return net.ReduceSum(net.Expand(net.ReduceMax(x), net.Concat(*[net.Shape(x)] * 4, axis=0)), keepdims=0)

    model = gk.compile(build(function, ["n"]))
    with pytest.raises(
        gk.InputError, match=rf"node 'n\d' needs .* at most {limits.ELEMENTS:,} elements, but n is 65536"
    ):
        model.run([np.ones(1 << 16, np.float32)])
    assert list(model.run([np.ones(3, np.float32)]).values()) == [81]


def broadcast_inputs():
    source = build(lambda net, x: net.Neg(x), ["a", "b"])
    for options in ({}, {"strided": ["x"]}):
        model = gk.compile(source, **options)
        for size in (1 << 20, 1 << 30):
            with pytest.raises(gk.KilnError, match=r"memory|allocate|limit"):
                model.run([np.broadcast_to(ONE, (size, size))])
        with pytest.raises(gk.InputError, match="limit"):
            model.run([np.empty((0, 1 << 60), np.float32)])
        assert list(model.run([ONE[None]]).values()) == [-1]


def sizes_from_data():
    model = gk.compile(build(lambda net, x: net.ReduceSum(ones(net, x), keepdims=0), [2], np.int64))
    for sizes in ([1 << 32, 1 << 32], [(1 << 63) - 1, 1], [1 << 62, 4], [0, 1 << 62]):
        with pytest.raises(gk.RunError, match="limit"):
            model.run([sizes])
    assert list(model.run([[3, 4]]).values()) == [12]


CASES = {name: partial(refused, *case) for name, case in MODELS.items()} | {
    case.__name__: case
    for case in (
        check_refuses_functions_that_double,
        mindir_calls,
        traced,
        products_of_symbols_at_entry,
        broadcast_inputs,
        sizes_from_data,
    )
}
test_in_a_capped_process = as_tests(__file__, CASES)
