"""However a step is interrupted, its variables are those before it or those after it."""

import contextlib
import itertools
import os
import pickle
import signal
import threading
import time
from functools import cache

import numpy as np
import pytest
from oracle import graph_of, normal
from stateful_models import assert_same, batch, regression

import graphkiln as gk
from graphkiln import ops
from graphkiln.ops.control.variables import State

X = normal(3000, 256)
NAMES = [f"count{n}" for n in range(12)]


@cache
def counters(streams=1):
    """Each counter follows a long kernel, and half of them come after the output."""
    state = State()

    def step(x):
        for number, name in enumerate(NAMES):
            x = ops.tanh(ops.matmul(x, ops.constant(normal(256, 256, seed=number))))
            total = ops.reduce("max", abs(x), keepdims=False)
            state[name] = state.declare(name, np.zeros((), np.float32)) + ops.ceil(total)
            if number == 5:
                output = total
        return output

    return gk.compile(state.close(graph_of(step, [X[:1]], [("n", 256)])), streams=streams)


def count(variables):
    (number,) = {float(variables[name]) for name in NAMES}
    return number


def duration(executor, x):
    began = time.monotonic()
    executor.run([x])
    executor.reset()
    return time.monotonic() - began


@contextlib.contextmanager
def handling(handler):
    usual = signal.signal(signal.SIGUSR1, lambda *_: handler())
    yield
    signal.signal(signal.SIGUSR1, usual)


@pytest.mark.parametrize("streams", [1, 2])
def test_a_step_that_times_out_or_is_cancelled_changes_nothing(streams):
    with gk.Executor(counters(streams), threads=2) as executor:
        seconds, made = duration(executor, X), 0
        for share in np.linspace(0, 1.2, 8):
            with contextlib.suppress(gk.RunTimeoutError):
                executor.run([X], timeout=seconds * share)
                made += 1
            future = executor.submit([X])
            time.sleep(seconds * share)
            made += not future.cancel()
            executor.stream.synchronize()
            assert count(executor.variables) == made == executor.runs - 1
        assert made < 16


def test_a_handler_sees_and_leaves_whole_steps(tmp_path):
    def handler():
        executor.save_checkpoint(tmp_path / "state.safetensors")
        raise KeyboardInterrupt

    x = np.tile(X, (6, 1))
    with gk.Executor(counters()) as executor, gk.Executor(counters()) as other, handling(handler):
        seconds = duration(executor, x)
        for share in (0.3, 0.6, 0.9):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(seconds * share, os.kill, (os.getpid(), signal.SIGUSR1)).start()
                while True:
                    executor.run([x])
            other.load_checkpoint(tmp_path / "state.safetensors")
            assert count(other.variables) == count(executor.variables)


def test_a_handler_during_fit_waits_for_one_step():
    seen = []

    def data():
        for number in itertools.count():
            if number == 10:
                os.kill(os.getpid(), signal.SIGUSR1)
            if seen:
                return
            yield [X]

    with gk.Executor(counters()) as executor, handling(lambda: seen.append(count(executor.variables))):
        losses = executor.fit(data(), iterations_per_loop=1000, steps=1000)
        assert seen[0] <= len(losses) == count(executor.variables) < 500


def test_a_subscriber_that_raises_undoes_the_step_and_its_changes_wait():
    class Meddler(gk.Subscriber):
        def on_kernel_end(self, event):
            assert_same(executor.variables, before)
            if event.step == last:
                executor.assign({"optimizer.lr": 0.5})
                raise ZeroDivisionError

    with gk.Executor(regression(8), subscribers=[profiler := gk.Profiler()]) as executor:
        executor.run(batch(0))
        before, last = dict(executor.variables), len(profiler.kernels()) - 1
        executor.subscribe(Meddler())
        with pytest.raises(ZeroDivisionError):
            executor.run(batch(1))
        assert_same(executor.variables, before | {"optimizer.lr": np.float32(0.5)})


def test_a_failure_that_no_output_depends_on_changes_nothing():
    state = State()

    def step(x, index):
        state["a"] = state.declare("a", np.zeros(4, np.float32)) + x
        state["b"] = ops.take(ops.sort(state["a"], 0)[0], index, 0) + state.declare("b", np.zeros(1, np.float32))
        return x * 2

    model = gk.compile(state.close(graph_of(step, [x := np.ones(4, np.float32), np.array([0])])))
    with gk.Executor(model) as executor:
        with pytest.raises(gk.RunError, match="out of range"):
            executor.run([x, [4]])
        assert not any(value.any() for value in executor.variables.values())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_never_gets_part_of_a_step():
    with gk.Executor(counters(), threads=1) as executor:
        seconds, codes = duration(executor, X), []
        for share in (0.2, 0.7, 0.9):
            future = executor.submit([X])
            time.sleep(seconds * share)
            if not (child := os.fork()):
                code = 1
                try:
                    try:
                        count(executor.variables)
                    except gk.RunError:
                        executor.reset()
                    code = int(count(executor.variables) not in range(4))
                finally:
                    os._exit(code)
            codes.append(os.waitpid(child, 0)[1])
            future.result()
        assert codes == [0, 0, 0]


def test_a_model_is_saved_as_its_runs_have_left_it(tmp_path):
    regression(8).save(path := tmp_path / "step.kiln")
    for _ in range(2):
        model = gk.load(path)
        model.run(batch(0))
        model.save(path)
    with gk.Executor(regression(8)) as executor:
        executor.fit([batch(0)] * 2)
        for copy in (gk.load(path), pickle.loads(pickle.dumps(model))):
            assert_same(gk.Executor(copy).variables, executor.variables)
