"""The checker rejects plans that are broken on purpose."""

from dataclasses import replace

import pytest
from random_programs import buffers, ends, launch, random_program

from graphkiln import symbolic as sym
from graphkiln.plan import Buffer, Options, Program, Switch, While, launches, make_plan
from graphkiln.plan.checker import UnsafePlanError, check_plan
from graphkiln.plan.contiguous import Groups
from graphkiln.plan.memory import Place
from graphkiln.plan.program import Traits

X, Y = ends(256)
A, B, C, D = buffers("a b c d")
CHAIN = (launch([X], [A]), launch([A], [B]), launch([B], [C]), launch([A, C], [D]), launch([D], [Y]))


def plan_of(tasks=CHAIN, traits=None, groups=(), **options):
    return make_plan(Program(tuple(tasks), (), tuple(groups), traits or {}), Options(**options))


def moved(plan, places):
    """With these places, in arenas that have room to spare."""
    pools = tuple(replace(pool, arena_bytes=1 << 30) for pool in plan.pools)
    return replace(plan, places=plan.places | places, pools=pools)


def rejected(plan, problem):
    with pytest.raises(UnsafePlanError, match=problem):
        check_plan(plan)


def test_a_move_to_free_space_is_accepted_and_one_onto_a_live_buffer_is_not():
    plan = plan_of()
    check_plan(moved(plan, {C: Place(0, 4096)}))
    rejected(moved(plan, {A: Place(0, 4096), C: Place(0, 4096)}), "a is overwritten while it is alive")


def test_one_shared_byte():
    plan = plan_of(traits={C: Traits(alignment=1)})
    check_plan(moved(plan, {A: Place(0, 4096), C: Place(0, 4096 + 64)}))
    rejected(moved(plan, {A: Place(0, 4096), C: Place(0, 4096 + 63)}), "overwritten")


def test_in_place_must_be_allowed_and_exact():
    rejected(moved(plan_of(), {B: Place(0, 4096), C: Place(0, 4096)}), "in one launch")
    tasks = (launch([X], [A]), launch([A], [B], [(B, A)]), launch([B], [Y]))
    rejected(moved(plan_of(tasks, {B: Traits(alignment=1)}), {A: Place(0, 0), B: Place(0, 4)}), "in one launch")


def test_in_place_of_a_member_while_its_whole_is_read():
    groups, whole = Groups(), Buffer("whole", 128)
    groups.join(whole, [A, B])
    plan = plan_of((launch([X], [A, B]), launch([A, whole], [C], [(C, A)]), launch([C], [Y])), groups=groups.accepted)
    rejected(moved(plan, {C: plan.places[A]}), "c overlaps whole")


def test_a_buffer_outside_its_arena_or_with_no_place():
    plan = plan_of()
    rejected(replace(plan, places=plan.places | {C: Place(0, 4096)}), "outside its memory")
    rejected(moved(plan, {C: Place(0, -64)}), "outside its memory")
    rejected(replace(plan, places={b: place for b, place in plan.places.items() if b is not C}), "no place")


def test_misalignment():
    plan = plan_of(traits={C: Traits(alignment=256)})
    rejected(moved(plan, {C: Place(0, 4096 + 64)}), "not aligned")
    rejected(replace(plan, pools=(replace(plan.pools[0], alignment=64),)), "not aligned")


def test_a_broken_or_misaligned_group():
    groups, whole = Groups(), Buffer("whole", 128)
    groups.join(whole, [A, C], 64)
    plan = plan_of(groups=groups.accepted)
    rejected(moved(plan, {C: Place(0, 4096)}), "not at its place in whole")
    rejected(moved(plan, {whole: Place(0, 4100), A: Place(0, 4100), C: Place(0, 4164)}), "not aligned")


def test_the_wrong_pool():
    plan = plan_of(traits={C: Traits(pool="fast")})
    rejected(moved(plan, {C: Place(0, 4096)}), "wrong pool")
    rejected(moved(plan, {A: Place(1, 4096)}), "wrong pool")


def test_a_moved_pin():
    rejected(moved(plan_of(pins={"c": 1024}), {C: Place(0, 4096)}), "not at its pin")


def test_a_private_buffer_that_shares():
    rejected(moved(plan_of(no_reuse=["b"]), {B: Place(0, 4096), D: Place(0, 4096)}), "must not share")


@pytest.mark.parametrize(("host", "option"), [(X, {"donated": [0]}), (Y, {"borrow_outputs": True})])
def test_memory_that_was_not_lent(host, option):
    check_plan(moved(plan_of(**option), {B: Place(host, 192)}))
    rejected(moved(plan_of(), {B: Place(host, 192)}), "not lent")
    rejected(moved(plan_of(**option), {B: Place(host, 256)}), "outside its memory")


def test_a_temporary_in_an_output_that_is_already_written():
    tasks = (launch([X], [Y, A]), launch([A], [B]), launch([B], [Buffer("z", 64, "output", 1)]))
    rejected(moved(plan_of(tasks, borrow_outputs=True), {B: Place(Y, 0)}), "y is overwritten")


def test_a_clash_that_shows_only_in_the_next_iteration():
    tasks = (launch([X], [A, D]), While(D, (launch([A], [B]), launch([B], [C]), launch([C], [D, Y]))))
    rejected(moved(plan_of(tasks), {A: Place(0, 4096), C: Place(0, 4096)}), "a is overwritten")


def test_a_clash_in_one_arm():
    arms = ((launch([X], [B]),), (launch([X], [C]), launch([C], [B])))
    tasks = (launch([X], [A, D]), Switch(D, arms), launch([A, B], [Y]))
    rejected(moved(plan_of(tasks), {A: Place(0, 4096), C: Place(0, 4096)}), "a is overwritten")


def test_reuse_that_is_safe_on_one_stream_races_on_two():
    tasks = (launch([X], [A]), launch([A], [B]), launch([X], [C]), launch([C], [D]), launch([B, D], [Y]))
    places = {A: Place(0, 4096), C: Place(0, 4096)}
    check_plan(moved(plan_of(tasks), places))
    rejected(moved(plan_of(tasks, streams=2), places), "races")


def test_an_arena_laid_out_at_entry_with_a_support_missing():
    a, b = buffers("a b", sym.symbol("n"))
    plan = plan_of((launch([X], [a]), launch([a], [b]), launch([b], [Y])))
    rejected(replace(plan, placements=tuple(replace(p, rests_on=()) for p in plan.placements)), "overlaps")


@pytest.mark.parametrize("seed", range(25))
def test_random_plans_with_a_result_moved_onto_an_operand(seed):
    plan = make_plan(*random_program(seed))
    pairs = [
        (result, operand)
        for task in launches(plan.program.tasks)
        for result in task.writes
        for operand in task.reads
        if result is not operand and result.size and operand.size and (result, operand) not in task.in_place
        if result in plan.places and plan.places[result] != plan.places.get(operand)
    ]
    for result, operand in pairs:
        rejected(moved(plan, {result: plan.places.get(operand, Place(operand, 0))}), None)


@pytest.mark.parametrize("seed", range(25))
def test_random_plans_with_a_wait_dropped(seed):
    program, options = random_program(seed)
    plan = make_plan(program, replace(options, streams=3, priority="speed"))
    tasks, streams = plan.program.tasks, plan.streams
    for number, waits in enumerate(streams.waits):
        for wait in waits:
            awaited = [task for task, stream in zip(tasks, streams.stream) if stream == wait[0]][wait[1] - 1]
            passed = plan.program.accesses(awaited)[1].keys() & plan.program.accesses(tasks[number])[0].keys()
            # Nothing can race for an empty buffer.
            if any(buffer.size for buffer in passed):
                fewer = (*streams.waits[:number], tuple(w for w in waits if w != wait), *streams.waits[number + 1 :])
                rejected(replace(plan, streams=replace(streams, waits=fewer)), "races")
