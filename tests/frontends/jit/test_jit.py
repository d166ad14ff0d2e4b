"""@gk.jit against NumPy, which runs the same function."""

import collections
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import normal

import graphkiln as gk

X, Y = normal(4, 6), normal(6, seed=1)
CUBE = normal(3, 4, 5)
INTS = np.array([-7, -3, 0, 2, 5, 100], np.int32)


def agree(function, *args):
    with np.errstate(all="ignore"):
        expected = function(*args)
    for number, (a, b) in enumerate(zip(gk.jit(function, checked=True)(*args), expected, strict=True)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"result {number}"
        if b.dtype.kind == "f":
            tolerance = 50 * float(np.finfo(b.dtype).eps)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {number}")


def test_operators_and_promotion():
    def f(x, i, u, rate):
        y = x.copy()
        y += np.float64(2)
        return [
            *(y, 2 - x, x * np.float64(2), x + i, i / 2, i + 1.5, u + 1, u - i, x**2, 2**x, i**2, abs(x) ** 0.5),
            *(x * rate, x * (1 - rate**2), x * np.sqrt(rate), i * rate, 1 - rate, x.astype(np.float16) * 3),
            *(x == x[0], i != 2, 0 < x, u < 300, u > -1, i.astype(np.int64) < u.astype(np.uint64), Y >= x),
            *(i & 6, 1 | i, i ^ i[::-1], ~i, i << 3, i >> 1, u >> 9, (x > 0) + (x > 1), ~(x > 0)),
        ]

    agree(f, X, INTS, INTS.astype(np.uint8), 0.3)


def test_division_rounds_down():
    floats = np.array([-7.5, -2, 0, 0.1, 1, np.inf], np.float32)
    agree(lambda i, x: [i[:, None] // i, i[:, None] % i, *divmod(x[:, None], x), np.fmod(i, 3)], INTS, floats)


def test_elementwise_functions():
    unary = "exp expm1 log log2 log10 log1p sqrt square sign floor ceil trunc rint tan sinh cosh tanh arctanh exp2"
    unary += " arcsin arccos arctan arcsinh arccosh"
    unary += " reciprocal isnan isinf isfinite logical_not nan_to_num round"
    binary = "maximum minimum fmax fmin hypot logaddexp copysign arctan2 logical_xor"

    def f(x):
        return [
            *(getattr(np, name)(x) for name in unary.split()),
            *(getattr(np, name)(x[:, None], x) for name in binary.split()),
            *(np.where(x > 0, x, 0), np.where(x, 1.0, 0), x.clip(-1, 1), np.clip(x, None, 2), np.round(x, 1)),
        ]

    agree(f, np.array([-np.inf, -2.5, -0.0, 0, 0.37, 8, np.inf, np.nan], np.float32))


def test_logarithms_of_powers_are_exact():
    powers = 2.0 ** np.arange(-60, 60)
    for result in gk.jit(lambda x: [np.log2(x), np.log2(x.astype(np.float32))])(powers):
        np.testing.assert_array_equal(result, np.arange(-60, 60))


def test_scipy_ufuncs():
    special = pytest.importorskip("scipy.special")
    agree(lambda x: [special.erf(x), special.expit(x)], X)


def test_reductions():
    def f(x, i):
        return [
            *(x.sum(), x.mean((0, 2)), x.max(1, keepdims=True), np.min(x, -1), x.prod(0), x.var(1, ddof=1), x.std()),
            *((x > 0).any(0), (x > -2).all(), (x > 0).sum(1), i.sum(), i.mean(), np.count_nonzero(i)),
            *(x.argmax(), x.argmin(1, keepdims=True), np.log(x).argmax(2), np.add.reduce(x)),
            *(np.linalg.norm(x), np.linalg.norm(x, 1, axis=1), np.linalg.norm(x, np.inf, -1, True)),
        ]

    agree(f, CUBE, INTS)


def test_indexing():
    def f(x, i):
        return [
            *(x[1], x[-1, ::-2], x[..., None, 1:4], x[:, 3:0:-1, 2], x[5:], x[np.int64(1) :], x[[2, 0, 1]], *x[0, :2]),
            *(x[i], x[:, i, i], x[i, :, i], x[0, :, i], x[i[:, None], [0, 3]], x[i[0]], x[:, i, ..., i], x[i, None, i]),
            *(np.take(x, i, 2), np.take(x, 7), np.take_along_axis(x, x.argmax(1, keepdims=True), 1)),
            np.asarray(Y, like=i)[i],
        ]

    agree(f, CUBE, np.array([2, -1, 0], np.int32))


def test_rearranging():
    def f(x, m):
        return [
            *(x.T, x.reshape(-1, 5), x.transpose(1, 0, 2), x.ravel(), x[:1].squeeze(), np.expand_dims(m, (0, 2))),
            *(np.moveaxis(x, 0, -1), np.swapaxes(x, 0, 1), np.flip(x, (0, 2)), np.broadcast_to(m, (2, *m.shape))),
            *(np.tile(m, (2, 1, 2)), np.repeat(m, 2, 1), np.repeat(m, [1, 0, 2, 3], 0), np.roll(m, (1, -8), (0, 1))),
            *(np.roll(m, 5), np.concatenate([m, INTS[None]]), np.stack([m, m * 2], -1), np.hstack([m, m])),
            *np.split(m, 2, 1),
            *np.split(m, [1, 3]),
            *np.array_split(m, 3),
            *(np.pad(m, 1), np.pad(m, ((1, 0), (0, 2)), constant_values=(7, 8)), np.pad(m, (1, 2), "reflect")),
            *(np.tril(m), np.triu(x, 1), np.zeros_like(m), np.full_like(m, len(m), int), np.diff(m), m, m),
        ]

    agree(f, CUBE, X)


def test_products():
    agree(
        lambda x, y, c: [x @ y, X.T @ x, np.dot(y, y), np.outer(y, x[0]), np.dot(x.T, c), np.tensordot(c, c, 3)],
        X,
        Y,
        CUBE,
    )


def test_einsum():
    agree(lambda x, c: [np.einsum("ij,kil->lj", x, c, optimize=True), np.einsum("ij,j", x, Y)], X, CUBE)


def test_a_function_with_no_signature_is_refused():
    with pytest.raises(gk.OptionError, match="lambda"):
        gk.jit(max)


def test_what_compiles_again():
    traces = []

    @gk.jit(threads=1, cache_size=3)
    def f(x, rate, axis=0):
        traces.append(1)
        return (x * rate).sum(axis)

    f(X, 0.1)
    np.testing.assert_allclose(f(X + 1, rate=0.25), ((X + 1) * 0.25).sum(0), rtol=1e-5)
    assert len(traces) == 1
    assert f.model(X, 0.5) is f.model(X, 0.7)
    assert [x.name for x in f.model(X, 0.5).inputs] == ["x", "rate"]
    f(X, 0.1, 1), f(Y, 0.1), f(Y.astype(np.float64), 0.1)
    assert len(traces) == 4
    f(X, 0.1)
    assert len(traces) == 5


def test_static_arguments_and_methods():
    class Scaler:
        @gk.jit(static=["self", "by"])
        def scale(self, x, by):
            return x * math.sqrt(by)

    scaler = Scaler()
    np.testing.assert_array_equal([scaler.scale(X, 4.0), scaler.scale(X, by=16.0)], [X * 2, X * 4])


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "first second")
    double = gk.jit(lambda x: x * 2)

    @gk.jit
    def f(state, *more, mode):
        return {"pair": Pair(double(state["w"][0]), mode), "rate": state["rate"] / 2, "rest": [more[0] + 1, None]}

    arguments = {"w": (X,), "rate": 0.5}, Y
    result = f(*arguments, mode="fast")
    np.testing.assert_equal(result, {"pair": (X * 2, "fast"), "rate": 0.25, "rest": [Y + 1, None]})
    assert (type(result["pair"]), type(result["rate"])) == (Pair, float)
    assert [x.name for x in f.model(*arguments, mode="fast").inputs] == ["state.w.0", "state.rate", "more.0"]


def test_captured_arrays_are_copied_as_they_are_met():
    weights = np.ones(6, np.float32)

    @gk.jit
    def f(x):
        first = x * weights
        weights[:] = 2
        return first + weights

    np.testing.assert_array_equal(f(X), X + 2)
    weights[:] = 8
    np.testing.assert_array_equal(f(X), X * 8 + 2)


def test_compile_options_name_the_parameters():
    f = gk.jit(lambda a, b: a * b, strided=["a"], mapped=["b"])
    np.testing.assert_array_equal(f(X[::-1, ::2], Y[:3]), X[::-1, ::2] * Y[:3])
    with pytest.raises(gk.InputError, match="'b' is read from mapped memory"):
        f(X[::-1, ::2], Y[::2])


def test_threads_share_a_function():
    f = gk.jit(lambda x, k: x + k)
    with ThreadPoolExecutor(3) as pool:
        for k, result in enumerate(pool.map(lambda k: f(X, float(k)), range(30))):
            np.testing.assert_array_equal(result, X + k)


def assign(x):
    x[x > 0] = x[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
        (lambda x: float(x[0, 0]), "Python number"),
        (lambda x: int(x[0, 0]), "Python number"),
        (lambda x: np.asarray(x), "np.stack"),
        (lambda x: Y[x.argmax()], "like="),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: x[x.argmax() :], "np.arange"),
        (assign, "np.where"),
        (lambda x: x + x.T, r"'add_1'.*\[4, 6\] with \[6, 4\]"),
        (lambda x: x[4], "index 4 is out of range"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: np.linalg.inv(x), "linalg.inv is not supported"),
        (lambda x: np.spacing(x), "spacing is not supported"),
        (lambda x: x.tobytes(), "tobytes is not supported"),
        (lambda x: x.sum(where=x > 0), "where="),
        (lambda x: np.add(x, 1, out=X), "out="),
        (lambda x: x.sum(x.argmax()), "axis= must be known"),
        (lambda x: np.pad(x, 1, "median"), "median"),
        (lambda x: x.astype(np.uint8) + 300, "300"),
        (lambda x: x & x, "bitwise_and"),
        (lambda x: x.astype(complex), "complex128"),
        (lambda x: None, "returns no array"),
        (lambda x: {x.shape}, "cannot take or return a set"),
        (lambda x, y: x, "missing a required argument"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(gk.KilnError, match=message):
        gk.jit(function)(X)


def test_bad_options():
    with pytest.raises(gk.OptionError, match="Did you mean 'threads'"):
        gk.jit(thread=2)(lambda x: x)
    with pytest.raises(gk.OptionError, match="not a parameter"):
        gk.jit(static=["y"])(lambda x: x)
