"""The planner's options, through `gk.compile`."""

from functools import cache

import numpy as np
import pytest
from oracle import steps
from small_models import floats, parse

import graphkiln as gk

X, BYTES = floats(32, 32), 32 * 32 * 4


def chain(rows=32):
    nodes = " ".join(f"[{new}] {new} = MatMul({old}, w)" for old, new in zip("xabcd", "abcdy"))
    return parse(f"chain (float[{rows}, 32] x) => (float[{rows}, 32] y) {{ {nodes} }}", w=floats(32, 32, seed=1) / 6)


def towers():
    nodes = " ".join(f"[wide{n}] a{n} = MatMul(x, u{n}) [narrow{n}] b{n} = MatMul(a{n}, v)" for n in range(3))
    nodes += " [join] c = Concat<axis=0>(b0, b1, b2) y = MatMul(c, w)"
    text = f"towers (float[32, 32] x) => (float[96, 32] y) {{ {nodes} }}"
    return parse(text, v=floats(256, 32), w=floats(32, 32), **{f"u{n}": floats(32, 256, seed=n) for n in range(3)})


@cache
def expected(build):
    return gk.compile(build()).run([X])["y"]


def compiled(build, **options):
    """The model, once it is known to give the same bits as with no options."""
    model = gk.compile(build(), **options)
    np.testing.assert_array_equal(model.run([X.copy()])["y"], expected(build))
    return model


def rows(model):
    return {row.name: row for row in model._package.description.variants[0].buffers}


def test_the_three_figures():
    memory = compiled(chain).memory
    assert (memory.arena_bytes, memory.lower_bound_bytes, memory.without_reuse_bytes) == (
        2 * BYTES,
        2 * BYTES,
        4 * BYTES,
    )


def test_reuse_can_be_turned_off_everywhere_or_for_a_node():
    assert compiled(chain, reuse_memory=False).memory.arena_bytes == 4 * BYTES
    model = compiled(chain, no_reuse=["a"])
    assert model.memory.arena_bytes == 3 * BYTES
    assert "not reused" in rows(model)["a"].note


def test_priority_and_limit_give_up_streams_for_memory():
    fast, small = compiled(towers, streams=3), compiled(towers, streams=3, priority="memory")
    limited = compiled(towers, streams=3, memory_limit=small.memory.arena_bytes)
    assert [len({step.stream for step in steps(model)}) for model in (fast, small, limited)] == [3, 1, 1]
    assert limited.memory.arena_bytes == small.memory.arena_bytes < fast.memory.arena_bytes / 2


def test_a_limit_that_cannot_be_met_names_the_buffers():
    with pytest.raises(gk.KilnError, match=r"8,192 bytes.*allows 8,191.*'a' \(4,096 bytes\), 'b' \(4,096 bytes\)\.$"):
        gk.compile(chain(), memory_limit=2 * BYTES - 1)
    with pytest.raises(gk.KilnError, match=r"'a'.*'b'.*'c'.*'d'"):
        gk.compile(chain(), memory_limit=2 * BYTES, reuse_memory=False)


def test_a_limit_and_a_pin_need_bounds():
    for option in ({"memory_limit": 1 << 20}, {"pins": {"a": 0}}):
        with pytest.raises(gk.KilnError, match="dims="):
            gk.compile(chain("n"), **option)
        assert gk.compile(chain("n"), dims={"n": (1, 64)}, **option).memory.arena_bytes == 4 * BYTES


def test_lent_memory_hosts_temporaries():
    both = compiled(chain, donate=["x"], borrow_outputs=True)
    assert {"input x", "output y"} <= {row.memory for row in rows(both).values()}
    assert both.memory.arena_bytes < 2 * BYTES


@pytest.mark.parametrize(("options", "changed"), [({"borrow_outputs": True}, False), ({"donate": ["x"]}, True)])
def test_only_a_donated_input_is_written(options, changed):
    model, x = gk.compile(chain(), **options), X.copy()
    model.run([x])
    assert (x != X).any() == changed
    x[:], x.flags.writeable = X, False
    np.testing.assert_array_equal(model.run([x])["y"], expected(chain))
    np.testing.assert_array_equal(x, X)


def test_each_pool_has_its_own_arena():
    model = compiled(chain, pools={"fast": ["a", "c"]})
    assert [(pool.name, pool.arena_bytes) for pool in model.memory.pools] == [("main", BYTES), ("fast", BYTES)]
    assert [row.memory for row in rows(model).values()] == ["fast", "main", "fast", "main"]


def test_pins():
    model = compiled(chain, pins={"a": 20_000, "b": 3, "c": 20_000})
    assert [rows(model)[name].offset for name in "abc"] == [20_000, 3, 20_000]


def test_a_concat_that_no_kernel_runs_can_be_named():
    model = compiled(towers, pins={"join": 64}, pools={"fast": ["join"]})
    assert [(rows(model)[f"narrow{n}"].memory, rows(model)[f"narrow{n}"].offset) for n in range(3)] == [
        ("fast", 64 + n * BYTES) for n in range(3)
    ]


def test_a_compiled_file_is_reproducible(tmp_path):
    for name in "ab":
        gk.compile(towers(), streams=2, borrow_outputs=True).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    np.testing.assert_array_equal(gk.load(tmp_path / "a").run([X])["y"], expected(towers))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"streams": bad}, "streams= must be") for bad in (0, 65, 1.5, True, "2", None)),
        ({"priority": "memry"}, "Did you mean 'memory'"),
        ({"priority": None}, "no priority"),
        *(({"memory_limit": bad}, "memory_limit= must be") for bad in (-1, 1e6, "1MB")),
        ({"donate": "x"}, "takes a list"),
        ({"donate": ["y"]}, "donate= names 'y'"),
        ({"borrow_outputs": ["y"]}, "True or False"),
        ({"no_reuse": "a"}, "lists of node names"),
        ({"no_reuse": ["nowhere"]}, "no_reuse= names 'nowhere'"),
        ({"no_reuse": [["a"]]}, "no_reuse= names"),
        ({"pools": ["a"]}, "pools= maps"),
        ({"pools": {"kept": ["a"]}}, "pools= maps"),
        ({"pools": {1: ["a"]}}, "pools= maps"),
        ({"pools": {"fast": "a"}}, "lists of node names"),
        ({"pools": {"fast": ["nowhere"]}}, "pools= names 'nowhere'"),
        ({"pools": {"fast": ["a"], "slow": ["a"]}}, "both 'fast' and 'slow'"),
        *(({"pins": bad}, "pins= maps") for bad in (["a"], {"a": -1}, {"a": 0.5}, {"a": 1 << 61})),
        ({"pins": {"nowhere": 0}}, "pins= names 'nowhere'"),
        ({"pins": {"y": 0}}, "not in the arena"),
        ({"pins": {"a": 0, "b": 64}}, "alive together.*'a' at 0, 'b' at 64"),
    ],
)
def test_bad_values(options, message):
    with pytest.raises(gk.KilnError, match=message):
        gk.compile(chain(), **options)
