"""Elementwise loops, reductions, gathers and control flow against the evaluator, on awkward sizes."""

from dataclasses import replace

import numpy as np
import pytest
from oracle import both_widths, check, graph_of, kinds, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.base.dtypes import dtype_of
from graphkiln.graph import Declaration
from graphkiln.ops.primitives.elementwise import elementwise

SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 7.0, np.inf, -np.inf, np.nan], np.float32)


@both_widths
@pytest.mark.parametrize("size", [0, 1, 7, 9, 17, 33, 65, 40_009])
def test_flat_loop(target, size):
    check(lambda a, b: (a * b + ops.tanh(a), a < b), normal(size), normal(size, seed=1), target=target)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_function_on_special_values(dtype):
    a, b = (x.ravel().astype(dtype) for x in np.meshgrid(SPECIAL, SPECIAL))
    binary = ["add", "sub", "mul", "div", "rem", "pow", "max", "min", "eq", "lt", "le"]
    unary = ["neg", "abs", "floor", "ceil", "round", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos"]

    def functions(a, b):
        unaries = [elementwise(name, a) for name in (*unary, "tanh", "sigmoid", "erf")]
        return [*(elementwise(name, a, b) for name in binary), *unaries]

    check(functions, a, b, tolerance=1e-3 if dtype is np.float16 else 1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integer_arithmetic_wraps_and_never_traps(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 1, 2, 7, *([-1, -3] if limits.min else [])], dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values[values != 0]))
    names = ["add", "mul", "div", "rem", "pow", "max", "lt", "and", "xor"]
    check(lambda a, b: [*(elementwise(name, a, b) for name in names), abs(a), -a, ~a], a, b)


def test_casts_between_all_types():
    types = [dtype_of(name) for name in ("bool", "int8", "uint8", "int32", "uint64", "int64", "float16", "float64")]
    x = np.concatenate([SPECIAL, np.array([300.7, -300.7, 3e9, 1e20, -1e20], np.float32)])
    check(lambda x: [ops.cast(ops.cast(x, a), b) for a in types for b in types], x, tolerance=0)


@both_widths
@pytest.mark.parametrize("combiner", ["add", "max"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 0), [1]),
        ((0, 5), [1]),
        ((37, 3), [1]),
        ((3, 131), [1]),
        ((131, 19), [0]),
        ((5, 7, 11), [0, 2]),
        ((5, 7, 11), [1]),
        ((200_003,), [0]),
        ((20_011, 9), [0]),
    ],
)
def test_reduction(target, combiner, shape, axes):
    check(lambda x: ops.reduce(combiner, x * 2, axes), normal(*shape), target=target)


def test_reductions_of_other_types():
    def reductions(flags, counts, doubles):
        return ops.reduce("min", flags, [1]), ops.reduce("add", counts, [0]), ops.reduce("mul", doubles, [1])

    check(reductions, normal(9, 21) > -2, (100 * normal(21, 9)).astype(np.int8), normal(5, 19).astype(np.float64))


@both_widths
@pytest.mark.parametrize(("shape", "axis"), [((3, 1), 1), ((5, 67), 1), ((2, 19, 23), 1), ((33, 3), 1)])
def test_softmax_and_layer_norm_are_one_kernel_each(target, shape, axis):
    x = normal(*shape)
    assert len(kinds(check(lambda x: ops.layer_norm(x + 1, [axis], 1e-5), x, target=target))) == 1
    x.flat[0], x.flat[-1] = -np.inf, np.nan
    assert len(kinds(check(lambda x: ops.softmax(x, axis), x, target=target))) == 1


@both_widths
def test_loops_of_any_size(target):
    feeds = [(normal(m, n), normal(n)) for m, n in [(3, 5), (0, 3), (3, 0), (1, 1), (67, 131), (2, 70_001)]]

    def function(x, row):
        return ops.softmax(x + row), ops.reduce("add", x, [0]), ops.reduce("add", x), ops.transpose(x * row, [1, 0])

    check(function, *feeds[0], shapes=[("m", "n"), ("n",)], also=feeds[1:], target=target)


def test_loops_that_differ_only_in_their_symbols_each_get_their_own_sizes():
    def function(*arrays):
        return [y for x in arrays for y in (ops.transpose(x, [1, 0]) * 2, ops.softmax(x, 1))]

    feeds = [[normal(a, b), normal(c, d), normal(b, a)] for a, b, c, d in [(3, 700, 900, 5), (41, 2, 0, 9)]]
    check(function, *feeds[0], shapes=[("a", "b"), ("c", "d"), ("b", "a")], also=feeds[1:])


def test_sizes_that_may_be_one_broadcast_at_entry():
    feeds = [(normal(a), normal(b, seed=1)) for a, b in [(19, 19), (1, 19), (19, 1)]]
    model = check(lambda a, b: a + b, *feeds[0], shapes=[("a",), ("b",)], also=feeds[1:])
    with pytest.raises(gk.InputError, match="a is 2"):
        model.run([normal(2), normal(3)])


@both_widths
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather(target, axis):
    indices = np.random.default_rng(0).integers(-5, 5, (3, 7))
    model = check(lambda x, i: ops.take(x, i, axis) * 2, normal(5, 5, 5), indices, target=target)
    for bad in (5, -6, 1 << 62):
        indices[2, 6] = bad
        with pytest.raises(gk.RunError, match="out of range"):
            model.run([normal(5, 5, 5), indices])


@both_widths
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_and_concat(target, mode):
    def function(x, y):
        return ops.pad(x, [(1, -1), (0, 2), (3, 4)], mode, 7.0), ops.concat([x, -y, x], 2) + 1

    check(function, normal(3, 5, 19), normal(3, 5, 2), target=target)


def test_concat_of_pieces_that_may_be_empty():
    feeds = [(normal(3, a), normal(3, b, seed=1)) for a, b in [(9, 5), (0, 4), (21, 0), (0, 0)]]
    check(lambda a, b: ops.concat([a, b], 1) * 2, *feeds[0], shapes=[(3, "a"), (3, "b")], also=feeds[1:])


def test_outputs_that_are_inputs_constants_or_each_other():
    check(lambda x: (x, y := x + 1, y, ops.reshape(y, [-1]), ops.constant(normal(3))), normal(2, 3))


def test_branches_and_loops():
    def body(count, x, step):
        arms = [lambda x: [x * 0.5], lambda x: [ops.softmax(x)], lambda x: [x]]
        return count > 1, count - 1, ops.branch(ops.remainder(count, 3), arms, [x + step])[0]

    def function(count, x):
        return ops.loop(count > 0, body, [count, x], [ops.exp(x)])

    check(function, np.array(5), normal(3, 19), also=[(np.array(0), normal(3, 19))])


def test_variables_keep_the_order_of_their_effects():
    effects = []

    def function(x):
        before, token = ops.apply_many(ops.Read("total", x.type), ops.apply(ops.Start()))
        after, token = ops.apply_many(ops.Read("total", x.type), ops.apply(ops.Write("total"), token, before + x))
        effects.append(token)
        return after * 2, before

    graph = graph_of(function, [x := normal(9)])
    executor = gk.Executor(
        gk.compile(replace(graph, effects=tuple(effects), variables={"total": Declaration(np.ones_like(x))}))
    )
    executor.run([x])
    doubled, before = executor.run([x]).values()
    np.testing.assert_array_equal(before, 1 + x)
    np.testing.assert_array_equal(doubled, 2 * (1 + x + x))
    np.testing.assert_array_equal(executor.variables["total"], 1 + x + x)


def test_a_gather_whose_formula_loses_its_picks_within_a_tile():
    table = ops.reindex(ops.constant(normal(3, 1)), (70, 1), lambda i, j: (i // 32, j))
    check(lambda picks: ops.take(table, picks, 1), np.array([0, -1, 0]), shapes=[("n",)])
