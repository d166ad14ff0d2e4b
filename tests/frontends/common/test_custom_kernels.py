"""The public part of the kernel language, against NumPy."""

import math

import numpy as np
import pytest

import graphkiln as gk

X = np.random.default_rng(0).standard_normal((5, 37)).astype(np.float32)


def call(emit, *arrays, outputs=None, **options):
    outputs = outputs or [(arrays[0].dtype, arrays[0].shape)]
    return gk.jit(lambda *xs: gk.call_kernel(emit, xs, outputs, **options))(*arrays)


def test_vectors_scratch_and_threads_with_symbolic_sizes():
    def normalise(k, x, y, totals):
        rows, columns = x.shape
        squares = k.scratch("float32", columns)
        for row in k.items(rows, work=1000 * columns):
            total = k.variable(0, x.dtype, vector=True)
            for start, count in k.tiles(columns):
                square = x.load((row, start), count) ** 2
                squares.store(start, square, count)
                total.value += square
            totals[row] = total.value.sum()
            for start, count in k.tiles(columns):
                y.store((row, start), squares.load(start, count) / totals[row], count)

    g = gk.Graph()
    x = g.input("x", "float32", ("rows", "columns"))
    y, totals = gk.call_kernel(normalise, [x.T], [(x.dtype, x.shape[::-1]), (float, x.shape[1])])
    g.output("y", y + 1), g.output("totals", totals)
    free = gk.compile(g)
    for model, array in ((free, X), (free, X.T), (free, X[:, :0]), (gk.compile(g, dims={"rows": 5}), X)):
        results, squares = gk.Executor(model, 2).run([array]), array.T**2
        np.testing.assert_allclose(results["totals"], squares.sum(1), 1e-5)
        np.testing.assert_allclose(results["y"], squares / squares.sum(1, keepdims=True) + 1, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8"])
def test_arithmetic_is_numpys(dtype):
    def formulas(a, b):
        plain = [a + b, 1 - a, a * 0.5, a / b, a // b, a % b, -a, abs(a), a**2, a < b, a >= 2, (a == b) | ~(a != 3)]
        named = [np.maximum(a, b), np.where(a > b, a, 0), np.floor(a), np.sqrt(abs(a).astype(float)), np.float32(2) * a]
        return [*plain, *named, np.tanh(a / 9), *([a << 2, a >> 1, a & b, a ^ 5] if a.dtype.kind in "iu" else [])]

    def emit(k, a, b, *outputs):
        for i in k.range(a.size):
            for y, value, wanted in zip(outputs, formulas(a[i], b[i]), expected):
                assert value.dtype == wanted.dtype
                y[i] = value

    a, b = (np.array(values).astype(dtype) for values in ([7, -7, 7, -7, 0, 3, 6], [2, 2, -2, -2, 5, 3, -3]))
    expected = formulas(a, b)
    for result, wanted in zip(call(emit, a, b, outputs=[(x.dtype, x.shape) for x in expected]), expected):
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), 1e-6)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float64"])
def test_vectors_of_each_type(dtype):
    def emit(k, x, y, total):
        for start, count in k.tiles(x.size):
            y.store(start, np.where(x.load(start, count) != 0, x.load(start, count), x[1]), count)
        total[()] = x.load(0, 3).sum()

    x = (np.arange(37) % 5).astype(dtype)
    y, total = call(emit, x, outputs=[(dtype, 37), (float, ())])
    np.testing.assert_equal(y, np.where(x != 0, x, x[1]))
    assert total == x[:3].sum()


def test_branches_and_leaving_a_loop():
    def last_above(k, x, y):
        for row in k.items(x.shape[0]):
            y[row] = -1
            for column in k.range(x.shape[1] - 1, -1, -1):
                with k.when(x[row, column] > 2):
                    y[row] = column
                    k.break_if(True)

    expected = [max(np.flatnonzero(row > 2), default=-1) for row in X]
    np.testing.assert_equal(call(last_above, X, outputs=[("int64", 5)]), expected)


def test_bad_data_is_a_run_error():
    def emit(k, x, at, y):
        k.require(at[0] != 13, "unlucky")
        y[at[2]] = x.load(at[0], at[1]).sum() + 1 // at[3]

    f, x = gk.jit(lambda x, at: gk.call_kernel(emit, [x, at], [(x.dtype, 1)])), np.ones(40, np.float32)
    for at, words in [
        *(((n, 1, 0, 1), "input 0 is out of bounds") for n in (40, -1, 2**62, 2**63 - 1, -(2**63))),
        ((39, 2, 0, 1), "input 0 is out of bounds"),
        ((0, -1, 0, 1), "negative"),
        ((0, 1, 1, 1), "output 0 is out of bounds"),
        ((0, 1, 0, 0), "division by zero"),
        ((13, 1, 0, 1), "unlucky"),
    ]:
        with pytest.raises(gk.RunError, match=f"node 'kernel_0': .*{words}"):
            f(x, np.array(at))
    assert f(x, np.array([38, 2, 0, 1])) == 3


def escapes(k, x, y):
    for i in k.range(5):
        last = x[i, 0]
    y[0, 0] = last


def breaks(k, x, y):
    for _ in k.range(5):
        break


def races(k, x, y):
    for i in k.items(5):
        y[i, 0] = 1
    y[0, 0] = 2


def truncates(k, x, y):
    k.variable(0).value = x[0, 0]


@pytest.mark.parametrize(
    ("emit", "words"),
    [
        (escapes, "outside the loop"),
        (breaks, "break_if"),
        (races, "inside that loop"),
        (truncates, "cannot take a float"),
        (lambda k, x, y: x.store((0, 0), 1), "cannot write into its input 0"),
        (lambda k, x, y: x[0], "has 2 axes"),
        (lambda k, x, y: x[0, 0.5], "single integer"),
        (lambda k, x, y: x[0, 0], "returns nothing"),
        (lambda k, x, y: x[0, 0] & 1, "TypeError"),
        (lambda k, x, y: x[0, 0] + x, "not with a Buffer"),
        (lambda k, x, y: bool(x[0, 0]), "k.when"),
        (lambda k, x, y: math.exp(x[0, 0]), "np.exp"),
        (lambda k, x, y: np.cosh(x[0, 0]), "cosh is not supported"),
        (lambda k, x, y: k.when(x.load((0, 0)) > 0), "not a vector"),
        (lambda k, x, y: k.break_if(True), "inside a k.range"),
        (lambda k, x, y: list(x), "not iterable"),
        (lambda k, x: None, "TypeError"),
    ],
)
def test_mistakes_are_refused_when_compiling(emit, words):
    with pytest.raises(gk.ModelError, match=f"node 'kernel_0': .*{words}"):
        call(emit, X)


def test_a_reference_folds_constants():
    def double(k, x, y):
        y[()] = x[()] * 2

    g = gk.Graph()
    g.output("y", gk.call_kernel(double, [g.input("x", "int64", ())], [(int, ())], reference=lambda x: x * 3))
    assert gk.compile(g).run([5])["y"] == 10
    assert gk.compile(g, constants={"x": 5}).run([])["y"] == 15


def test_bad_calls():
    with pytest.raises(gk.ModelError, match="at least one is traced"):
        gk.call_kernel(print, [X], [(X.dtype, X.shape)])
    with pytest.raises(gk.ModelError, match=r"list of \(dtype, shape\)"):
        call(print, X, outputs=(X.dtype, X.shape))
    with pytest.raises(gk.ModelError, match="possible shape"):
        call(print, X, outputs=[(X.dtype, -1)])


def test_a_kernel_keeps_the_variables_of_its_trip_of_a_loop():
    def f(x):
        for factor in (2, 5):

            def scale(k, a, y):
                y[()] = a[()] * factor  # noqa: B023

            x = gk.call_kernel(scale, [x], [(x.dtype, ())])
        return x

    assert gk.jit(f)(np.float32(3)) == 30


def test_a_variable_cannot_go_from_item_to_item():
    def running_total(k, x, y):
        total = k.variable(0, x.dtype)
        for i in k.items(x.size):
            total.value += x[i]
            y[i] = total.value

    with pytest.raises(gk.ModelError, match="from item to item"):
        gk.jit(lambda x: gk.call_kernel(running_total, [x], [(x.dtype, x.shape)]))(np.ones(4))
