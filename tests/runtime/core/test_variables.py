import pickle
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from stateful_models import FIRST, assert_same, batch, holding, regression

import graphkiln as gk


def test_zeros_take_no_room_but_negative_zeros_are_kept(tmp_path):
    first = {
        "plain": np.zeros(1 << 18, np.float32),
        "broadcast": np.broadcast_to(np.float32(0), (512, 512)),
        "empty": np.zeros((0, 3), np.float32),
        "negative": np.broadcast_to(np.float32(-0.0), (3,)),
    }
    holding(first).save(tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < 1 << 16
    assert_same(gk.Executor(gk.load(tmp_path / "model.kiln")).variables, first)


@pytest.mark.parametrize("source", ["compiled", "file", "folder", "bytes"])
def test_reset_starts_again(source, tmp_path):
    model, path = regression(8), tmp_path / "model.kiln"
    if source != "compiled":
        model.save(path, tmp_path / "weights" if source == "folder" else None)
        model = gk.load(path.read_bytes() if source == "bytes" else path)
    with gk.Executor(model) as executor:
        before, losses = executor.variables, [executor.run(batch(n))["y0"] for n in range(3)]
        executor.reset()
        assert_same(executor.variables, before)
        assert_same({name: before[name] for name in FIRST}, FIRST)
        assert [executor.run(batch(n))["y0"] for n in range(3)] == losses


def test_first_values_do_not_stay_resident(tmp_path):
    holding({"w": np.ones(1 << 21, np.float32)}).save(path := tmp_path / "model.kiln")
    model, before = gk.load(path), resident_bytes()
    with gk.Executor(model) as executor:
        assert resident_bytes() - before < 4 << 20 and executor.variables["w"].all()


def resident_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_assign_changes_the_learning_rate():
    with gk.Executor(regression(8)) as executor:
        executor.assign({"optimizer.lr": 0.5, "b": [1] * 20})
        executor.run(batch(0))
        after = executor.variables
    np.testing.assert_allclose(after["b"], 1 - 0.5 * after["optimizer.momentum.b"], rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimiser.lr": 1.0}, "no variable 'optimiser.lr'. Did you mean 'optimizer.lr'"),
        ({"b": np.zeros(20)}, "variable 'b' must be float32, not float64"),
        ({"b": 1.0}, r"'b' must have the shape \[20\], not \[\]"),
        ({"optimizer.lr": 1e60}, "variable 'optimizer.lr' has a value outside"),
        ({"optimizer.lr": None}, "variable 'optimizer.lr' must be float32"),
    ],
)
def test_a_refused_assignment_changes_nothing(values, message):
    with gk.Executor(regression(8)) as executor:
        before = dict(executor.variables)
        with pytest.raises(gk.InputError, match=message):
            executor.assign({"w": np.ones((6, 20), np.float32), **values})
        assert_same(executor.variables, before)


def test_variables_are_a_snapshot_whatever_happens_later():
    session = gk.Session()
    executor, other = (gk.Executor(regression(8), session=session) for _ in range(2))
    changes = (
        lambda: executor.run(batch(0)),
        lambda: other.submit(batch(1)).result(),
        lambda: executor.fit([batch(2), batch(3)], progress=False),
        lambda: other.assign({"b": np.ones(20, np.float32)}),
        executor.reset,
        session.close,
    )
    for change in changes:
        unread, expected = executor.variables, session.variables
        executor.variables["w"].fill(7)
        change()
        assert_same(unread, expected)
        assert_same(pickle.loads(pickle.dumps(unread)), expected)


def test_reading_one_variable_copies_no_other():
    with gk.Executor(holding({"large": np.zeros(1 << 22, np.float32), "small": np.ones(2)})) as executor:
        tracemalloc.start()
        try:
            assert executor.variables["small"].tolist() == [1, 1] and "large" in executor.variables
            executor.run([np.zeros(1, np.float32)])
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()
