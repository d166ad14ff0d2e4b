"""NEON code, run under qemu-user against the evaluator."""

import shutil
import subprocess

import numpy as np
import pytest
from emulator import emulate
from oracle import assert_close, graph_of, kinds, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln.base.dtypes import F16, F32, I32
from graphkiln.ops import Window
from graphkiln.ops.primitives.elementwise import elementwise

pytestmark = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64, from qemu-user")
SAME = [Window(3, 1, 1, 1, 1)] * 2


@pytest.fixture
def check(tmp_path):
    def run(function, *arrays, shapes=None, sizes=None, threads=1, **options):
        graph = graph_of(function, arrays, shapes)
        model = gk.compile(graph, target="aarch64", **options)
        results = emulate(model, arrays, tmp_path / "program", threads, sizes)
        for actual, expected in zip(results, ops.evaluate(graph, arrays), strict=True):
            assert_close(actual, np.asarray(expected))
        return model

    return run


@pytest.mark.parametrize(
    ("channels", "outputs", "windows", "groups", "kind"),
    [(5, 19, [Window(3, 2, 1, 1, 1)] * 2, 1, "conv"), (19, 19, SAME, 19, "depthwise"), (67, 73, SAME, 1, "winograd")],
)
def test_convolution(check, channels, outputs, windows, groups, kind):
    weights = ops.constant(normal(outputs, 3, 3, channels // groups))
    model = check(lambda x: ops.maximum(ops.conv(x, weights, windows, groups), 0), normal(2, 13, 18, channels))
    assert kind in " ".join(kinds(model))


def dense(x):
    return ops.softmax(ops.matmul(x, ops.constant(normal(31, 53))) + ops.constant(normal(53)))


@pytest.mark.parametrize("checked", [False, True])
def test_matmul_and_softmax(check, checked):
    check(dense, normal(29, 31), checked=checked)


def test_sizes_given_at_run_time(check):
    check(dense, normal(17, 31), shapes=[("rows", 31)], sizes={"rows": 17})


@pytest.mark.parametrize("queries", [17, 2])
def test_attention(check, queries):
    def attend(q, k, v):
        return ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.25), v)

    assert kinds(check(attend, normal(2, queries, 13), normal(2, 97, 13), normal(2, 97, 7))) == ["attention"]


def test_gather_transpose_and_casts(check):
    def network(x, ids):
        moved = ops.take(x, ids, 0), ops.take(x, ids, 1), ops.transpose(x, [1, 0])
        return *moved, ops.cast(x * 9, I32), ops.cast(ops.cast(x, F16), F32), x > 0

    check(network, normal(21, 23), np.array([3, 0, 20, -1, 7, 7, 11]))


def test_an_index_out_of_range_is_a_status_and_no_crash(tmp_path):
    feed = normal(4, 5), np.array([1 << 40])
    model = gk.compile(graph_of(lambda x, ids: ops.take(x, ids, 0), feed), target="aarch64")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        emulate(model, feed, tmp_path / "program")
    assert failure.value.returncode == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vector_maths(check, dtype):
    x = np.concatenate([normal(200) * 3, [0, np.inf, -np.inf, np.nan, 1e-40]]).astype(dtype)
    names = ("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "sqrt", "floor")
    check(lambda x: [elementwise(name, x) for name in names], x)


@pytest.mark.parametrize("streams", [1, 2])
def test_several_threads(check, streams):
    def branches(x):
        return [ops.softmax(ops.matmul(x, ops.constant(normal(96, n)))) for n in (160, 200)]

    model = check(branches, normal(256, 96), threads=3, streams=streams)
    assert model.description.streams == streams
