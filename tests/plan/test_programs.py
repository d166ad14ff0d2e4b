"""Plans of programs built by hand. `make_plan` runs the checker, so each of these plans is also proved safe."""

from dataclasses import replace
from itertools import pairwise

import pytest
from random_programs import buffers, ends, launch, random_program

import graphkiln as gk
from graphkiln import symbolic as sym
from graphkiln.base.errors import OptionError
from graphkiln.plan import Buffer, Options, Program, Switch, While, launches, make_plan
from graphkiln.plan.contiguous import Groups, clear_together, side_by_side
from graphkiln.plan.ordering import dependencies
from graphkiln.plan.program import Traits
from graphkiln.plan.report import list_buffers, summarise_memory

SCALES = {"fixed": 1, "bounded": sym.symbol("n", 1, 9), "unbounded": sym.symbol("n")}


def plan_of(tasks, groups=None, traits=None, **options):
    return make_plan(
        Program(tuple(tasks), (), tuple(groups.accepted if groups else ()), traits or {}), Options(**options)
    )


def offsets(plan, *wanted):
    return [plan.places[buffer].offset for buffer in wanted]


def meaning(tasks, program, state):
    """What each buffer holds in the end, as a hash of the launches that it came from."""
    for task in tasks:
        reads, writes = program.accesses(task)
        value = hash((id(task), *(state.get(buffer) for buffer in reads)))
        shared = getattr(task, "shares", ())
        state |= {buffer: state.get(buffer, 0) ^ value if buffer in shared else value for buffer in writes}
    return state


def ancestors(streams):
    """For each task, all that must finish before it starts, and those that it follows directly."""
    queues, found = {}, []
    for number, (stream, waits) in enumerate(zip(streams.stream, streams.waits)):
        direct = [*(queues[other][count - 1] for other, count in waits), *queues.get(stream, [])[-1:]]
        found.append(({n for task in direct for n in (task, *found[task][0])}, direct))
        queues.setdefault(stream, []).append(number)
    return found


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("scale", SCALES)
def test_random_programs(seed, scale):
    program, options = random_program(seed, SCALES[scale])
    plan = make_plan(program, options)
    assert meaning(plan.program.tasks, program, {}) == meaning(program.tasks, program, {})
    assert plan.streams.count <= options.streams
    for needed, waits, (before, direct) in zip(
        dependencies(plan.program), plan.streams.waits, order := ancestors(plan.streams)
    ):
        assert needed <= before
        for awaited in direct[: len(waits)]:
            assert awaited in needed and direct.count(awaited) == 1
            assert not any(awaited in order[other][0] for other in direct), "the wait is redundant"
    memory, rows = summarise_memory(plan), list_buffers(plan)
    assert scale == "unbounded" or memory.lower_bound_bytes <= memory.arena_bytes
    assert all(0 <= row.first_step <= row.last_step < len(list(launches(program.tasks))) for row in rows)


@pytest.mark.parametrize("seed", range(8))
def test_plans_are_reproducible(seed):
    first, second = (make_plan(*random_program(seed)) for _ in range(2))
    assert (list_buffers(first), first.streams, first.pools) == (list_buffers(second), second.streams, second.pools)


def test_small_buffers_nest_in_a_dead_large_one():
    (x, y), large, (link, a, b, c) = ends(), Buffer("large", 192), buffers("link a b c")
    tasks = [launch([x], [large]), launch([large], [link]), launch([link], [a, b, c]), launch([a, b, c], [y])]
    assert plan_of(tasks).arena_bytes == 256


def test_an_unused_result_dies_at_once():
    (x, y), (a, unused, b) = ends(), buffers("a unused b")
    assert plan_of([launch([x], [a, unused]), launch([a], [b]), launch([b], [y])]).arena_bytes == 128


def test_a_result_takes_the_place_of_an_operand_only_after_its_last_use():
    (x, y), (a, b, c) = ends(), buffers("a b c")
    start = [launch([x], [a]), launch([a], [b], [(b, a)]), launch([b], [c], [(c, b)])]
    assert plan_of([*start, launch([c], [y])]).arena_bytes == 64
    assert plan_of([*start, launch([a, c], [y])]).arena_bytes == 128


@pytest.mark.parametrize("streams", [1, 2])
def test_exclusive_arms_overlay(streams):
    (x, y), (a, b, c), control = ends(), buffers("a b c", 1024), Buffer("control", 8, "input", 1)
    arms = tuple((launch([x], [own]), launch([own], [y])) for own in (a, b, c))
    plan = plan_of([launch([x], [Buffer("z", 64, "output", 1)]), Switch(control, arms)], streams=streams)
    assert (plan.streams.count, plan.arena_bytes) == (streams, 1024)


def test_what_only_one_arm_reads_is_dead_in_the_others():
    (x, y), (early, own), control = ends(), buffers("early own", 1024), Buffer("control", 8, "input", 1)
    arms = ((launch([x], [own]), launch([own], [y])), (launch([early], [y]),))
    assert plan_of([launch([x], [early]), Switch(control, arms)]).arena_bytes == 1024


def test_what_a_loop_reads_lives_through_all_of_it():
    (x, y), (go, read, a, b) = ends(), buffers("go read a b")
    body = (launch([read], [a]), launch([a], [b]), launch([b], [go, y]))
    plan = plan_of([launch([x], [go, read]), While(go, body)])
    assert len(set(offsets(plan, go, read, a, b))) == 4


def test_buffers_on_unordered_streams_share_nothing():
    (x, y), (a, b), (p, q) = ends(), buffers("a b", 1024), buffers("p q")
    tasks = [launch([x], [a]), launch([a], [p]), launch([x], [b]), launch([b], [q]), launch([p, q], [y])]
    one, two = plan_of(tasks), plan_of(tasks, streams=2)
    assert (one.arena_bytes, two.arena_bytes) == (1024 + 128, 2048 + 128)
    assert sum(map(len, two.streams.waits)) == 1
    assert plan_of(tasks, streams=2, priority="memory").streams.count == 1
    assert plan_of(tasks, streams=2, memory_limit=2048).streams.count == 1
    assert plan_of(tasks, streams=2, memory_limit=4096).streams.count == 2


def test_a_partial_write_follows_a_full_one_by_a_launch_that_shares_something_else():
    (x, _), (a, b) = ends(), buffers("a b")
    tasks = (launch([x], [a, b], shares=[b]), launch([x], [a], shares=[a]), launch([x], [b], shares=[b]))
    assert dependencies(Program(tasks)) == [set(), {0}, set()]


@pytest.mark.parametrize(("alignment", "expected"), [(1, [0, 10, 30]), (64, [0, 64, 128])])
def test_groups_are_tight_or_padded(alignment, expected):
    (x, y), members, groups = ends(), [Buffer(str(size), size) for size in (10, 20, 30)], Groups()
    whole = Buffer("whole", side_by_side([10, 20, 30], alignment)[1])
    assert groups.join(whole, members, alignment) == tuple(members)
    plan = plan_of([*(launch([x], [member]) for member in members), launch([whole], [y])], groups)
    assert (offsets(plan, *members), plan.arena_bytes) == (expected, expected[-1] + 30)


def test_groups_nest_and_overlap_and_a_conflict_gets_a_copy():
    (x, y), (a, b, c), (ab, bc, ba), abc, groups = (
        ends(),
        buffers("a b c"),
        buffers("ab bc ba", 128),
        Buffer("abc", 192),
        Groups(),
    )
    assert groups.join(ab, [a, b]) == (a, b)
    assert groups.join(bc, [b, c]) == (b, c)
    assert groups.join(abc, [ab, c]) == (ab, c)
    copies = [launch([old], [new]) for old, new in zip([b, a], groups.join(ba, [b, a])) if old is not new]
    assert copies
    plan = plan_of([launch([x], [abc]), *copies, launch([ab, bc, ba], [y])], groups)
    first, *others = offsets(plan, abc, a, b, c, bc)
    assert [at - first for at in others] == [0, 64, 128, 64]


def test_alignments_pools_and_pins_hold():
    (x, y), (a, b, c, d) = ends(), buffers("a b c d", 10)
    traits = {a: Traits(alignment=1), b: Traits(alignment=4096), c: Traits(pool="fast", pin=128), d: Traits(pin=0)}
    plan = plan_of([launch([x], [a, b, c, d]), launch([a, b, c, d], [y])], traits=traits)
    assert offsets(plan, b, c, d) == [4096, 128, 0]
    assert [(p.name, p.arena_bytes, p.alignment) for p in plan.pools] == [("main", 4106, 4096), ("fast", 138, 64)]


def test_zeroed_buffers_are_cleared_by_one_launch_for_each_pool():
    (x, y), (a, b, c) = ends(), buffers("a b c", 10)
    traits = {a: Traits(zeroed=True), b: Traits(zeroed=True), c: Traits(zeroed=True, pool="fast")}
    program = clear_together(Program((launch([x, a, b, c], [y]),), traits=traits), lambda whole: launch([], [whole]))
    assert [list(program.leaves(task.writes[0])) for task in program.tasks[:-1]] == [[a, b], [c]]
    assert [pool.arena_bytes for pool in make_plan(program, Options()).pools] == [74, 10]


def test_turning_reuse_off_leaves_a_kept_buffer_kept():
    (x, y), (kept,) = ends(), buffers("kept")
    plan = plan_of([launch([x, kept], [kept, y])], traits={kept: Traits("kept")}, no_reuse=["kept"])
    assert plan.program.traits_of(kept).sharing == "kept"


def test_the_callers_memory_hosts_nothing_that_needs_a_special_alignment():
    (x, y), (a, b, c) = ends(4096), buffers("a b c")
    tasks = [launch([x], [a]), launch([a], [b]), launch([b], [c]), launch([c], [y])]
    plan = plan_of(tasks, traits={b: Traits(alignment=256)}, donated=[0], borrow_outputs=True)
    assert [plan.places[buffer].base for buffer in (a, b, c)] == [y, 0, x]


def test_sizes_beyond_any_machine_are_planned_or_refused():
    def chain(size):
        (x, y), (a, b) = ends(size), buffers("a b", size)
        return [launch([x], [a]), launch([a], [b]), launch([b], [y])]

    assert plan_of(chain(1 << 40)).arena_bytes == 1 << 41
    with pytest.raises(gk.UnsupportedError, match=r"'x'.*limit"):
        plan_of(chain(1 << 70))
    with pytest.raises(OptionError, match=r"'a'.*dims="):
        plan_of(chain(sym.symbol("n", 0, 1 << 70)))


def test_reordering_finishes_one_tower_before_it_starts_the_next():
    (x, y), wide, narrow = ends(), buffers("a b c d", 4096), buffers("p q r s")
    tasks = [*(launch([x], [w]) for w in wide), *(launch([w], [n]) for w, n in zip(wide, narrow)), launch(narrow, [y])]
    assert plan_of(tasks, priority="memory").arena_bytes == 4096 + 256


@pytest.mark.parametrize("size", [64, SCALES["unbounded"]], ids=["fixed", "unbounded"])
def test_a_long_chain_needs_two_places(size):
    x, y = ends(size)
    chain = [x, *(Buffer(str(n), size) for n in range(1000)), y]
    plan = plan_of(launch([a], [b]) for a, b in pairwise(chain))
    heights = []
    for placement in plan.placements:
        heights.append(1 + max((heights[n] for n in placement.rests_on), default=0))
    assert max(heights, default=0) * 64 + (plan.arena_bytes or 0) == 128


def test_an_empty_program_needs_nothing():
    assert make_plan(Program(()), replace(Options(), streams=3, priority="memory", memory_limit=0)).arena_bytes == 0
