"""Kernels built, compiled, linked and run."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_harness import AVX2, AVX512, apply, load, map_kernel

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F16, F32, F64, I8, I32, I64, U8, U32, U64
from graphkiln.kernel import Builder, Reg, fma, maths, maximum, minimum
from graphkiln.llvm import build_image, listings

# Control flow


@pytest.mark.parametrize("step", [1, 3])
def test_range_with_run_time_limits(step):
    k = Builder("total")
    start, stop, total = k.parameter(I64), k.parameter(I64), k.variable(0)
    for i in k.range(start, stop, step):
        total.value += k.value(i * i + i // 2)
    k.leave(total.value)
    run = load(k)
    for limits in [(0, 0), (0, 1), (2, 11), (-7, 5), (5, -7)]:
        assert run(*limits) == sum(i * i + i // 2 for i in range(*limits, step))


@pytest.mark.parametrize("limits", [(0, 0, 1), (3, 4, 1), (2, 5, 8), (1, 10, 3), (1, 11, 3), (-4, 4, 2)])
def test_range_with_constant_limits(limits):
    k = Builder("total")
    total = k.variable(0)
    for i in k.range(*limits):
        total.value += k.value(i % 4 + 100)
    k.leave(total.value)
    assert load(k)() == sum(i % 4 + 100 for i in range(*limits))


def test_a_division_stays_behind_its_guard_when_a_loop_does_not_change_it():
    k = Builder("guarded")
    a, b, total = k.parameter(I64), k.parameter(I64), k.variable(0)
    for i in k.range(3):
        with k.when(b != 0):
            total.value += a // b + a * 7 + i
    k.leave(total.value + a * 7)
    run = load(k)
    assert [run(10, 0), run(10, 5)] == [70, 3 * 72 + 3 + 70]


@pytest.mark.parametrize("divisor", [1, 3, 49, 2**31 + 1, 2**51 - 1, 2**62 + 3])
def test_vectors_of_indices_divide_exactly_at_any_size(divisor):
    k, index = Builder("divide"), sym.Symbol("i", None)
    x, out, by = k.pointer(I64), k.pointer(I64), k.index(k.parameter(I64))
    for row, formula in enumerate([index.expr // by, index.expr % by, index.expr // 8, index.expr % 8]):
        out.store(4 * row, k.compute(formula, {index: x.load(0, 4)}))
    run, got = load(k), np.zeros((4, 4), np.int64)
    for size in (0, 49, 2**49, 2**50 - 2, 2**53 + 1, 2**62):
        near = size // divisor * divisor
        values = np.array([near - 1, near, -near - 1, -size], np.int64)
        run(values, got, divisor)
        np.testing.assert_array_equal(got, [*np.divmod(values, divisor), *np.divmod(values, 8)])


def test_inner_loop_bounded_by_the_outer_index():
    k = Builder("triangle")
    counts, n = k.pointer(I32), k.index(k.parameter(I64))
    for i in k.range(n):
        for j in k.range(i + 1):
            counts[i * n + j] += 1
    got = np.zeros((5, 5), np.int32)
    load(k)(got, 5)
    np.testing.assert_array_equal(got, np.tri(5))


def test_variables_branches_and_break():
    k = Builder("collatz")
    n, steps = k.variable(k.parameter(I64)), k.variable(0)
    with k.loop():
        k.break_if(n.value == 1)
        with k.when(n.value % 2 == 0):
            n.value //= 2
        with k.otherwise():
            n.value = 3 * n.value + 1
        steps.value += 1
    k.leave(steps.value)
    assert list(map(load(k), [1, 6, 27])) == [0, 8, 111]


def test_a_result_from_inside_a_branch_is_not_reused_after_it():
    k = Builder("square")
    out, x = k.pointer(I64), k.parameter(I64)
    with k.when(x > 0):
        out[0] = x * x
    k.leave(x * x)
    got = np.zeros(1, np.int64)
    assert load(k)(got, -3) == 9 and got[0] == 0


def test_a_register_is_not_a_python_condition():
    with pytest.raises(TypeError, match="unknown until run time"):
        bool(Builder("f").parameter(I64) > 0)


def test_calls_direct_and_through_an_address():
    k = Builder("append")
    cell, digit = k.pointer(I64), k.parameter(I64)
    cell[0] = cell[0] * 10 + digit
    k.leave(digit + 1)
    append = k.finish()
    k = Builder("caller")
    cell = k.pointer(I64)
    k.leave(k.call(k.address_of(append).bitcast(I64), cell, k.call(append, cell, 4)))
    got = np.zeros(1, np.int64)
    assert load(k)(got) == 6 and got[0] == 45


def test_symbolic_division_floors():
    k = Builder("divide")
    out, a, b = k.pointer(I64), k.index(k.parameter(I64), None), k.index(k.parameter(I64))
    for i, x in enumerate([a // b, a % b, sym.minimum(a, b), sym.maximum(a, b)]):
        out[i] = x
    run, got = load(k), np.zeros(4, np.int64)
    for x, y in [(7, 2), (-7, 2), (-6, 3), (5, 0)]:
        run(got, x, y)
        assert got.tolist() == [*divmod(x, y or 1), min(x, y), max(x, y)]


# Memory and vectors


@pytest.mark.parametrize("dtype", [F32, F64, I8])
@pytest.mark.parametrize("fixed", [None, 19])
def test_tiles_leave_the_rest_alone(dtype, fixed):
    k = Builder("axpy", checked=True)
    x, y, n = k.pointer(dtype), k.pointer(dtype), k.index(k.parameter(I64))
    x, y = x.within(n), y.within(n)
    for start, count in k.tiles(fixed or n, 8):
        y.store(start, fma(2, x.load(start, 8, count), y.load(start, 8, count)), count)
    run, source = load(k), np.arange(32, dtype=dtype.numpy)
    for size in [fixed] if fixed else range(18):
        got = np.ones_like(source)
        assert run(source, got, size) == 0
        np.testing.assert_array_equal(got, np.where(source < size, 2 * source + 1, 1))


def test_masked_lanes_load_as_zero():
    k = Builder("head")
    x, out, count = k.pointer(F32), k.pointer(F32), k.parameter(I64)
    out.store(0, x.load(0, 8, count))
    got = np.ones(8, np.float32)
    load(k)(np.full(8, 5, np.float32), got, 3)
    assert got.tolist() == [5, 5, 5, 0, 0, 0, 0, 0]


def test_gather_and_scatter():
    k = Builder("permute")
    x, order, gathered, scattered = k.pointer(F32), k.pointer(I32), k.pointer(F32), k.pointer(F32)
    gathered.store(0, x[order.load(0, 8)])
    scattered.store(order.load(0, 8), x.load(0, 8), 7)
    source, picks = np.arange(1, 9, dtype=np.float32), np.array([3, 0, 7, 1, 6, 2, 5, 4], np.int32)
    got = np.zeros((2, 8), np.float32)
    load(k)(source, picks, *got)
    np.testing.assert_array_equal(got[0], source[picks])
    np.testing.assert_array_equal(got[1][picks], [*source[:7], 0])


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_transpose_through_a_local_array(size):
    k = Builder("transpose")
    x, local = k.pointer(F32), k.local(F32, size * size)
    for i, row in enumerate(k.transpose([x.load(i * size, size) for i in range(size)])):
        local.store(i * size, row)
    for i in k.range(size):
        x.store(i * size, local.load(i * size, size))
    source = np.arange(size * size, dtype=np.float32).reshape(size, size)
    load(k)(got := source.copy())
    np.testing.assert_array_equal(got, source.T)


@pytest.mark.parametrize("lanes", [1, 2, 8, 16])
def test_fold(lanes):
    k = Builder("fold")
    x = k.pointer(I32)
    vector = x.load(0, lanes)
    x.store(0, k.vector([k.fold(Reg.__add__, vector), k.fold(maximum, vector), k.lane(vector, lanes - 1)]))
    source = np.random.default_rng(0).integers(-99, 99, 16, np.int32)
    load(k)(got := source.copy())
    assert got[:3].tolist() == [source[:lanes].sum(), source[:lanes].max(), source[lanes - 1]]


def test_atomics_lose_no_update():
    k = Builder("count")
    cells, n = k.pointer(I64), k.parameter(I64)
    for _ in k.range(n):
        cells.atomic_add(0, 1)
        with k.loop():
            seen = cells.atomic_load(1)
            k.break_if(cells.compare_exchange(1, seen, seen + 2))
            k.pause()
    run, got = load(k), np.zeros(2, np.int64)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [got, got], [200_000, 200_000]))
    assert got.tolist() == [400_000, 800_000]


def test_results_of_atomics():
    k = Builder("atomics")
    cells = k.pointer(I64)
    cells.atomic_store(0, 5, fence=True)
    cells.atomic_store(1, cells.atomic_add(0, 2))
    k.leave(cells.compare_exchange(0, 5, 9).to(I64))
    got = np.zeros(2, np.int64)
    assert load(k)(got) == 0 and got.tolist() == [7, 5]


@pytest.mark.parametrize(
    ("access", "last"),
    [
        (lambda k, x, i: x[i], 9),
        (lambda k, x, i: x.store(i, 1), 9),
        (lambda k, x, i: x.load(i, 8), 2),
        (lambda k, x, i: x.store(i, k.constant(1, F32, 8), 3), 7),
        (lambda k, x, i: x[k.iota(4, I64) * 2 + i], 3),
        (lambda k, x, i: x.store(k.iota(4, I64) * 2 + i, 1, 2), 7),
    ],
    ids=["load", "store", "vector", "masked", "gather", "masked scatter"],
)
def test_checked_mode_stops_at_the_bounds(access, last):
    k = Builder("access", checked=True)
    access(k, (k.pointer(F32) + 8).within(10), k.parameter(I64))
    run, memory = load(k), np.zeros(32, np.float32)
    assert [run(memory, i) for i in (-1, last + 1)] == [1, 1]
    assert not memory[:8].any() and not memory[18:].any()
    assert [run(memory, i) for i in (0, last)] == [0, 0]
    assert k.finish().failures == ("memory access out of bounds",)


# Arithmetic and conversions


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64, np.float32])
def test_comparisons_follow_the_type(dtype):
    values = np.array([0, 1, 100, -1, -100]).astype(dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    for compare in (operator.lt, operator.ge, operator.ne):
        np.testing.assert_array_equal(apply(compare, a, b), compare(a, b))


@pytest.mark.parametrize(("function", "reference"), [(maximum, np.maximum), (minimum, np.minimum)])
def test_extremes_keep_nan(function, reference):
    a, b = np.array([[1, np.nan, 3, -np.inf], [2, 0, np.nan, 5]], np.float32)
    np.testing.assert_array_equal(apply(function, a, b), reference(a, b))
    np.testing.assert_array_equal(apply(lambda x: function(x, 2), a), reference(a, 2))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("dtype", [I8, U8, I32, U32, I64, U64])
def test_floats_saturate_into_integers(dtype, lanes):
    x = np.array([0.9, -0.9, 2.7, -2.7, 300, -300, 2**31, 2**63, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)
    expected = [int(min(max(value, dtype.lowest), dtype.highest)) for value in x[:-1].tolist()]
    assert apply(lambda x: x.to(dtype), x, lanes=lanes).tolist() == [*expected, 0]


@pytest.mark.parametrize("source", [BOOL, I8, U8, I64, U64])
@pytest.mark.parametrize("target", [BOOL, U8, I32, F32, F16])
def test_integers_convert_as_in_numpy(source, target):
    x = np.array([0, 1, -1, 127, 128, 256, -300, 2**40 + 1]).astype(source.numpy)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(apply(lambda x: x.to(target), x), x.astype(target.numpy))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("wide", [F32, F64])
def test_float16_rounds_once(wide, lanes):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(wide.numpy)
        ties = (exact[:-1] + exact[1:]) / 2
        x = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), exact * 3])
        expected = x.astype(np.float16).astype(wide.numpy)
    np.testing.assert_array_equal(apply(lambda x: x.to(wide), halves, lanes=lanes), exact)
    np.testing.assert_array_equal(apply(lambda x: x.to(F16), x, lanes=lanes).astype(wide.numpy), expected)


# Code generation


def test_the_linker_refuses_an_outside_symbol():
    # No instruction takes the remainder of floats, so LLVM calls the C library.
    k, _ = map_kernel(operator.mod, [F32, F32], 1)
    with pytest.raises(AssertionError, match="outside symbol fmodf"):
        build_image([k.finish()], AVX2)


def test_avx512_uses_its_wide_registers_and_masks():
    k = Builder("gelu")
    x, n = k.pointer(F32), k.index(k.parameter(I64))
    for start, count in k.tiles(n, 16):
        x.store(start, maths.gelu(x.load(start, 16, count)), count)
    wide = listings([k.finish()], AVX512).assembly
    assert "zmm" in wide and "{%k" in wide
    assert "zmm" not in listings([k.finish()], AVX2).assembly
    assert list(build_image([k.finish()], AVX512).entries) == ["gelu"]
