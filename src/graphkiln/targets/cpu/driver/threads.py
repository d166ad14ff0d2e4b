"""How threads share a run, in the kernel language.

A step's chunks are dealt to the seats in equal ranges, so that a thread meets the same rows in kernel after kernel.
It takes chunks from the front of its own range, and then from the back of the others'. The step ends when its chunks
are done, whoever did them, so a late or absent worker delays nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from graphkiln.base.dtypes import I64, U8
from graphkiln.format import abi
from graphkiln.format.abi import LINE, Frame, Gate, Mailbox, Pool, Team
from graphkiln.kernel import Builder, Function, Index, Pointer, Reg, select
from graphkiln.targets.cpu.driver.callbacks import call_import, call_python, clock, follow, watch

_LOW_HALF = (1 << 32) - 1
# About one panel.
_UPCOMING_BYTES = 48 << 10
# A waiting thread spins this often, then offers its core to others, and after that many offers naps.
_SPINS, _YIELDS, _NAP_MICROSECONDS = 1 << 10, 1 << 12, 50


def team_of(frame: Pointer, stream: int) -> Pointer:
    return follow(frame[Frame.TEAMS]) + (frame[Frame.THREADS] * LINE + Team.SEATS) * stream


def _note_time(k: Builder, frame: Pointer, step: Reg, seat: Reg, ended: int) -> None:
    """A seat may come back to a step, so its first start and its last end count."""
    with k.when((times := frame[Frame.TIMES]) != 0):
        own = follow(times) + (step * frame[Frame.THREADS] + seat) * 2
        with k.when((own[0] == 0) | bool(ended)):
            own[ended] = clock(follow(frame[Frame.POOL]))


@contextmanager
def waiting(k: Builder, pool: Pointer) -> Iterator[None]:
    """Repeat the body until it breaks, ever more politely."""
    rounds = k.variable(0)
    with k.loop():
        yield
        rounds.value += 1
        k.pause()
        with k.when(rounds.value > _SPINS + _YIELDS):
            call_import(pool, "usleep", _NAP_MICROSECONDS)
        with k.otherwise(), k.when(rounds.value > _SPINS):
            call_import(pool, "sched_yield")


def _run_chunk(k: Builder, frame: Pointer, seat: Index, kernel: Reg, arguments: Reg, step: Reg, chunk: Index) -> None:
    scratch = frame[Frame.SCRATCH] + frame[Frame.SCRATCH_BYTES] * seat
    with k.when((status := k.call(kernel, arguments, chunk, scratch)) != 0):
        frame.compare_exchange(Frame.STATUS, 0, step << abi.FAILURE_BITS | status)


@cache
def _work() -> Function:
    """work(frame, team, seat): run chunks of the team's step until none is left to claim."""
    k = Builder("work")
    frame, team, seat = k.pointer(I64), k.pointer(I64), k.parameter(I64)
    threads, done = frame[Frame.THREADS], k.variable(0)
    for distance in k.range(threads):
        other = seat + distance
        word = team + (Team.SEATS + select(other < threads, other, other - threads) * LINE)
        with k.loop():
            claim = word.atomic_load()
            first, end, own = claim >> 32, claim & _LOW_HALF, k.value(distance) == 0
            k.break_if(first >= end)
            with k.when(word.compare_exchange(0, claim, select(own, claim + (1 << 32), claim - 1))):
                # The step cannot change now, until this thread has reported the chunk.
                chunk = select(own, first, end - 1)
                with k.when(done.value == 0):
                    _note_time(k, frame, team[Team.STEP], seat, 0)
                _run_chunk(k, frame, seat, team[Team.KERNEL], team[Team.ARGUMENTS], team[Team.STEP], chunk)
                done.value += 1
    with k.when(done.value > 0):
        _note_time(k, frame, team[Team.STEP], seat, 1)
        team.atomic_add(Team.PENDING, -done.value)
    return k.finish(shared=True)


def _has_chunks(team: Pointer, seat: Reg) -> Reg:
    claim = team.atomic_load(Team.SEATS + seat * LINE)
    return claim >> 32 < claim & _LOW_HALF


def _fetch_upcoming(k: Builder, frame: Pointer, team: Pointer, seat: Reg, idle: Callable[[], Reg]) -> None:
    """For as long as a thread is idle, prefetch the start of what will be its share of the next large weight."""
    with k.when((size := team[Team.UPCOMING + 1]) > 0):
        start = follow(team[Team.UPCOMING]).viewed(U8) + size * seat // frame[Frame.THREADS]
        for at in k.range(0, _UPCOMING_BYTES, 8 * abi.ALIGNMENT):
            k.break_if(~idle())
            for line in range(8):
                start.prefetch(at + line * abi.ALIGNMENT, level=2)


@cache
def assist() -> Function:
    """assist(frame): a worker's whole part in a run of one stream."""
    k = Builder("assist")
    frame = k.pointer(I64)
    seat, team = frame.atomic_add(Frame.SEATED, 1) + 1, team_of(frame, 0)
    own_mode = k.swap_float_mode(frame[Frame.FLOAT_MODE])
    with k.loop():
        with waiting(k, follow(frame[Frame.POOL])):
            k.break_if(_has_chunks(team, seat))
            with k.when(frame.atomic_load(Frame.FINISHED) != 0):
                k.swap_float_mode(own_mode)
                k.leave()
        k.call(_work(), frame, team, seat)
        _fetch_upcoming(k, frame, team, seat, lambda: ~_has_chunks(team, seat))
    return k.finish(shared=True)


def _mailboxes(k: Builder, pool: Pointer) -> Iterator[Pointer]:
    for worker in k.range(pool.atomic_load(Pool.WORKERS)):
        yield pool + (Pool.MAILBOXES + worker * LINE)


def _recruit(k: Builder, frame: Pointer) -> None:
    """Invite idle workers. Those that are busy with another run stay there."""
    pool = follow(frame[Frame.POOL])
    wanted = k.variable(frame[Frame.THREADS] - 1 - frame[Frame.GUESTS])
    me = frame.address.bitcast(I64)
    frame[Frame.RECRUITED] = 1
    for mailbox in _mailboxes(k, pool):
        k.break_if(wanted.value <= 0)
        with k.when(mailbox.compare_exchange(Mailbox.STATE, abi.IDLE, me)):
            wanted.value -= 1
        with k.otherwise(), k.when(mailbox.compare_exchange(Mailbox.STATE, abi.ASLEEP, me)):
            wanted.value -= 1
            call_import(pool, "sem_post", mailbox + Mailbox.SEMAPHORE)


def begin_run(k: Builder, frame: Pointer, helper: Function) -> None:
    frame[Frame.NEXT_LOOK] = frame[Frame.FINISHED] = 0
    with k.when(frame[Frame.GUESTS] == 0):
        frame[Frame.RECRUITED] = frame[Frame.SEATED] = 0
    # Such as flushing denormals to zero, which would otherwise depend on the thread that a chunk falls to.
    frame.atomic_store(Frame.FLOAT_MODE, k.float_mode())
    frame[Frame.ASSIST] = k.address_of(helper).bitcast(I64)


def _roam(streams: Sequence[tuple[Function, int]]) -> Function:
    """roam(frame, seat): advance any stream that is free and can go on, or help with its step, until all have ended.

    No thread ever waits for an event, so one thread alone can finish the run.
    """
    k = Builder("roam")
    frame, seat = k.pointer(I64), k.parameter(I64)
    with k.loop(), waiting(k, follow(frame[Frame.POOL])):
        teams = [team_of(frame, number) for number in range(len(streams))]
        left, moved = k.variable(False), k.variable(False)
        for team, (advance, length) in zip(teams, streams):
            with k.when((before := team.atomic_load(Team.PROGRESS)) < length):
                left.value = True
                with k.when(team.atomic_load(Team.DRIVEN) == 0), k.when(team.compare_exchange(Team.DRIVEN, 0, 1)):
                    k.call(advance, frame, team, seat)
                    team.atomic_store(Team.DRIVEN, 0)
                    moved.value |= team.atomic_load(Team.PROGRESS) != before
        watch(k, frame, seat)
        with k.when(~left.value | (frame.atomic_load(Frame.STATUS) != 0)):
            k.leave()
        k.break_if(moved.value)
        for team in teams:
            with k.when(_has_chunks(team, seat)):
                k.call(_work(), frame, team, seat)
                moved.value = True
        k.break_if(moved.value)
    return k.finish()


def run_streams(k: Builder, frame: Pointer, streams: Sequence[tuple[Function, int]]) -> Function:
    """See a run through, and give the function by which others join it.

    Each stream is its `advance` function and its number of tasks.
    """
    roam, helper = _roam(streams), Builder("assist")
    theirs = helper.pointer(I64)
    # A guest may come before the run has begun.
    with waiting(helper, follow(theirs[Frame.POOL])):
        helper.break_if(theirs.atomic_load(Frame.FLOAT_MODE) >= 0)
        with helper.when(theirs.atomic_load(Frame.STATUS) != 0):
            helper.leave()
    own_mode = helper.swap_float_mode(theirs[Frame.FLOAT_MODE])
    helper.call(roam, theirs, theirs.atomic_add(Frame.SEATED, 1) + 1)
    helper.swap_float_mode(own_mode)
    begin_run(k, frame, entry := helper.finish())
    with k.when(frame[Frame.GUESTS] == 0):
        for number in range(len(streams)):
            team_of(frame, number)[Team.PROGRESS] = 0
    _recruit(k, frame)
    k.call(roam, frame, 0)
    return entry


def end_run(k: Builder, frame: Pointer) -> None:
    """Withdraw the invitations that were not taken up, and wait until no worker is inside this run's code."""
    with k.when(frame[Frame.RECRUITED] != 0):
        pool, me = follow(frame[Frame.POOL]), frame.address.bitcast(I64)
        frame.atomic_store(Frame.FINISHED, 1)
        for mailbox in _mailboxes(k, pool):
            mailbox.compare_exchange(Mailbox.STATE, me, abi.IDLE)
            with waiting(k, pool):
                k.break_if(mailbox.atomic_load(Mailbox.STATE) != me + 1)


@cache
def stop() -> Function:
    """stop(frame): make the run end at its next step, and give 1. If it has committed, give 0."""
    k = Builder("stop")
    frame = k.pointer(I64)
    with waiting(k, follow(frame[Frame.POOL])):
        k.break_if(frame.compare_exchange(Frame.GATE, Gate.OPEN, Gate.HELD))
        with k.when(frame.atomic_load(Frame.GATE) >= Gate.COMMITTED):
            k.leave(0)
    frame.compare_exchange(Frame.STATUS, 0, abi.STOPPED)
    frame.atomic_store(Frame.GATE, Gate.OPEN)
    k.leave(1)
    return k.finish(shared=True)


@cache
def launch() -> Function:
    """launch(frame, team, seat, kernel, arguments, chunks, step): run one step, and give the run's status."""
    k = Builder("launch")
    frame, team = k.pointer(I64), k.pointer(I64)
    seat, kernel, arguments, chunks, step = (k.parameter(I64) for _ in range(5))
    threads, hook = frame[Frame.THREADS], frame[Frame.HOOK]
    with k.when(hook != 0):
        call_python(k, frame, Frame.HOOK, step, 0, arguments)
        with k.when((status := frame.atomic_load(Frame.STATUS)) != 0):
            k.leave(status)
    with k.when((chunks <= 1) | (threads == 1)):
        _note_time(k, frame, step, seat, 0)
        for chunk in k.range(chunks):
            _run_chunk(k, frame, seat, kernel, arguments, step, chunk)
        _note_time(k, frame, step, seat, 1)
    with k.otherwise():
        team[Team.KERNEL], team[Team.ARGUMENTS], team[Team.STEP], team[Team.PENDING] = kernel, arguments, step, chunks
        for other in k.range(threads):
            # Rounded up, so that with few chunks the first seats have them.
            first, end = ((chunks * n + threads - 1) // threads for n in (other, other + 1))
            team.atomic_store(Team.SEATS + other * LINE, first << 32 | end)
        with k.when(frame[Frame.RECRUITED] == 0):
            _recruit(k, frame)
        k.call(_work(), frame, team, seat)
        _fetch_upcoming(k, frame, team, seat, lambda: team.atomic_load(Team.PENDING) != 0)
        with waiting(k, follow(frame[Frame.POOL])):
            k.break_if(team.atomic_load(Team.PENDING) == 0)
    with k.when(hook != 0):
        call_python(k, frame, Frame.HOOK, step, 1, arguments)
    watch(k, frame, seat)
    k.leave(frame.atomic_load(Frame.STATUS))
    return k.finish(shared=True)


@cache
def worker() -> Function:
    """worker(mailbox): the life of a thread. It joins the runs that invite it, and between them spins, then sleeps."""
    k = Builder("worker")
    mailbox = k.pointer(I64)
    pool = follow(mailbox[Mailbox.POOL])
    deadline = k.variable(0)
    with k.loop():
        state = mailbox.atomic_load(Mailbox.STATE)
        with k.when(state == abi.ASLEEP):
            call_import(pool, "sem_wait", mailbox + Mailbox.SEMAPHORE)
            deadline.value = clock(pool) + pool[Pool.SPIN_NANOSECONDS]
        with k.when(state == abi.IDLE):
            k.pause()
            with k.when(clock(pool) > deadline.value):
                mailbox.compare_exchange(Mailbox.STATE, abi.IDLE, abi.ASLEEP)
        with k.when(state > abi.ASLEEP), k.when(mailbox.compare_exchange(Mailbox.STATE, state, state + 1)):
            k.call(follow(state)[Frame.ASSIST], state)
            mailbox.atomic_store(Mailbox.STATE, abi.IDLE)
            deadline.value = clock(pool) + pool[Pool.SPIN_NANOSECONDS]
    return k.finish(shared=True)
