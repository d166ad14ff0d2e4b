"""The error bounds that the docstrings state, against long double or decimal arithmetic."""

import math
import re
from decimal import Decimal, localcontext
from functools import cache

import numpy as np
import pytest
from kernel_harness import AVX2, apply, map_kernel
from oracle import graph_of

import graphkiln as gk
from graphkiln import ops
from graphkiln.base.dtypes import F32
from graphkiln.kernel import maths
from graphkiln.llvm import listings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_lane_count = pytest.mark.parametrize("lanes", [1, 8, 16])
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])

WIDE = np.longdouble
PI = "3.141592653589793238462643383279502884197"


def special_values(dtype):
    info = np.finfo(dtype)
    values = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 2.5, 3, info.max, np.inf, np.nan]
    return np.array(values + [-float(x) for x in values], dtype)


@cache
def arguments(dtype, count=4000):
    """Special values, every exponent, and dense samples of the ranges where the functions change."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anything = np.ldexp(rng.uniform(-1, 1, count), rng.integers(info.minexp - info.nmant, info.maxexp, count))
    dense = [rng.uniform(-limit, limit, count) for limit in (0.01, 0.5, 2, 6, 24, 110, 760)]
    edges = [math.log(x) + rng.uniform(-1, 1, count // 4) for x in (info.max, info.tiny, info.smallest_subnormal)]
    return np.concatenate([special_values(dtype), anything, *dense, *edges]).astype(dtype)


def ulps(got, exact):
    """The largest error. NaNs and infinities must match."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    got, exact = got[finite], exact[finite]
    exponent = np.frexp(np.maximum(abs(exact), info.smallest_normal))[1]
    return float(np.max(abs(got - exact) / np.ldexp(WIDE(1), exponent - info.nmant - 1)))


def assert_same_signs(got, exact):
    number = ~np.isnan(exact)
    np.testing.assert_array_equal(np.signbit(got[number]), np.signbit(exact[number]))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def erf(x):
    return np.array([math.erf(value) for value in x.astype(float)], WIDE)


def normal_cdf(x):
    """Phi(x) to 22 digits: a series near zero, and a continued fraction in the tails."""
    with localcontext(prec=34):
        x = Decimal(x)
        density = (-x * x / 2).exp() / (2 * Decimal(PI)).sqrt()
        if abs(x) < 5:
            total = 0
            for n in range(161, 0, -2):
                total = (total * x * x + 1) / n
            return WIDE(str(Decimal("0.5") + density * x * total))
        fraction = abs(x)
        for n in range(60, 0, -1):
            fraction = abs(x) + n / fraction
        return WIDE(str(density / fraction if x < 0 else 1 - density / fraction))


@every_lane_count
@both_types
@pytest.mark.parametrize(
    ("function", "reference", "single", "double"),
    [
        (maths.exp, np.exp, 2.5, 1),
        (maths.expm1, np.expm1, 2.5, 2.5),
        (maths.log, np.log, 1, 1),
        (maths.log1p, np.log1p, 1.5, 1.5),
        (maths.tanh, np.tanh, 3, 3),
        (maths.atan, np.arctan, 2, 2),
        # The reference is itself a float64, and takes up to 1 ulp of the second bound.
        (maths.erf, erf, 5, 2),
    ],
)
def test_error_over_the_whole_range(function, reference, single, double, dtype, lanes):
    x = arguments(dtype)
    got, exact = apply(function, x, lanes=lanes), reference(x.astype(WIDE))
    assert ulps(got, exact) <= (single if dtype is np.float32 else double)
    assert_same_signs(got, exact)


@both_types
@pytest.mark.parametrize(
    ("name", "bound"),
    [("tan", 4), ("asin", 3), ("acos", 3), ("sinh", 5), ("cosh", 5), ("asinh", 3), ("acosh", 3), ("atanh", 3)],
)
def test_composed_functions(name, bound, dtype):
    near_one = 1 + np.geomspace(np.finfo(dtype).eps / 2, 0.5, 500) * [[1], [-1]]
    x = np.concatenate([arguments(dtype), *near_one, *-near_one]).astype(dtype)
    x = x[~(abs(x) > 1e12)] if name == "tan" else x
    got = gk.compile(graph_of(getattr(ops, name), [x])).run([x])["y0"]
    exact = getattr(np, re.sub("^a", "arc", name))(x.astype(WIDE))
    assert ulps(got, exact) <= bound
    assert_same_signs(got, exact)


@both_types
@pytest.mark.parametrize(("function", "flat"), [(maths.tanh, 20), (maths.erf, 6)])
def test_saturation(function, flat, dtype):
    x = arguments(dtype)
    got = apply(function, x)
    assert np.nanmax(abs(got)) == 1
    np.testing.assert_array_equal(got[abs(x) >= flat], np.sign(x[abs(x) >= flat]))


def test_erf_absolute_error():
    x = np.linspace(-5, 5, 20001, dtype=np.float32)
    assert np.max(abs(apply(maths.erf, x) - erf(x))) <= 1.5e-7


@every_lane_count
@both_types
def test_sigmoid(dtype, lanes):
    x = arguments(dtype)
    got, exact = apply(maths.sigmoid, x, lanes=lanes), sigmoid(x.astype(WIDE))
    flushed = (got == 0) & (exact < np.finfo(dtype).smallest_normal)
    assert ulps(got[~flushed], exact[~flushed]) <= 3
    assert (got[x > 40] == 1).all() and (got[x < -800] == 0).all()


@every_lane_count
def test_exp_nonpositive(lanes):
    x = -abs(arguments(np.float32))
    got, exact = apply(maths.exp_nonpositive, x, lanes=lanes), np.exp(x.astype(WIDE))
    assert ulps(got[x >= -16], exact[x >= -16]) <= 3
    assert ulps(got[x >= -87.6], exact[x >= -87.6]) <= 5
    assert (got[x == 0] == 1).all() and (got[x < -87.7] == 0).all() and np.isnan(got[np.isnan(x)]).all()


@every_lane_count
def test_gelu_float32(lanes):
    x = arguments(np.float32)
    x = x[np.isfinite(x)]
    error = abs(apply(maths.gelu, x, lanes=lanes) - x * (1 + erf(x / np.sqrt(WIDE(2)))) / 2)
    assert (error <= 2e-7 * np.maximum(1, abs(x))).all()
    assert (error[x < -6] <= 6e-9).all()


def test_gelu_keeps_its_sign_where_the_tail_ends():
    x = -np.arange(*np.array([5.9, 6.1], np.float32).view(np.int32), dtype=np.int32).view(np.float32)
    assert np.signbit(apply(maths.gelu, x)).all()


@every_lane_count
def test_gelu_float64(lanes):
    x = np.concatenate([np.linspace(-39, 9, 400), np.linspace(-2, 2, 300), [1e-300, -1e-9]])
    assert ulps(apply(maths.gelu, x, lanes=lanes), x * np.array([normal_cdf(value) for value in x])) <= 6


@every_lane_count
@both_types
def test_gelu_tanh(dtype, lanes):
    x = arguments(dtype)
    x = x[np.isfinite(x)]
    wide = x.astype(WIDE)
    exact = wide * sigmoid(np.sqrt(8 / WIDE(PI)) * (wide + WIDE("0.044715") * wide**3))
    assert (abs(apply(maths.gelu_tanh, x, lanes=lanes) - exact) <= 2 * np.spacing(abs(x))).all()


@both_types
@pytest.mark.parametrize("function", [maths.gelu, maths.gelu_tanh])
def test_gelu_limits(function, dtype):
    largest = np.finfo(dtype).max
    got = apply(function, np.array([0, largest, np.inf, np.nan, -largest, -np.inf], dtype))
    np.testing.assert_array_equal(got, [0, largest, np.inf, np.nan, 0, np.nan])
    far = apply(function, np.array([-0.0, -40, -1e10, -largest], dtype))
    assert not far.any() and np.signbit(far).all()


@every_lane_count
@both_types
@pytest.mark.parametrize(("function", "reference"), [(maths.sin, np.sin), (maths.cos, np.cos)])
def test_sin_and_cos(function, reference, dtype, lanes):
    large = np.geomspace(1, 1e12, 4000)
    # Reduction cancels most at the multiples of pi/2.
    x = np.concatenate([arguments(dtype), large, np.rint(large / 2) * WIDE(PI) / 2]).astype(dtype)
    got, beyond = apply(function, x, lanes=lanes), np.isfinite(x) & (abs(x) > 1e12)
    exact = reference(x[~beyond].astype(WIDE))
    assert ulps(got[~beyond], exact) <= 2
    assert_same_signs(got[~beyond], exact)
    exact = reference(x[beyond].astype(WIDE))
    assert (abs(got[beyond] - exact) <= np.maximum(2 * np.spacing(abs(got[beyond])), 2e-15)).all()


def with_special_pairs(x, y, dtype):
    grid = np.meshgrid(special_values(dtype), special_values(dtype))
    return [np.concatenate([special.ravel(), values]).astype(dtype) for special, values in zip(grid, (x, y))]


@every_lane_count
@both_types
def test_power(dtype, lanes):
    rng, x = np.random.default_rng(1), arguments(dtype)[::3]
    # Exponents that spread the results over the whole range of the type. Half of them are integers.
    y = rng.uniform(-1.1, 1.1, len(x)) * math.log(np.finfo(dtype).max) / np.log(abs(x))
    y[::2] = np.rint(y[::2])
    x, y = with_special_pairs(x, y, dtype)
    got, exact = apply(maths.power, x, y, lanes=lanes), np.power(x.astype(WIDE), y.astype(WIDE))
    assert ulps(got, exact) <= 1
    assert_same_signs(got, exact)


@both_types
def test_representable_powers_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    cases += [(x * x, 0.5, x) for x in range(300)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, exact = np.array(cases, dtype).T
    np.testing.assert_array_equal(apply(maths.power, x, y), exact)


@pytest.mark.parametrize("lanes", [1, 3, 8, 16])
@both_types
def test_fmod_is_exact(dtype, lanes):
    rng, x = np.random.default_rng(2), arguments(dtype)
    y = rng.permutation(x[:4000])
    # Near multiples of the divisor, where the quotient rounds up to an integer.
    multiples = y * rng.integers(1, 1 << 20, len(y)).astype(dtype)
    x, y = with_special_pairs(np.concatenate([x[:12000], multiples]), np.tile(y, 4), dtype)
    got, exact = apply(maths.fmod, x, y, lanes=lanes), np.fmod(x, y)
    np.testing.assert_array_equal(got, exact)
    assert_same_signs(got, exact)


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        (maths.exp_nonpositive, 11),
        (maths.exp, 17),
        (maths.sigmoid, 14),
        (maths.tanh, 16),
        (maths.erf, 18),
        (maths.gelu, 15),
        (maths.gelu_tanh, 18),
    ],
)
def test_hot_functions_stay_short(function, budget):
    text = listings([map_kernel(function, [F32], 8)[0].finish()], AVX2).assembly
    arithmetic = re.findall(r"^\s+v(?!mov|p?broadcast).*ymm", text, re.MULTILINE)
    assert 0 < len(arithmetic) <= budget
