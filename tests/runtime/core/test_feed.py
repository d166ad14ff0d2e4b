import numpy as np
import pytest
from small_models import TABLE, compiled, dense, floats, lookup, pair, parse

import graphkiln as gk

X = floats(3, 8)


def scalars():
    return parse("scalars (float f, int8 i) => (float ff, int8 ii) { ff = Add(f, f) ii = Add(i, i) }")


def test_a_feed_goes_by_name_or_by_order_and_results_keep_the_models_order():
    a, b = floats(5), floats(5, seed=1)
    for feed in ({"b": b, "a": a}, [a, b], (a, b)):
        results = compiled(pair).run(feed)
        assert list(results) == ["total", "gap"]
        np.testing.assert_array_equal(results["gap"], a - b)


@pytest.mark.parametrize(
    ("build", "feed", "message"),
    [
        (pair, {}, "missing inputs: 'a'.*'b'"),
        (pair, {"a": floats(2)}, r"missing input: 'b' \(float32\[n\]\)"),
        (lookup, {"idz": [1]}, "no input 'idz'. Did you mean 'ids'"),
        (dense, {"x": X, "extra": X}, "no input 'extra'"),
        (pair, [floats(2)], "takes 2 inputs.*has 1"),
        (dense, X, "mapping by name or a list.*not ndarray"),
        (dense, [X.astype(np.float64)], "'x' must be float32, not float64"),
        (dense, [X.astype(np.int32)], "'x' must be float32, not int32"),
        (lookup, [np.ones(2, np.int32)], "'ids' must be int64, not int32"),
        (scalars, [np.float64(1), 1], "'f' must be float32, not float64"),
        (dense, [floats(3, 9)], r"'x' must have the shape \[batch, 8\], not \[3, 9\]"),
        (dense, [floats(8)], r"'x' must have the shape \[batch, 8\], not \[8\]"),
        (pair, [floats(2), floats(3)], "n is 2 in input 'a' but 3 in input 'b'"),
        (lookup, [[1.5]], "'ids' must be int64"),
        (lookup, [[1, 2.0]], "'ids' must be int64"),
        (lookup, [[2**63]], "outside the range of int64"),
        (scalars, [1.0, 128], "outside the range of int8"),
        (scalars, [1e39, 1], "outside the range of float32"),
        (scalars, [None, 1], "'f' must be float32"),
        (pair, [[1.0, None], [1, 2]], "'a' must be float32"),
        (pair, [["1"], [1]], "'a' must be float32"),
        (dense, [[[1.0], [1.0, 2.0]]], "'x' cannot be read as an array"),
    ],
)
def test_a_bad_feed_is_refused(build, feed, message):
    with pytest.raises(gk.InputError, match=message):
        compiled(build).run(feed)


def test_python_numbers_and_lists_are_converted():
    results = compiled(scalars).run({"f": 3, "i": -7})
    assert [(x.dtype, x.shape, x.item()) for x in results.values()] == [(np.float32, (), 6), (np.int8, (), -14)]
    assert compiled(scalars).run([np.float32(0.25), np.int8(1)])["ff"] == 0.5
    assert compiled(pair).run([[1, 2.5], (1, 1)])["total"].tolist() == [2, 3.5]
    np.testing.assert_array_equal(compiled(lookup).run([[9, 0]])["rows"], TABLE[[9, 0]])


@pytest.mark.parametrize(
    "rearrange",
    [
        pytest.param(lambda x: x.astype(x.dtype.newbyteorder()), id="other byte order"),
        pytest.param(np.asfortranarray, id="column-major"),
        pytest.param(lambda x: np.asfortranarray(x.astype(x.dtype.newbyteorder())), id="both"),
        pytest.param(lambda x: np.repeat(x, 2, axis=1)[:, ::2], id="gaps"),
        pytest.param(lambda x: x[::-1], id="reversed"),
        pytest.param(lambda x: np.broadcast_to(x[0], x.shape), id="broadcast"),
        pytest.param(lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape), id="unaligned"),
    ],
)
def test_how_an_array_lies_in_memory_makes_no_difference(rearrange):
    x = rearrange(X)
    plain = np.array(x, np.float32, order="C")
    np.testing.assert_array_equal(compiled(dense).run([x])["y"], compiled(dense).run([plain])["y"])
    np.testing.assert_array_equal(x, plain)


def test_a_mask_is_never_dropped():
    x = np.ma.masked_less(X, 0)
    for item in (x, list(x)):
        with pytest.raises(gk.InputError, match="'x' has masked elements"):
            compiled(dense).run([item])
    np.testing.assert_array_equal(compiled(dense).run([np.ma.array(X)])["y"], compiled(dense).run([X])["y"])
    with gk.Executor(compiled(dense)) as executor, pytest.raises(gk.InputError, match="has a mask"):
        executor.run([X], out=[np.ma.masked_all((3, 300), np.float32)])


def test_empty_inputs_give_empty_outputs():
    assert compiled(dense).run([floats(0, 8)])["y"].shape == (0, 300)
    assert compiled(lookup).run([[]])["rows"].shape == (0, 4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("index", [10, -11, 2**40, -(2**63)])
def test_an_index_out_of_range_fails_that_run_alone(threads, index):
    good = np.arange(50_000) % 20 - 10
    bad = good.copy()
    bad[-7] = index
    with gk.Executor(compiled(lookup), threads=threads) as executor:
        with pytest.raises(gk.RunError, match="range") as caught:
            executor.run([bad])
        assert "embed" in str(caught.value)
        np.testing.assert_array_equal(executor.run([good])["rows"], TABLE[good])
