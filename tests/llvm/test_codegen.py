"""Kernels are compiled apart, on threads, and kept."""

import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from small_models import floats

import graphkiln as gk
from graphkiln.llvm import codegen
from graphkiln.runtime.platform.store import open_store

X = floats(3, 5)


def right(name="y", **options):
    """The bytes of a model of several kernels, which must give the right result."""
    g = gk.Graph()
    x = g.input("x", "float32", X.shape)
    g.output(name, np.sort(np.tanh(x) @ floats(5, 7)))
    model = gk.compile(g, **options)
    np.testing.assert_allclose(model.run([X])[name], np.sort(np.tanh(X) @ floats(5, 7)), atol=1e-5)
    return pickle.dumps(model)


@pytest.fixture
def compilers(monkeypatch):
    """The thread of each call of LLVM, in a process that keeps no object in memory and has three cores."""
    threads, real = [], codegen.compile_object
    monkeypatch.setattr(codegen, "compile_object", lambda *x: threads.append(threading.current_thread()) or real(*x))
    monkeypatch.setattr(codegen, "_in_memory", type(codegen._in_memory)())
    monkeypatch.setattr(codegen, "_MOST_IN_MEMORY", 0)
    monkeypatch.setattr(codegen, "default_threads", lambda: 3)
    return threads


def test_models_share_objects_and_a_damaged_one_is_compiled_again(compilers, tmp_path):
    expected = right("other", cache=False)
    right(cache=tmp_path)
    compilers.clear()
    assert right("other", cache=tmp_path) == expected and not compilers

    first, second, third, *_ = sorted(tmp_path.glob("kernels/*.o"))
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes().replace(b"ELF", b"ELG"))
    third.write_bytes(b"")
    for _ in range(2):
        for model in tmp_path.glob("*.kiln"):
            model.unlink()
        assert right("other", cache=tmp_path) == expected and len(compilers) == 3


def test_the_bytes_are_the_same_with_threads_and_without(compilers, monkeypatch):
    expected = right(cache=False)
    assert 1 <= len(set(compilers)) <= 3 and not any(thread.is_alive() for thread in compilers)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    for owner, name, value in ((threading.Thread, "start", refuse), (codegen, "default_threads", lambda: 1)):
        compilers.clear()
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert right(cache=False) == expected and set(compilers) == {threading.current_thread()}


def test_the_folder_keeps_to_its_size(tmp_path):
    store, names = open_store(tmp_path, 20 * 4096), [f"{n:064x}.o" for n in range(100)]
    for name in names:
        store.write(name, name.encode())
        assert len(list(tmp_path.glob("*.o"))) <= 20
    assert len(list(tmp_path.glob("*.o"))) >= 18 and store.read(names[0]) is None


SCRIPT = """
import atexit, multiprocessing, os, signal, numpy as np, graphkiln as gk

def work(size, progress=None):
    g = gk.Graph()
    g.output("y", np.tanh(g.input("x", "float32", (size,))) @ np.ones((size, 3), np.float32))
    y = gk.compile(g, cache=False, progress=progress).run([np.zeros(size, np.float32)])["y"]
    os.write(1, b"wrong " if y.any() else b"right ")

def fork(stage, *_):
    if stage == "plan memory":
        os.waitpid(child, 0) if (child := os.fork()) else signal.alarm(100)

parent = os.getpid()
work(3, fork)
if os.getpid() != parent:
    os._exit(0)
(daemon := multiprocessing.get_context("fork").Process(target=work, args=(4,), daemon=True)).start()
daemon.join()
atexit.register(work, 5)
work(6, lambda stage, *_: stage == "generate code" and signal.raise_signal(signal.SIGINT))
"""


def test_a_script_compiles_across_a_fork_in_a_daemon_after_ctrl_c_and_at_exit(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["right"] * 4, done.stderr
    assert done.returncode in (-signal.SIGINT, 1) and done.stderr.strip().endswith("KeyboardInterrupt")
