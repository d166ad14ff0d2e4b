"""The solver, against brute force on tiny problems and an independent check on larger ones."""

import random
import time
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from graphkiln.plan.packing import Block, Piece, Problem, first_fit_kernel, lower_bound, search, skyline, solve
from graphkiln.plan.packing.budget import Budget
from graphkiln.plan.packing.first_fit import FirstFit
from graphkiln.plan.packing.search_kernel import Verdict
from graphkiln.plan.packing.table import tabulate

STEPS = 20_000_000
FEATURES = ["", "aligned", "alignments", "gaps", "pins", "conflicts", "alignments gaps pins conflicts"]
WITH_GROUPS = [*FEATURES, "groups", "aligned groups", "alignments groups pins conflicts"]


def buffer(lower, upper, size, **options):
    return Block(size, (Piece(lower, upper, 0, size),), **options)


def clash(problem, i, x, j, y):
    a, b = problem.blocks[i], problem.blocks[j]
    if (i, j) in problem.conflicts or (j, i) in problem.conflicts:
        return max(x, y) < min(x + a.size, y + b.size)
    return any(
        max(p.lower, q.lower) < min(p.upper, q.upper)
        and max(x + p.start, y + q.start) < min(x + p.start + p.size, y + q.start + q.size)
        for p in a.pieces
        for q in b.pieces
    )


def check(problem, solution):
    offsets = solution.offsets
    for block, offset in zip(problem.blocks, offsets, strict=True):
        assert offset >= 0 and offset % block.alignment == 0 and block.pin in (None, offset)
    assert not any(clash(problem, i, offsets[i], j, offsets[j]) for i, j in combinations(range(len(offsets)), 2))
    assert solution.height == max((x + block.size for x, block in zip(offsets, problem.blocks)), default=0)
    assert solution.lower_bound == lower_bound(problem) <= solution.height


def fits(problem, capacity, offsets=()):
    """Try every offset of every block."""
    if (i := len(offsets)) == len(problem.blocks):
        return True
    block = problem.blocks[i]
    return any(
        fits(problem, capacity, (*offsets, x))
        for x in range(0, capacity - block.size + 1, block.alignment)
        if block.pin in (None, x) and not any(clash(problem, i, x, j, y) for j, y in enumerate(offsets))
    )


def random_problem(seed, count, features, times=7, largest=4):
    rng, features, blocks = random.Random(seed), features.split(), []
    for _ in range(count):
        size, pieces = rng.randint(0 if rng.random() < 0.1 else 1, largest), []
        for _ in range(rng.randint(0, 3) if {"gaps", "groups"} & set(features) else 1):
            lower, start = rng.randrange(times), rng.randint(0, size) if "groups" in features else 0
            used = rng.randint(0, size - start) if "groups" in features else size
            pieces.append(Piece(lower, lower + rng.randint(1, times // 2), start, used))
        alignment = rng.randint(1, 4) if "alignments" in features else 2 if "aligned" in features else 1
        blocks.append(Block(size, tuple(pieces), alignment))
    pairs = [(rng.randrange(count), rng.randrange(count)) for _ in range(count // 2 * ("conflicts" in features))]
    problem, pins = Problem(tuple(blocks), tuple(pairs)), {}
    for i in rng.sample(range(count), count // 3 * ("pins" in features)):
        pin = rng.randrange(largest) * blocks[i].alignment
        if not any(clash(problem, i, pin, j, other) for j, other in pins.items()):
            pins[i] = pin
    return replace(problem, blocks=tuple(replace(block, pin=pins.get(i)) for i, block in enumerate(blocks)))


def tiling(seed, count, height, times):
    """A rectangle cut into blocks with no room to spare, by laying each on the lowest stretch."""
    rng, tops, blocks = random.Random(seed), [0] * times, []
    while (low := min(tops)) < height:
        lower = upper = tops.index(low)
        longest = rng.randint(1, times // 3)
        while upper < times and tops[upper] == low and upper - lower < longest:
            upper += 1
        levels = [top - low for top in tops[max(lower - 1, 0) : upper + 1] if top > low]
        size = rng.choice(levels) if levels and rng.random() < 0.6 else rng.randint(1, 16 * height // count)
        size = min(size, height - low)
        tops[lower:upper] = [low + size] * (upper - lower)
        blocks.append(buffer(lower, upper, size))
    rng.shuffle(blocks)
    return Problem(tuple(blocks))


@pytest.mark.parametrize("features", WITH_GROUPS)
def test_tiny_problems_match_brute_force(features):
    for seed in range(40):
        problem = random_problem(seed, 5, features)
        best = solve(problem, steps=STEPS)
        check(problem, best)
        tight, short = (solve(problem, capacity=best.height - less, steps=STEPS) for less in (0, 1))
        check(problem, short)
        if "groups" not in features:
            assert (best.outcome, tight.outcome, short.outcome) == ("optimal", "fits", "impossible")
        if best.outcome == "optimal" or short.outcome == "impossible":
            assert not fits(problem, best.height - 1)


@pytest.mark.parametrize("features", FEATURES)
def test_the_search_alone_finds_whatever_exists(features):
    """The placers would hide a search that prunes too much, so ask it for heights that they are known to reach."""
    for seed in range(60):
        problem = random_problem(seed, 12, features, times=12, largest=9)
        known, table = solve(problem, steps=STEPS), tabulate(problem)
        runs = search.Search(table, Budget(None, None))
        while (verdict := runs.run(known.height)) == Verdict.GAVE_UP:
            pass
        assert verdict == Verdict.FOUND and table.height(runs.offsets) <= known.height


@pytest.mark.parametrize("seed", range(8))
def test_perfect_tilings_are_found(seed):
    problem = tiling(seed, 40, 1000, 18)
    solution = solve(problem, capacity=1000, steps=2_000_000_000)
    check(problem, solution)
    assert solution.outcome == "fits"


@pytest.mark.parametrize("features", WITH_GROUPS)
def test_larger_problems_are_valid(features):
    problem = random_problem(1, 150, features, times=60, largest=1000)
    check(problem, solve(problem, steps=100_000_000))


@pytest.mark.parametrize("features", WITH_GROUPS)
def test_both_first_fits_agree(features):
    for seed in range(10):
        table = tabulate(random_problem(seed, 3 + 12 * seed, features, times=4 + 9 * seed, largest=50))
        order, budget = np.random.default_rng(seed).permutation(len(table)), Budget(None, None)
        order = order[np.argsort(table.pin[order] < 0, kind="stable")]
        native = first_fit_kernel.NativeFirstFit(table, budget).place(order)
        assert native.tolist() == FirstFit(table, budget).place(order).tolist()


def test_lower_bound_counts_each_byte_once():
    for seed in range(100):
        problem = random_problem(seed, 6, "groups", largest=9)
        pieces = [(i, piece) for i, block in enumerate(problem.blocks) for piece in block.pieces]
        used = [
            {(i, p.start + x) for i, p in pieces if p.lower <= t < p.upper for x in range(p.size)} for t in range(11)
        ]
        assert lower_bound(problem) == max(map(len, used))


def test_order_and_direction_of_time_change_nothing():
    problem = random_problem(2, 200, "", times=100, largest=1000)
    blocks = [buffer(-b.pieces[0].upper, -b.pieces[0].lower, b.size) for b in problem.blocks]
    random.Random(0).shuffle(blocks)
    first, again, turned = (solve(p, steps=100_000_000) for p in (problem, problem, Problem(tuple(blocks))))
    assert first == again and sorted(first.offsets) == sorted(turned.offsets)


def test_an_easy_problem_compiles_nothing(monkeypatch):
    for module, name in ((skyline, "_kernel"), (first_fit_kernel, "_kernel"), (search, "search_kernel")):
        monkeypatch.setattr(module, name, None)
    chain = Problem(tuple(buffer(i, i + 2, 100 + i % 2 * 30, alignment=64) for i in range(300)))
    solution = solve(chain)
    assert (solution.outcome, solution.height, solution.lower_bound) == ("optimal", 128 + 130, 230)


def test_running_out_is_not_a_proof():
    problem = tiling(0, 400, 100_000, 200)
    for budget in ({"steps": 0}, {"seconds": 0}):
        solution = solve(problem, capacity=100_000, **budget)
        check(problem, solution)
        assert solution.outcome == "not found"
    assert solve(problem, capacity=99_999).outcome == "impossible"


def test_many_buffers_stop_at_the_deadline():
    problem, start = random_problem(0, 20_000, "", times=10_000, largest=1 << 30), time.monotonic()
    solution = solve(problem, seconds=0.3)
    assert time.monotonic() - start < 10
    rows = np.array([(b.pieces[0].lower, b.pieces[0].upper, b.size) for b in problem.blocks])
    lower, upper, size, offsets = *rows.T, np.array(solution.offsets)
    for moment in range(0, 15_000, 50):
        live = np.flatnonzero((lower <= moment) & (moment < upper) & (size > 0))
        live = live[np.argsort(offsets[live])]
        assert ((offsets + size)[live[:-1]] <= offsets[live[1:]]).all()


def test_empty_things_and_extreme_numbers():
    assert solve(Problem(())).offsets == ()
    idle = Problem((Block(5, ()), buffer(3, 3, 9), buffer(0, 9, 0), buffer(0, 9, 2)))
    assert solve(idle).offsets == (0, 0, 0, 0) and solve(idle).height == 9
    huge = Problem((buffer(-(2**63), 2**63 - 1, 2**60), buffer(0, 1, 2**60 + 1)))
    assert solve(huge).height == 2**61 + 1


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem((buffer(0, 2, 4), buffer(0, 2, 4, pin=3), buffer(1, 3, 4, pin=0))), "blocks 1 and 2"),
        (Problem((buffer(0, 1, 4, pin=0), buffer(1, 2, 4, pin=3)), ((1, 0),)), "blocks 0 and 1"),
        (Problem((buffer(0, 1, 4, pin=3, alignment=2),)), "block 0 is pinned at 3"),
        (Problem((Block(2, (Piece(0, 1, 1, 2),)),)), "block 0 has a piece outside"),
        (Problem((buffer(0, 1, 2**62), buffer(0, 1, 2**62))), "too large"),
    ],
)
def test_bad_problems_are_refused(problem, message):
    with pytest.raises(ValueError, match=message):
        solve(problem)
