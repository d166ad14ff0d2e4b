"""Random expressions against plain Python integers."""

import copy
import gc
import itertools
import json
import operator
import pickle
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from graphkiln import symbolic as sym
from graphkiln.symbolic import Symbol

N, M, Z = Symbol("n", 0), Symbol("m", 1, 6), Symbol("z", None)
SMALL, FIXED = Symbol("small", -3, 4), sym.axis("fixed", 4)
ROW, COLUMN, FLAT = sym.axis("row", N.expr), sym.axis("column", M.expr), sym.axis("flat", N.expr * M.expr)
# Each comes after those that its bound mentions.
SYMBOLS = [N, M, Z, SMALL, FIXED, ROW, COLUMN, FLAT, sym.axis("below", ROW.expr + 1)]
SIZES = [N, M, FIXED]

# Each operator on expressions, and on ints. Dividing by zero divides by one.
OPERATORS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (lambda a, b: sym.expr.divide(a, b)[0], lambda a, b: a // max(b, 1)),
    "%": (lambda a, b: sym.expr.divide(a, b)[1], lambda a, b: a % max(b, 1)),
    "min": (sym.minimum, min),
    "max": (sym.maximum, max),
}
ROUNDS = 150


@pytest.fixture(params=range(3))
def rng(request):
    return random.Random(request.param)


def random_tree(rng, symbols=SYMBOLS, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(symbols) if rng.random() < 0.7 else rng.randint(-6, 12)
    op, left = rng.choice(["+", *OPERATORS]), random_tree(rng, symbols, depth - 1)
    if op in ("//", "%"):
        return op, left, random_divisor(rng, symbols)
    if op == "*" and rng.random() < 0.6:
        return op, left, rng.choice([-2, 2, 3, 4, 6, 8])
    return op, left, random_tree(rng, symbols, depth - 1)


def random_divisor(rng, symbols=SYMBOLS):
    sizes = [s for s in SIZES if s in symbols]
    if not sizes or rng.random() < 0.6:
        return rng.choice([0, 1, 2, 2, 3, 4, 4, 6, 8, 12])
    size = rng.choice(sizes)
    return size if rng.random() < 0.5 else (rng.choice(["+", "*", "//", "min"]), size, rng.choice([2, 3, *sizes]))


def build(tree):
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]][0](*map(build, tree[1:]))
    return tree.expr if isinstance(tree, Symbol) else tree


def value(tree, point):
    if isinstance(tree, tuple):
        op, a, b = tree[0], value(tree[1], point), value(tree[2], point)
        if op in ("//", "%") and b == 0 and not isinstance(tree[2], int):
            raise ZeroDivisionError("the algebra takes symbolic divisors to be positive")
        return OPERATORS[op][1](a, b)
    return point[tree.name] if isinstance(tree, Symbol) else tree


def defined(tree, point):
    with suppress(ZeroDivisionError):
        value(tree, point)
        return True
    return False


def divisors_positive(x, point):
    return all(sym.evaluate(call.b, point) > 0 for call in sym.calls(x) if call.op in ("floordiv", "mod"))


def random_points(rng, count=12):
    """Values in range, often at its ends. An index with an empty range has none."""
    for _ in range(count):
        point = {}
        for s in SYMBOLS:
            if all(other.name in point for other in sym.symbols(s.high)):
                low, high = -9 if s.low is None else s.low, 9 if s.high is None else sym.evaluate(s.high, point)
                if low <= high:
                    point[s.name] = rng.choice([low, high, rng.randint(low, high)])
        yield point


def cases(rng):
    """Random expressions, each with points and its values there."""
    for _ in range(ROUNDS):
        # Few symbols at a time, so that they meet each other and simplify.
        symbols = rng.sample(SYMBOLS, rng.randint(1, 4))
        tree = random_tree(rng, symbols)
        points = [point for point in random_points(rng) if all(s.name in point for s in symbols)]
        yield build(tree), [(point, value(tree, point)) for point in points if defined(tree, point)]


def test_simplification_keeps_the_value(rng):
    for x, samples in cases(rng):
        for point, expected in samples:
            assert sym.evaluate(x, point) == expected, (x, point)


def test_a_zero_divisor_divides_by_one():
    z, n = Z.expr, N.expr
    assert [sym.evaluate(x, {"z": 7, "n": 0}) for x in (z // n, z % n, z // 0, z % 0)] == [7, 0, 7, 0]


def test_evaluation_on_arrays(rng):
    for x, samples in cases(rng):
        arrays = {s.name: np.array([point[s.name] for point, _ in samples], int) for s in sym.symbols(x)}
        assert np.all(sym.evaluate(x, arrays) == np.array([expected for _, expected in samples])), x


def test_bounds_hold_every_value(rng):
    for x, samples in cases(rng):
        low, high = sym.bounds(x)
        assert all(low <= expected <= high for _, expected in samples), x


def test_nonnegative_proves_nothing_false(rng):
    for x, samples in cases(rng):
        other = random_tree(rng, sorted(sym.symbols(x)) or [M], 2)
        for margin, values in [
            (x, [expected for _, expected in samples]),
            (
                x - build(other),
                [expected - value(other, point) for point, expected in samples if defined(other, point)],
            ),
        ]:
            # Each of these is false at some point, and by as little as it can be.
            assert not values or not sym.nonnegative(margin - min(values) - 1), margin
            assert not values or not sym.nonnegative(max(values) - 1 - margin), margin


def test_nonnegative_proves_what_loops_need():
    n, m, row, column = N.expr, M.expr, ROW.expr, COLUMN.expr
    tile = sym.axis("tile", n // 8).expr
    for margin in [n - 1 - row, n * m - 1 - (row * m + column), n - 8 * (tile + 1), m - 1 - n % m]:
        assert sym.nonnegative(margin), margin


def test_substitute(rng):
    for x, samples in cases(rng):
        # A replacement must stay within the range of its symbol.
        trees = {Z: random_tree(rng, [Z, M, SMALL], 2), SMALL: ("-", ("%", Z, 8), 3), FIXED: ("min", N, 3)}
        replaced = sym.substitute(x, {s: build(tree) for s, tree in trees.items()})
        for point in (point for point, _ in samples if defined(trees[Z], point)):
            moved = point | {s.name: value(tree, point) for s, tree in trees.items()}
            if divisors_positive(x, moved):
                assert sym.evaluate(replaced, point) == sym.evaluate(x, moved), (x, trees, point)
        for point, expected in samples[:2]:
            assert sym.substitute(x, {s: point[s.name] for s in sym.symbols(x)}) == expected, (x, point)


def test_recombine_keeps_the_value(rng):
    for x, samples in cases(rng):
        divisor = build(random_divisor(rng))
        quotient, remainder = sym.expr.divide(x, divisor)
        split = quotient * divisor + remainder
        joined = sym.recombine(split)
        for point, _ in samples:
            if divisors_positive(split, point):
                assert sym.evaluate(joined, point) == sym.evaluate(split, point), (split, point)


def test_json_round_trip(rng):
    for x, _ in cases(rng):
        assert sym.from_json(json.loads(json.dumps(sym.to_json(x)))) == x


def test_unflatten_and_flatten(rng):
    for _ in range(ROUNDS // 5):
        shape = [rng.choice([1, 2, 3, 4, N.expr, M.expr, M.expr + 1]) for _ in range(rng.randint(1, 4))]
        point = {"n": rng.randint(1, 3), "m": rng.randint(1, 3)}
        offset = sym.axis("offset", sym.product(shape)).expr
        index = sym.unflatten(offset, shape)
        back = sym.recombine(sym.flatten(index, shape))
        for at, expected in enumerate(itertools.product(*(range(sym.evaluate(size, point)) for size in shape))):
            assert tuple(sym.evaluate(i, point | {"offset": at}) for i in index) == expected, shape
            assert sym.evaluate(back, point | {"offset": at}) == at, shape


@pytest.mark.parametrize("shape", [(2, 3, 4), (N.expr, 4, 8), (N.expr, M.expr), (3, M.expr, N.expr, 4)], ids=str)
def test_reshaping_there_and_back_leaves_no_division(shape):
    index = tuple(sym.axis(f"i{i}", size).expr for i, size in enumerate(shape))
    assert sym.unflatten(sym.flatten(index, shape), shape) == index
    offset = sym.axis("offset", sym.product(shape)).expr
    assert sym.recombine(sym.flatten(sym.unflatten(offset, shape), shape)) == offset


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_extremes_keeps_its_value_and_is_decided_exactly(seed):
    rng, t = random.Random(seed), np.arange(-60, 61)
    # Each expression with its values, which are enough to see every corner.
    known = [(Symbol("t", -60, 60).expr, t)]
    for _ in range(8):
        (a, first), (b, second) = known[-1], rng.choice([*known, (0, 0)])
        scale, shift = rng.choice([-2, -1, 1, 1, 3]), rng.randint(-9, 9)
        ours, theirs = rng.choice([(sym.minimum, np.minimum), (sym.maximum, np.maximum), (operator.add, np.add)])
        x, values = ours(a, b * scale + shift), theirs(first, second * scale + shift)
        assert np.all(sym.evaluate(x, {"t": t}) == values), x
        assert sym.nonnegative(x - int(values.min())) and not sym.nonnegative(x - int(values.min()) - 1), x
        assert sym.never(x, -a) == (not np.any((values >= 0) & (first <= 0))), (x, a)
        known.append((x, values))


def test_equal_expressions_are_one_object_that_dies_with_its_last_user():
    def make():
        n = sym.Symbol("only here", 1, 9)
        return sym.Expr({(sym.Call("max", 3, 4),): 2, (n,): -1, (): 5}), n

    x, n = make()
    assert x is make()[0] is copy.deepcopy(x) is pickle.loads(pickle.dumps(x))
    assert x != sym.Expr({**x.terms, (n,): -2})  # Python hashes -1 and -2 alike
    watched = [weakref.ref(x), weakref.ref(n)]
    del x, n
    gc.collect()
    assert [alive() for alive in watched] == [None, None]


def test_threads_that_race_get_the_same_expression():
    def make(_):
        start.wait()
        return [sym.symbol(f"raced {n}") * 3 + 1 for n in range(2000)]

    start, usual = threading.Barrier(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(make, range(4))
    finally:
        sys.setswitchinterval(usual)
    assert all(each == first for each in others)
