"""Sizes that come from data, cells, and gears."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from oracle import check, graph_of, kinds, normal

import graphkiln as gk
from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32
from graphkiln.runtime.core.executor import workspace_of


def compiled(function, *arrays, **options):
    scope = ops.Scope()
    graph = graph_of(lambda *inputs: function(scope, *inputs), arrays)
    return gk.compile(replace(graph, measures=tuple(scope.measures)), checked=True, **options)


def head(scope, x, count):
    (n,) = scope.measure(count)
    x = ops.narrow(ops.require(ops.exp(x), sym.at_most(n, x.shape[0]), "too many rows"), 0, 0, n)
    scores = ops.softmax(ops.matmul(x, ops.transpose(x, [1, 0])) / 100)
    return scores, ops.mean(x, [1])


@pytest.mark.parametrize("streams", [1, 3])
def test_a_measured_size_reaches_every_kind_of_kernel(streams):
    x = normal(300, 9)
    model = compiled(head, x, np.array(0), streams=streams, borrow_outputs=True)
    assert model.memory.arena_bytes is None
    for n in (3, 0, 300, 17):
        scores, means = model.run([x, n]).values()
        rows = np.exp(x[:n].astype(float))
        weights = np.exp(rows @ rows.T / 100)
        np.testing.assert_allclose(scores, weights / weights.sum(1, keepdims=True), rtol=1e-4)
        np.testing.assert_allclose(means, rows.mean(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(("count", "message"), [(-1, "cannot be -1"), (6, "too many rows"), (1 << 62, "too many rows")])
def test_a_bad_size_is_an_error_and_the_executor_goes_on(count, message):
    executor = gk.Executor(compiled(head, x := normal(5, 9), np.array(0)))
    with pytest.raises(gk.RunError, match=message):
        executor.run([x, count])
    assert executor.run([x, 2])["y0"].shape == (2, 2)


def test_a_size_too_large_to_allocate():
    model = compiled(lambda scope, shape: ops.full(scope.measure(shape), 1.0, F32), np.array([1, 1]))
    for shape, problem in (([1 << 32, 1 << 32], "limit"), ([1 << 40, 1 << 8], "cannot allocate")):
        with pytest.raises(gk.RunError, match=problem):
            model.run([shape])
    np.testing.assert_array_equal(model.run([[2, 3]])["y0"], np.ones((2, 3)))


def test_out_takes_a_result_of_measured_size():
    executor, x = gk.Executor(compiled(head, normal(5, 9), np.array(0))), normal(5, 9)
    room = np.zeros(9, np.float32)
    assert np.shares_memory(executor.run([x, 3], out={"y0": room})["y0"], room)
    with pytest.raises(gk.InputError, match="too small"):
        executor.run([x, 4], out={"y0": room})


def test_a_cell_stacks_the_results_of_a_loop():
    def doublings(scope, x, trips):
        cell = scope.cell()

        def body(trip, position, x, trips):
            return trip + 1 < trips, trip + 1, ops.put(cell, trip * x.nbytes, x, [position]), x * 2

        count, position, _ = ops.loop(trips > 0, body, [ops.lift(0), ops.lift(0), x], [trips])
        return ops.get(cell, 0, F32, (*scope.measure(count), 37), [position])

    model = compiled(doublings, x := normal(37), np.array(0))
    for trips in (3, 0, 40):
        np.testing.assert_array_equal(model.run([x, trips])["y0"], x * 2.0 ** np.arange(trips)[:, None])


def test_a_condition_in_an_arm_binds_only_if_the_arm_runs():
    def function(choice, x):
        return ops.branch(
            choice,
            [lambda x: [ops.reduce("add", ops.reshape(x, [2, 3]), keepdims=False)], lambda x: [ops.lift(0.0)]],
            [x],
        )

    model = gk.compile(graph_of(function, [np.array(0), normal(6)], [(), ("n",)]))
    assert model.run([1, normal(5)])["y0"] == 0
    assert model.run([0, np.ones(6, np.float32)])["y0"] == 6
    with pytest.raises(gk.RunError, match="cannot reshape"):
        model.run([0, normal(5)])


WEIGHTS = normal(40, 40)


def layers():
    graph = "g(float[b,n,40] x)=>(float[b,n,40] y){t=MatMul(x,w) s=Softmax(t) y=MatMul(s,w)}"
    model = onnx.parser.parse_model('<ir_version:8,opset_import:["":17]>' + graph)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return model


def test_gears_share_weights_and_an_arena_and_are_chosen_at_entry(tmp_path):
    options = {"dims": {"b": (1, 4), "n": (1, 64)}}
    plain = gk.compile(layers(), **options)
    gk.compile(layers(), gears=[{"n": 8}, {"n": 8, "b": 1}, {"n": 64}], **options).save(tmp_path / "m.kiln")
    executor = gk.Executor(model := gk.load(tmp_path / "m.kiln"))
    assert (model.memory.weight_bytes, model.memory.arena_bytes) == (
        plain.memory.weight_bytes,
        plain.memory.arena_bytes,
    )
    for shape, gears in [((1, 8), 2), ((3, 8), 1), ((2, 9), 0), ((4, 64), 1)]:
        weights = np.exp((x := normal(*shape, 40)).astype(float) @ WEIGHTS)
        np.testing.assert_allclose(
            executor.run([x])["y"], weights / weights.sum(-1, keepdims=True) @ WEIGHTS, atol=1e-4
        )
        assert len(workspace_of(executor).loaded.variant.gears) == gears
    assert len(workspace_of(executor).arenas()) == 1
    with pytest.raises(gk.InputError, match="n is 65 in input 'x'"):
        executor.run([normal(1, 65, 40)])


@pytest.mark.parametrize(
    ("gears", "message"), [([{"m": 3}], "not a free symbol"), ([{"n": 65}], "from 1 to 64"), ({"n": 3}, "takes a list")]
)
def test_bad_gears(gears, message):
    with pytest.raises(gk.OptionError, match=message):
        gk.compile(layers(), dims={"n": (1, 64)}, gears=gears)


def test_a_size_may_have_the_name_of_one_of_the_compilers_own():
    g, x = gk.Graph(), normal(5, 7)
    given = g.input("x", "float32", ("x.span", "x.stride0"))
    g.output("y", g.softmax(given.T) @ given)
    weights = np.exp(x.T)
    (y,) = gk.compile(g, strided=["x"], checked=True).run([x]).values()
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ x, atol=1e-5)


def test_a_skip_connection_keeps_its_channels_last_and_still_broadcasts():
    weights = ops.constant(normal(8, 1, 1, 8))

    def layer(x, stride):
        return ops.move_axis(ops.conv(ops.move_axis(x, 1, -1), weights, [ops.Window(1, stride)] * 2), -1, 1)

    def function(x):
        near = far = ops.maximum(layer(x, 1), 0.0)
        for _ in range(5):
            far = layer(far, 2)
        for axis in (2, 3):
            far = ops.along(far, axis, 32 * far.shape[axis], lambda i: i // 32)
        return layer(near + far, 1)

    feeds = [[normal(1, 8, height, width)] for height, width in ((32, 64), (1, 32), (64, 1), (1, 1))]
    model = check(function, *feeds[0], also=feeds[1:], shapes=[(1, 8, "h", "w")])
    # Only the input and the output change their layout.
    assert sum("copy" in kind for kind in kinds(model)) <= 2


def test_padding_reads_whole_vectors():
    feeds = [[normal(2, height, width)] for height, width in ((5, 37), (1, 1), (3, 0), (0, 4))]
    widths, shapes = [(0, 0), (1, 1), (1, 2)], [("n", "h", "w")]
    check(lambda x: ops.pad(x, widths), *feeds[0], also=feeds[1:], shapes=shapes)
    width, row = sym.symbol("w"), sym.axis("row", sym.symbol("h")).expr
    column = sym.minimum(sym.maximum(sym.axis("column", width + 2).expr - 1, 0), width - 1)
    assert sym.unflatten(row * width + column, (sym.symbol("h"), width)) == (row, column)
