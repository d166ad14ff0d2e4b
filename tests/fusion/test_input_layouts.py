"""Views, strided inputs and mapped inputs."""

import tracemalloc

import numpy as np
import pytest
from oracle import both_widths, check, graph_of, normal, steps

import graphkiln as gk
from graphkiln import ops


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def in_records(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


VIEWS = [
    normal(13, 38)[:, ::2],
    normal(13, 19)[::-1, ::-1],
    normal(19, 13).T,
    np.broadcast_to(normal(13, 1), (13, 19)),
    np.broadcast_to(normal(19), (13, 19)),
    unaligned(normal(13, 19)),
    in_records(normal(13, 19)),
]


@pytest.mark.parametrize("strided", [[], ["x0"]])
@pytest.mark.parametrize("shapes", [None, [("n", 19)]])
def test_any_view_gives_the_right_result(strided, shapes):
    def function(x):
        return (
            x,
            ops.softmax(x),
            ops.mean(x, [0]),
            ops.matmul(x, ops.constant(normal(19, 5))),
            ops.take(x, ops.constant([2, 0, 1]), 1),
        )

    check(function, normal(13, 19), shapes=shapes, also=[(view,) for view in VIEWS], strided=strided)


def test_a_strided_input_is_not_copied():
    view = normal(1000, 2000)[::-1, ::2].T
    model = gk.compile(graph_of(lambda x: ops.mean(x, [1]), [view]), strided=["x0"])
    tracemalloc.start()
    result = model.run([view])["y0"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result, view.mean(1, keepdims=True), atol=1e-6)
    assert peak + model.memory.arena_bytes < view.nbytes // 10


@both_widths
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a + b, [(10_007,), (10_007,)]),
        (lambda a, b: a + b, [(67, 1), (67, 131)]),
        (lambda a, b: a + b, [(3,), (67, 3)]),
        (lambda a, b: ops.transpose(a, [1, 0]) + b, [(67, 131), (131, 67)]),
        (lambda a, b: ops.slice(a, 1, None, None, -2) + b, [(9, 38), (19,)]),
        (lambda a, b: ops.softmax(a * b), [(9, 37), (9, 37)]),
        (lambda a, b: ops.mean(a * b, [0]), [(37, 19), (19,)]),
    ],
)
def test_a_mapped_input_is_staged(target, function, shapes):
    model = check(function, *(normal(*shape) for shape in shapes), mapped=["x0"], target=target)
    assert ["staged" in step.strategy for step in steps(model)] == [True]
    assert model.memory.arena_bytes == 0


def test_a_mapped_file(tmp_path):
    np.save(tmp_path / "x.npy", normal(40, 19))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    model = check(lambda x: ops.matmul(x, ops.constant(normal(19, 19))) + x, x, mapped=["x0"])
    with pytest.raises(gk.InputError, match=r"'x0'.*C-contiguous"):
        model.run([x[::-1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strided": ["x"]}, "Did you mean 'x0'"),
        ({"mapped": "x0"}, "list"),
        ({"strided": ["x0"], "mapped": ["x0"]}, "both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gk.OptionError, match=message):
        gk.compile(graph_of(abs, [normal(3)]), **options)
