"""Calls of the public functions that go wrong in the usual ways."""

import os

import numpy as np
import pytest
from small_models import compiled, dense, floats, pair

import graphkiln as gk

MISSPELT = {
    "threads": lambda: gk.Executor(compiled(dense), thread=1),
    "timeout": lambda: gk.Executor(compiled(dense), 1).run([floats(1, 8)], time_out=1),
    "stream": lambda: gk.Executor(compiled(dense), 1).submit([floats(1, 8)], steam=None),
    "weight_folder": lambda: gk.load("absent.kiln", weights_folder="."),
    "shapes": lambda: gk.check(dense(), shape={}),
    "precision": lambda: gk.jit(precison="bf16"),
    "cache_size": lambda: gk.jit(abs, cachesize=1),
    "max_grad_norm": lambda: gk.compile_training(None, None, None, None, max_norm=1),
    "capacity": lambda: gk.plan_buffers([], capasity=1),
    "format": lambda: gk.ImageInput(fromat="rgb"),
    "tile": lambda: gk.Schedule("group", [], tiles="a"),
    "domain": lambda: gk.register_op("onnx", "Odd", domian="my"),
    "dtype": lambda: gk.Graph().input("x", type="float32", shape=[]),
}


@pytest.mark.parametrize("meant", MISSPELT)
def test_a_misspelt_keyword_suggests_the_nearest(meant):
    with pytest.raises(gk.OptionError, match=f"Did you mean '{meant}'") as caught:
        MISSPELT[meant]()
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gk.Session(1),
        lambda: gk.Executor(),
        lambda: compiled(dense).run([floats(1, 8)], threads=1),
        lambda: compiled(dense).save(3),
        lambda: gk.compile(dense(), fuse="no"),
        lambda: gk.compile(dense(), shapes=np.array([1, 8])),
        lambda: gk.Event().wait("1"),
        lambda: gk.CachingAllocator("4"),
        lambda: gk.jit(abs, static=0),
        lambda: gk.Schedule.from_json({}),
    ],
)
def test_wrong_arguments_are_refused(call):
    with pytest.raises(gk.OptionError):
        call()


def test_a_type_error_from_within_is_left_alone():
    def batches():
        raise TypeError("the user's own")
        yield

    with pytest.raises(TypeError, match="own") as caught:
        gk.plan_buffers(batches())
    assert not isinstance(caught.value, gk.KilnError)


def test_arrays_in_options_may_lie_in_any_way():
    b = np.frombuffer(b"." + np.arange(6, dtype=">f4").tobytes(), ">f4", offset=1)[::2]
    model = gk.compile(pair(), constants={"b": b}, shapes={"a": np.array([3])}, streams=np.int64(1))
    assert model.run([[1, 1, 1]])["total"].tolist() == [1, 3, 5]
    with pytest.raises(gk.OptionError, match=r"astype\(np.float32\)"):
        gk.compile(pair(), constants={"b": np.ones(3)})


def test_a_checkpoint_in_a_folder_whose_name_is_not_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    with gk.Executor(compiled(dense), 1) as executor:
        executor.save_checkpoint(folder / "state")
        executor.load_checkpoint(folder / "state")
    assert [x.name for x in folder.iterdir()] == ["state"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    (tmp_path / "m.onnx").write_bytes(dense().SerializeToString())
    (tmp_path / "b.csv").write_text("id,lower,upper,size\na,0,1,8\n")
    assert gk.check("~/m.onnx").supported
    gk.compile("~/m.onnx").save("~/m.kiln", "~/weights")
    with gk.Executor(
        gk.load("~/m.kiln", weight_folder="~/weights"), subscribers=[gk.TensorDumper("~/dump")]
    ) as executor:
        executor.run([floats(1, 8)])
        executor.save_checkpoint("~/state")
        executor.load_checkpoint("~/state")
    gk.plan_buffers("~/b.csv").write_csv("~/plan.csv")
    assert {x.name for x in tmp_path.iterdir()} >= {"m.kiln", "weights", "dump", "state", "plan.csv"}
