"""The entry of a compiled model: generated code that walks the plan."""

from collections.abc import Sequence
from itertools import pairwise

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64, U8
from graphkiln.format import abi
from graphkiln.format.abi import Frame, Team
from graphkiln.format.description import Description
from graphkiln.kernel import Builder, Function, Pointer, Reg
from graphkiln.plan import Buffer, Launch, Plan, Switch, Task, launches
from graphkiln.plan.variables import when_written
from graphkiln.symbolic import Symbol
from graphkiln.targets.cpu.driver import threads
from graphkiln.targets.cpu.driver.callbacks import follow
from graphkiln.targets.cpu.driver.fit import fit_entry

# LLVM's time grows faster than a function does, so a long plan is cut into functions of this many tasks.
_SEGMENT = 64
_LARGE_WEIGHT = 128 << 10


def build_entries(plan: Plan, description: Description, measured: Sequence[Symbol], checked: bool) -> list[Function]:
    driver = _Driver(plan, description, measured, checked)
    k = Builder("main")
    frame = k.pointer(I64)
    entries = [threads.worker()]
    if plan.streams.count == 1:
        threads.begin_run(k, frame, threads.assist())
        k.call(driver.function(plan.program.tasks), frame, threads.team_of(frame, 0), 0)
    else:
        streams = range(plan.streams.count)
        entries.append(
            threads.run_streams(k, frame, [(driver.advance(s), plan.streams.stream.count(s)) for s in streams])
        )
    threads.end_run(k, frame)
    if when_written(plan.program) == "committed":
        frame.compare_exchange(Frame.GATE, abi.Gate.COMMITTED, abi.Gate.DONE)
        entries.append(threads.stop())
    status = frame.atomic_load(Frame.STATUS)
    # The caller's own threads may still be watching it.
    with k.when(frame[Frame.GUESTS] == 0):
        frame[Frame.STATUS] = 0
    k.leave(status)
    main = k.finish()
    if description.variables:
        entries.append(fit_entry(main, driver.slots))
    return [main, *entries]


def _proceed(status: Reg) -> None:
    with status.k.when(status != 0):
        status.k.leave(status)


def _upcoming_weights(steps: Sequence[Launch]) -> dict[Launch, Buffer | None]:
    """For each launch, the next large weight that a later one streams."""
    found: dict[Launch, Buffer | None] = {}
    upcoming = None
    for launch in reversed(steps):
        found[launch] = upcoming
        large = (b for b in launch.arguments[1:2] if b.home == "weight" and sym.nominal(b.size) >= _LARGE_WEIGHT)
        upcoming = next(large, upcoming)
    return found


class _Driver:
    def __init__(self, plan: Plan, description: Description, measured: Sequence[Symbol], checked: bool) -> None:
        self.measured = {symbol: number for number, symbol in enumerate(measured)}
        self.plan, self.symbols, self.slots, self.checked = plan, description.symbols, abi.slots(description), checked
        self.steps = {launch: number for number, launch in enumerate(launches(plan.program.tasks))}
        self.upcoming = _upcoming_weights(list(self.steps))
        self.first_writers: dict[Buffer, Launch] = {}
        for launch in self.steps:
            written = (leaf for buffer in launch.writes for leaf in (buffer, *plan.program.leaves(buffer)))
            self.first_writers |= {b: launch for b in written if b not in self.first_writers}

    def advance(self, stream: int) -> Function:
        """advance(frame, team, seat): run a stream on from where it stands, until it ends or has to wait."""
        streams = self.plan.streams
        own = [n for n, s in enumerate(streams.stream) if s == stream]
        awaited = {count for waits in streams.waits for s, count in waits if s == stream}
        return self.stretches(
            own, sorted({0, len(own), *awaited, *(at for at, n in enumerate(own) if streams.waits[n])})
        )

    def stretches(self, own: Sequence[int], cuts: Sequence[int]) -> Function:
        """The part of `advance` for the tasks between these cuts in a stream."""
        k = Builder("advance")
        context = frame, team, _ = k.pointer(I64), k.pointer(I64), k.parameter(I64)
        if len(cuts) > _SEGMENT + 1:
            size = max(_SEGMENT, -(-len(cuts) // _SEGMENT))
            for part in (cuts[start : start + size + 1] for start in range(0, len(cuts) - 1, size)):
                with k.when((team[Team.PROGRESS] >= part[0]) & (team[Team.PROGRESS] < part[-1])):
                    _proceed(k.call(self.stretches(own, part), *context))
            return k.finish()
        for start, end in pairwise(cuts):
            with k.when(team[Team.PROGRESS] == start):
                for other, count in self.plan.streams.waits[own[start]]:
                    with k.when(threads.team_of(frame, other).atomic_load(Team.PROGRESS) < count):
                        k.leave()
                _proceed(k.call(self.function([self.plan.program.tasks[n] for n in own[start:end]]), *context))
                team.atomic_store(Team.PROGRESS, end)
        return k.finish()

    def function(self, tasks: Sequence[Task]) -> Function:
        """tasks(frame, team, seat): run these in order, and give the run's status as soon as it is not zero."""
        k = Builder("tasks")
        context = frame, team, _ = k.pointer(I64), k.pointer(I64), k.parameter(I64)
        if len(tasks) > _SEGMENT:
            size = max(_SEGMENT, -(-len(tasks) // _SEGMENT))
            for start in range(0, len(tasks), size):
                _proceed(k.call(self.function(tasks[start : start + size]), *context))
            return k.finish()
        for number, symbol in enumerate(self.symbols):
            k.bind(symbol, frame[self.slots.symbols + number])
        arguments = k.local(I64, 1 + max((len(t.arguments) for t in tasks if isinstance(t, Launch)), default=0))
        arguments[0] = (frame + self.slots.symbols).address.bitcast(I64)
        announced: Buffer | None = None
        for task in tasks:
            if isinstance(task, Launch):
                # Read afresh, since the launch before may have measured them.
                for symbol in sorted(
                    sym.symbols(task.kernel.chunks, *(b.size for b in task.writes)) & self.measured.keys()
                ):
                    k.bind(symbol, follow(frame[Frame.MEASURED])[self.measured[symbol]])
                for number, buffer in enumerate(task.arguments, 1):
                    arguments[number] = self.address(frame, buffer)
                if (upcoming := self.upcoming.get(task)) is not announced:
                    announced = upcoming
                    team[Team.UPCOMING] = self.address(frame, upcoming) if upcoming else 0
                    team[Team.UPCOMING + 1] = upcoming.size if upcoming else 0
                if self.checked:
                    self.poison(frame, task)
                kernel, where = k.address_of(task.kernel.function).bitcast(I64), arguments.address.bitcast(I64)
                _proceed(k.call(threads.launch(), *context, kernel, where, task.kernel.chunks, self.steps[task]))
            elif isinstance(task, Switch):
                chosen, last = follow(self.address(frame, task.control))[0], len(task.blocks) - 1
                for number, arm in enumerate(task.blocks):
                    with k.when(chosen == number if number < last else (chosen < 0) | (chosen >= last)):
                        _proceed(k.call(self.function(arm), *context))
            else:
                with k.loop():
                    k.break_if(~follow(self.address(frame, task.control)).viewed(BOOL)[0])
                    _proceed(k.call(self.function(task.body), *context))
        return k.finish()

    def address(self, frame: Pointer, buffer: Buffer) -> Reg:
        if buffer.home == "weight":
            return follow(frame[Frame.WEIGHTS])[buffer.number]
        if buffer.home != "arena":
            first = {"input": self.slots.inputs, "output": self.slots.outputs, "variable": self.slots.variables}
            return frame[first[buffer.home] + buffer.number]
        # An argument that nothing reads or writes needs no place.
        if (place := self.plan.places.get(buffer)) is None:
            return frame.address.k.value(0)
        base = (
            self.address(frame, place.base)
            if isinstance(place.base, Buffer)
            else follow(frame[Frame.ARENAS])[place.base]
        )
        return base + place.offset + (0 if place.placement is None else frame[self.slots.offsets + place.placement])

    def poison(self, frame: Pointer, launch: Launch) -> None:
        """Fill the buffers that start here with NaN, so that an element left unwritten, or a clash, shows."""
        if any(buffer.home == "input" for buffer in launch.writes):
            return
        places = self.plan.places
        spared = {*launch.reads, *(new for new, old in launch.in_place if places.get(new) == places.get(old))}
        spared |= set(launch.shares if self.plan.streams.count > 1 else ())
        for buffer in launch.writes:
            lasting = buffer.home in ("variable", "cell") or self.plan.program.traits_of(buffer).sharing == "kept"
            if not lasting and buffer not in spared and self.first_writers[buffer] is launch:
                start = follow(self.address(frame, buffer)).viewed(U8)
                for byte in frame.address.k.range(sym.maximum(buffer.size, 0)):
                    start[byte] = 0xFF
