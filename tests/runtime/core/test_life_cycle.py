import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving_models import PATIENCE, accumulating, counting, fill, start_endless
from small_models import compiled, dense, dense_reference, floats

import graphkiln as gk


def test_the_description_and_the_count_of_runs():
    with gk.Executor(accumulating()) as executor:
        executor.run(fill(1))
        executor.submit(fill(1)).result(PATIENCE)
        with pytest.raises(gk.InputError):
            executor.run([])
    description = executor.description
    assert executor.runs == 2
    assert (description.inputs, description.streams) == (accumulating().inputs, 1)
    assert description.variables == (gk.TensorSpec("total", np.dtype(np.int64), (4,)),)


@pytest.mark.parametrize("stream", [None, gk.Stream()], ids=["own stream", "caller's stream"])
def test_every_use_after_close_is_refused(stream):
    executor = gk.Executor(accumulating(), stream=stream)
    executor.close()
    executor.close()
    for use in (lambda: executor.run(fill(1)), lambda: executor.submit(fill(1)), lambda: executor.variables):
        with pytest.raises(gk.RunError, match="closed"):
            use()


def test_closing_waits_for_work_in_flight():
    executor, gate = gk.Executor(accumulating()), gk.Event()
    executor.stream.wait(gate)
    futures = [executor.submit(fill(1)) for _ in range(3)]
    threading.Timer(0.05, gate.set).start()
    executor.close()
    assert [future.result(0)["y0"][0] for future in futures] == [1, 3, 7]


def test_closing_does_not_wait_for_cancelled_work():
    executor, gate = gk.Executor(accumulating()), gk.Event()
    executor.stream.wait(gate)
    assert executor.submit(fill(1)).cancel()
    executor.close()
    gate.set()
    assert executor.stream.synchronize(PATIENCE) and executor.runs == 0


def test_a_callback_may_close_the_executor():
    executor = gk.Executor(counting())
    future = start_endless(executor)
    future.add_done_callback(lambda _: executor.close())
    assert future.cancel()
    with pytest.raises(gk.RunError, match="closed"):
        executor.run([1])


def test_leaving_by_ctrl_c_cancels_work_in_flight():
    with pytest.raises(KeyboardInterrupt), gk.Executor(counting()) as executor:
        futures = [start_endless(executor), executor.submit([1])]
        raise KeyboardInterrupt
    assert all(future.cancelled() for future in futures)


def test_an_executor_outlives_its_model(tmp_path):
    compiled(dense).save(tmp_path / "dense.kiln")
    executor = gk.Executor(gk.load(tmp_path / "dense.kiln"))
    gc.collect()
    np.testing.assert_allclose(executor.run([x := floats(3, 8)])["y"], dense_reference(x), atol=1e-5)


def test_python_threads_share_the_default_executor():
    model, inputs = gk.compile(dense()), [floats(batch, 8, seed=batch) for batch in (1, 7, 64, 200)] * 25
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(lambda x: model.run([x]), inputs), strict=True):
            np.testing.assert_allclose(results["y"], dense_reference(x), atol=1e-5)


@pytest.mark.parametrize("name", ["session", "stream", "stream_pool", "allocator"])
def test_an_argument_of_the_wrong_kind_is_refused(name):
    with pytest.raises(gk.OptionError, match=f"{name}= takes"):
        gk.Executor(compiled(dense), **{name: 3})
