"""Compiled models, run on several streams under random delays with their arenas poisoned."""

import random
import time

import numpy as np
import pytest
from oracle import assert_close, check, graph_of, kinds, normal, steps

import graphkiln as gk
from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.compiler.options import Options as CompileOptions
from graphkiln.compiler.package import assemble, describe, describe_variant
from graphkiln.compiler.specialisations import Specialisation
from graphkiln.llvm import build_image
from graphkiln.lowering.launches import clear_launch, plain_launch
from graphkiln.lowering.phases import Phases
from graphkiln.lowering.program import Lowered
from graphkiln.plan import Buffer, Options, Program, make_plan
from graphkiln.plan.contiguous import clear_together
from graphkiln.plan.program import Traits
from graphkiln.runtime.core.executor import workspace_of
from graphkiln.targets.registry import find_backend


def dense(x, width, seed=0):
    return ops.tanh(ops.matmul(x, ops.constant(normal(x.shape[-1], width, seed=seed) / x.shape[-1] ** 0.5)))


def conv(x, channels, size=3, seed=0, padding=None):
    padding = size // 2 if padding is None else padding
    weights = ops.constant(normal(channels, size, size, x.shape[-1], seed=seed) / size / x.shape[-1] ** 0.5)
    return ops.maximum(ops.conv(x, weights, [ops.Window(size, before=padding, after=padding)] * 2), 0)


def branching(rng, x, count, length, tuned, depth=0):
    """Values of rank 4 that come from `x` by towers, joins, splits, residuals, branches and loops.

    The towers are products and convolutions only if `tuned` is set, since those are slow to compile.
    """
    known = [x]

    def like(x, axis=None):
        fitting = [y for y in known if all(n == axis or a == b for n, (a, b) in enumerate(zip(x.shape, y.shape)))]
        return rng.choice(fitting)

    def tower(x, width):
        seed = rng.randrange(1000)
        if not tuned or rng.random() < 0.3:
            y = x if width == x.shape[-1] else ops.mean(x, (3,))
            return ops.maximum(y * ops.constant(normal(width, seed=seed)), -1)
        return dense(x, width, seed) if rng.random() < 0.75 else conv(x, width, rng.choice([1, 3]), seed)

    def same_shape(x, count):
        y = branching(rng, x, count, rng.randrange(3), tuned, depth + 1)[-1]
        if rng.random() < 0.3 and x.shape[-1] > 1:
            return ops.concat([tower(x, 1), tower(x, x.shape[-1] - 1)], 3)
        return tower(y, x.shape[-1]) if y.shape[:-1] == x.shape[:-1] else x * 0.5 + ops.mean(y, (0, 1, 2, 3))

    for _ in range(length):
        x, kind, axis = rng.choice(known[-3:] if rng.random() < 0.5 else known), rng.randrange(10), rng.randrange(4)
        if kind < 2:
            known.append(tower(x, rng.choice([3, 8, 16])))
        elif kind == 2:
            known.append(tower(x, x.shape[-1]) + like(x))
        elif kind == 3:
            known.append(ops.tanh(x - ops.mean(x, (axis,))) * like(x))
        elif kind < 7 and sym.nominal(x.shape[axis]) < 200 and sym.nominal(x.size) < 200_000:
            pieces = [tower(x, x.shape[-1]) if rng.random() < 0.6 else like(x, axis) for _ in range(rng.randint(2, 3))]
            known += [*pieces[: rng.randrange(2)], ops.concat(pieces, axis)]
        elif kind == 7 and isinstance(size := x.shape[axis], int) and size > 1:
            known += [tower(part, 8) for part in ops.split(x, axis, [size // 2, size - size // 2])]
        elif kind == 8 and depth < 2:
            known += ops.branch(ops.remainder(count, 2), [lambda x, n: [same_shape(x, n)]] * 2, [x, count])
        elif kind == 9 and depth < 2:
            known += ops.loop(count > 0, lambda n, x, y: (n > 1, n - 1, same_shape(x, n) + y), [count, x], [like(x)])[
                1:
            ]
    return known


class AroundKernels(gk.Subscriber):
    def __init__(self, function):
        self.on_kernel_start = self.on_kernel_end = function


def assert_same_bits(model, feeds, expected, seed=0):
    delays = random.Random(seed)
    for threads in (1, 2, 5):
        with gk.Executor(model, threads) as executor:
            executor.subscribe(
                AroundKernels(lambda event: delays.random() < 0.2 and time.sleep(delays.random() / 2000))
            )
            for feed, wanted in 2 * list(zip(feeds, expected)):
                for actual, bits in zip(executor.run([x.copy() for x in feed]).values(), wanted, strict=True):
                    assert actual.shape == bits.shape and actual.tobytes() == bits.tobytes()
                for arena in workspace_of(executor).arenas():
                    arena[:] = 0xFF


@pytest.mark.parametrize(("seed", "tuned"), [(0, False), (1, False), (5, False), (3, True)])
def test_streams_give_the_same_bits_as_one(seed, tuned):
    rng = random.Random(seed)
    shape, symbolic = [rng.choice([1, 1, 2]), rng.choice([1, 5]), 6, rng.choice([4, 16])], rng.randrange(3)
    sizes = [shape, [*shape[:symbolic], 3, *shape[symbolic + 1 :]] if seed % 3 else shape]
    feeds = [(normal(*size), np.array(count)) for size, count in zip(sizes, (rng.choice([0, 2]), 3))]
    declared = list(shape)
    declared[symbolic] = [shape[symbolic], sym.symbol("n", 1, 8), sym.symbol("n")][seed % 3]

    def function(x, count):
        known = branching(rng, x, count, rng.randint(4, 7), tuned)
        return [known[-1], *(ops.mean(y, (3,)) if rng.random() < 0.5 else y for y in rng.choices(known, k=2))]

    graph = graph_of(function, feeds[0], [declared, []])
    single = gk.compile(graph, reuse_memory=False)
    expected = [list(single.run(list(feed)).values()) for feed in feeds]
    for feed, results in zip(feeds, expected):
        for actual, reference in zip(results, ops.evaluate(graph, feed), strict=True):
            assert_close(actual, np.asarray(reference), 1e-3)
    lent = {"donate": ["x0"] * (rng.random() < 0.3), "borrow_outputs": rng.random() < 0.3}
    assert_same_bits(gk.compile(graph, streams=rng.randint(2, 4), checked=True, **lent), feeds, expected, seed)


def test_towers_run_at_the_same_time():
    x = normal(2, 32)
    model = check(lambda x: [dense(dense(x, 32, n), 32, n) for n in range(2)], x, streams=2, checked=False)
    assert sorted(step.stream for step in steps(model)) == [0, 0, 1, 1]
    begun, met, deadline = set(), [], time.monotonic() + 10

    def wait_for_the_other(event):
        begun.add(event.stream)
        while len(begun) < 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        met.append(len(begun) == 2)

    with gk.Executor(model, 2) as executor:
        executor.subscribe(AroundKernels(wait_for_the_other))
        executor.run([x])
    assert met == [True] * 8


def test_an_error_on_one_stream_leaves_the_executor_usable():
    def function(x, rows):
        return ops.matmul(
            dense(dense(x, 32), 32, 1), ops.transpose(dense(ops.take(dense(x, 32, 2), rows, 0), 32), [1, 0])
        )

    x, good, bad = normal(64, 32), np.arange(64), np.arange(64) + 1
    model = check(function, x, good, streams=2, checked=False)
    assert {step.stream for step in steps(model)} == {0, 1}
    expected = model.run([x, good])["y0"]
    for threads in (1, 2, 5):
        with gk.Executor(model, threads) as executor:
            for _ in range(10):
                with pytest.raises(gk.KilnError, match="range"):
                    executor.run([x, bad])
                np.testing.assert_array_equal(executor.run([x, good])["y0"], expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("last", [False, True], ids=["in the arena", "as the output"])
def test_concat_copies_nothing(axis, last):
    def function(x):
        whole = ops.concat([dense(x, 16, 1), dense(x, 16, 2)], axis)
        return whole if last else dense(whole, 16)

    model = check(function, normal(2, 2, 16), checked=last)
    assert len(steps(model)) == 3 - last
    assert model.memory.arena_bytes == (0 if last else 2 * 2 * 2 * 16 * 4)


@pytest.mark.parametrize("axis", [0, 1])
def test_split_copies_nothing(axis):
    model = check(
        lambda x: [dense(part, 8) for part in ops.split(dense(x, 32), axis, [16, 16])], normal(32, 32), checked=False
    )
    assert (len(steps(model)), model.memory.arena_bytes) == (3, 32 * 32 * 4)


def test_concatenations_that_conflict_copy_their_pieces():
    def function(x):
        a, b = dense(x, 16, 1), dense(x, 16, 2)
        return ops.concat([a, b], 0), ops.concat([b, a], 0), dense(ops.concat([a, a, b], 0), 16)

    assert any("concat" in kind for kind in kinds(check(function, normal(8, 16), streams=2)))


def test_each_arm_concatenates_into_the_same_output():
    arms = [lambda x, n=n: [ops.concat([dense(x, 16, n), dense(x, 16, n + 2)], 0)] for n in range(2)]
    x = normal(8, 16)
    model = check(lambda x, n: ops.branch(n, arms, [x]), x, np.array(0), also=[(x, np.array(1))])
    assert model.outputs[0].shape == (16, 16)


def test_concat_of_pieces_whose_sizes_are_checked_only_at_entry():
    def function(x):
        tall = ops.conv(x, ops.constant(normal(8, 7, 1, 4)), [ops.Window(7), ops.Window(1)])
        return ops.concat([conv(x, 8, 1), tall, conv(x, 8, 1, 1)], 1)

    model = check(
        function, normal(1, 9, 8, 4), shapes=[[1, "height", 8, 4]], also=[(normal(1, 7, 8, 4),)], checked=False
    )
    assert not any("concat" in kind for kind in kinds(model))


def run_by_hand(build, traits, feeds):
    """The results of a program of copies between an input, two outputs and other buffers of 16 floats."""
    backend, x = find_backend("native"), Buffer("x0", 64, "input")
    kernels, outputs = backend.kernels((), (), False), [Buffer(f"y{n}", 64, "output", n) for n in range(2)]
    tasks = tuple(plain_launch(kernels.copy(64), "copy", "copy", "copy", [a], [b]) for a, b in build(x, *outputs))
    plan = make_plan(clear_together(Program(tasks, traits=traits), lambda b: clear_launch(kernels, b)), Options())
    graph = graph_of(lambda x: [x, x], [normal(16)])
    description, _ = describe([Specialisation(graph)], CompileOptions())
    variant = describe_variant(Specialisation(graph), graph, Lowered(plan.program, Phases(())), plan, backend)
    code = backend.generate(plan, description, variant, False)
    image = code.finish(build_image([*code.own, *code.runtime], backend.machine))
    with gk.Executor(assemble(description, [(variant, image)], ()), 1) as executor:
        return np.array([list(executor.run([feed]).values()) for feed in feeds])


@pytest.mark.parametrize("traits", [Traits(zeroed=True), Traits("kept")], ids=["zeroed", "kept"])
def test_what_a_buffer_holds_at_the_start_of_a_run(traits):
    a, b, late = (Buffer(name, 64) for name in "abc")
    feeds = [normal(16, seed=n) for n in range(3)]

    def copies(x, first, second):
        return [(a, first), (b, second), (x, a), (a, b), (b, late), (late, Buffer("unused", 64))]

    held = np.array([np.zeros(16), *feeds[:-1]]) * (not traits.zeroed)
    np.testing.assert_array_equal(run_by_hand(copies, {a: traits, b: traits}, feeds), np.stack([held, held], 1))
