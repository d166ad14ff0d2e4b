import gc

import numpy as np
import pytest
from small_models import compiled, floats, pair, parse

import graphkiln as gk

# Outputs from malloc, from recycled blocks, and from huge pages.
SIZES = [5, 50_000, 600_000]


@pytest.fixture
def executor():
    with gk.Executor(compiled(pair), threads=2) as executor:
        yield executor


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[1::2], lambda x: x.reshape(1, -1).T.view(np.int32), memoryview, np.from_dlpack],
    ids=["whole", "slice", "view of a view", "buffer", "dlpack"],
)
def test_later_runs_never_change_a_result(executor, size, keep):
    a = floats(size)
    kept = [keep(executor.run([a, np.full_like(a, step)])["total"]) for step in range(6)]
    for step, result in enumerate(kept):
        np.testing.assert_array_equal(result, keep(a + step))


@pytest.mark.parametrize("size", SIZES)
def test_a_result_can_be_the_next_input(executor, size):
    ones, state = np.ones(size, np.float32), np.zeros(size, np.float32)
    for step in range(5):
        state, gap = executor.run([state, ones]).values()
        assert (state == step + 1).all() and (gap == step - 1).all()


@pytest.mark.parametrize("size", SIZES)
def test_results_outlive_their_executor(size):
    a = floats(size)
    with gk.Executor(compiled(pair)) as executor:
        total = executor.run([a, a])["total"]
    del executor
    gc.collect()
    total += 1
    np.testing.assert_array_equal(total, a + a + 1)


def test_outputs_that_repeat_an_input_a_weight_or_each_other_are_copies():
    text = """echo (float[3] x) => (float[3] same, float[3] weight, float[3] first, float[3] second) {
        same = Identity(x) weight = Identity(w) first = Add(x, w) second = Identity(first)
    }"""
    x, w = floats(3), floats(3, seed=1)
    model = gk.compile(parse(text, w=w))
    for _ in range(2):
        for result, expected in zip(model.run([x]).values(), (floats(3), w, x + w, x + w), strict=True):
            np.testing.assert_array_equal(result, expected)
            result.fill(np.nan)


def test_out_takes_some_or_all_buffers_by_name_or_by_order(executor):
    a, b = floats(4), floats(4, seed=1)
    for form in (lambda gap: {"gap": gap}, lambda gap: [None, gap], lambda gap: (np.empty_like(a), gap)):
        buffer = np.zeros_like(a)
        results = executor.run([a, b], out=form(buffer))
        assert results["gap"] is buffer
        executor.run([b, b])
        np.testing.assert_array_equal(buffer, a - b)
        np.testing.assert_array_equal(results["total"], a + b)


def test_a_larger_buffer_is_filled_from_its_start(executor):
    buffer = np.full(40, -1, np.float32)
    total = executor.run([[1, 2, 3], [1, 1, 1]], out={"total": buffer})["total"]
    assert total.shape == (3,) and np.shares_memory(total, buffer)
    assert buffer.tolist() == [2, 3, 4] + [-1] * 37


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"totals": floats(4)}, "no output 'totals'. Did you mean 'total'"),
        ([floats(4)], "mapping by name or a list"),
        ({"gap": np.zeros(4)}, "'gap' must be a NumPy array of float32"),
        ({"gap": [0.0] * 4}, "'gap' must be a NumPy array of float32"),
        ({"gap": floats(3)}, "too small"),
        ({"gap": floats(8)[::2]}, "C-contiguous"),
        ({"gap": np.frombuffer(bytes(16), np.float32)}, "writable"),
        ([floats(4)] * 2, "overlaps"),
    ],
)
def test_a_bad_buffer_is_refused(executor, out, message):
    with pytest.raises(gk.InputError, match=message):
        executor.run([floats(4), floats(4)], out=out)


def test_a_buffer_may_not_overlap_an_input(executor):
    memory = floats(6)
    with pytest.raises(gk.InputError, match="overlaps an input"):
        executor.run([memory[:4], floats(4)], out={"gap": memory[2:]})
