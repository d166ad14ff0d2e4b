"""Updates in place under @gk.jit, against NumPy running the same function on its own copy of the arguments."""

import copy

import numpy as np
import pytest
from oracle import normal

import graphkiln as gk


def agree(function, make, jitted=None):
    ours, theirs = make(), make()
    found, expected = (jitted or gk.jit(function, checked=True))(*ours), function(*theirs)
    np.testing.assert_equal([found, ours], [expected, theirs])
    return found, ours


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_other_names_and_the_caller_see_an_update():
    def sgd(params, grads, step):
        for p, g in zip(params, grads):
            p -= 0.5 * g
        step += 1
        return params

    jitted = gk.jit(sgd)
    for step in (np.int64(3), np.array(3)):
        found, given = agree(sgd, lambda s=step: ([counting(2), counting(2, 2)], [np.ones(2)] * 2, s.copy()), jitted)
        assert found[0] is given[0][0]


def test_a_function_need_not_return_anything():
    def clear(x):
        x.fill(0)

    agree(clear, lambda: [counting(3)])
    assert [y.name for y in gk.jit(clear).model(counting(3)).outputs] == ["x.updated"]


def test_assignments():
    def f(x, ids, row):
        results = []
        mask, known = x[:, :, 0] > 7, np.array([True, False, False, True])
        for key, new in [
            *((..., 1), (1, x[0]), ((0, 1, 2), 2.5), (np.s_[1:], x[:-1]), (np.s_[::-1, None, 1::2], 7), (np.s_[5:], 1)),
            *((ids, x[:1, :1]), (np.s_[:, ids, ids], [1, 2, 3]), (row, -1), ((row, row), x[None, 0, 0]), ([2, 0], 3)),
            *(
                (x > 9, 0),
                (mask, x[0, 0]),
                (np.s_[..., x[0, 0] > 1], 4),
                (np.s_[:, known], x[:, :2]),
                ((x[0] > 0)[:3, 0], 5),
            ),
        ]:
            results.append(y := x.copy())
            y[key] = new
        x[ids] += 1
        x[1:, ::2] *= 2
        x[0, 0, 0] -= 4
        np.add(x[0], 1, out=x[1])
        np.multiply(x, 3, out=x, where=x > 30)
        np.sum(x[:2], 0, out=x[2])
        np.copyto(x[0], x[1, :1], where=known[:, None])
        return results

    agree(f, lambda: (counting(3, 4, 5), np.array([2, 0, 2]), np.int64(-1)))


TAKES = [
    *(lambda x: x.T, lambda x: x[1], lambda x: x[1, 2], lambda x: x[1, 2, ...], lambda x: x[[0, 1]], copy.copy),
    *(lambda x: x.reshape(2, -1), lambda x: x.T.reshape(-1), lambda x: x[:, ::2].reshape(-1), lambda x: x.flatten()),
    *(lambda x: x[:, :4].reshape(2, 2, 2, 2), lambda x: x[:, :4].reshape(-1), lambda x: x[:, ::2].ravel()),
    *(lambda x: x[1:].ravel(), lambda x: x.T.ravel(), lambda x: np.flip(x).reshape(-1)[3:9], lambda x: +x),
    *(lambda x: np.split(x, 2, 1)[1], lambda x: list(x)[2][None].squeeze(), lambda x: np.moveaxis(x[None], 0, 2)),
    *(
        lambda x: x.astype(x.dtype),
        lambda x: x.astype(x.dtype, copy=False),
        lambda x: np.einsum("ii->i", x[:, :4]),
        lambda x: np.tile(x, 1),
    ),
]


@pytest.mark.parametrize("lay_out", [np.ascontiguousarray, np.asfortranarray])
def test_views_share_memory_and_copies_do_not(lay_out):
    def f(arrays):
        taken = [take(x) for take, x in zip(TAKES, arrays)]
        for x, y in zip(arrays, taken):
            y += 100
            x *= 2
        return taken

    agree(f, lambda: [[lay_out(counting(4, 6)) for _ in TAKES]])


def test_arguments_that_overlap():
    def f(a, b):
        a += 1
        b *= 2
        return a + b

    jitted = gk.jit(f)
    for pair in (lambda x: (x, x + 0), lambda x: (x, x), lambda x: (x, x.T), lambda x: (x[1:], x[:-1][::-1])):
        agree(f, lambda pair=pair: pair(counting(3, 3)), jitted)
    x = counting(3, 3)
    with pytest.raises(gk.InputError, match="reads as other elements"):
        jitted(x, x.view(np.int32))
    with pytest.raises(gk.ModelError, match="read-only"):
        jitted(x, np.broadcast_to(np.float32(1), (3, 3)))
    with pytest.raises(gk.InputError, match="also reaches it"):
        gk.jit(lambda a: f(a, a + 0) + x.sum())(x)
    np.testing.assert_array_equal(x, counting(3, 3))


def test_lists_and_dicts_change_too():
    def f(state, log):
        state["w"] = state["w"] * 2
        state["m"] += 1
        log.append(state.pop("old"))

    agree(f, lambda: ({"w": counting(2), "m": counting(3), "old": counting(1)}, [0.5]))


def test_a_reshape_that_may_be_a_copy_is_refused_only_if_that_shows():
    def f(x, again):
        flat = (y := x.T * 2).reshape(-1)
        flat += 1
        return y if again else flat

    agree(f, lambda: (counting(2, 3), False))
    with pytest.raises(gk.UnsupportedError, match=r"\.copy\(\)"):
        gk.jit(f)(counting(2, 3), True)


def test_a_graph_with_symbolic_sizes():
    g = gk.Graph()
    x = g.input("x", "float32", ("n", 4))
    g.output("before", x)
    last = x[-1]
    x[1:, :2] += 1
    x.reshape(-1)[::4] = 0
    g.output("last", g.cond(last[1] > 0, lambda: last * 2, lambda: last))
    with pytest.raises(gk.UnsupportedError, match="from outside it"):
        g.cond(last[0] > 0, lambda: x.fill(0), lambda: x)
    results = gk.compile(g).run([given := counting(3, 4)])
    np.testing.assert_equal(
        [results["before"], given, results["last"]], [counting(3, 4), counting(3, 4), [0, 20, 20, 22]]
    )


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_arrays_with_their_own_arithmetic_are_refused(tmp_path):
    x = normal(2, 2)
    for special in (np.ma.masked_less(x, 0), np.matrix(x)):
        for call in (lambda s: gk.jit(lambda a: a * a)(s), lambda s: gk.jit(lambda a: a * s)(x)):
            with pytest.raises(gk.KilnError, match="computes otherwise"):
                call(special)
    np.save(tmp_path / "x.npy", x)
    np.testing.assert_array_equal(gk.jit(lambda a: a * a)(np.load(tmp_path / "x.npy", mmap_mode="r")), x * x)
