"""The entry of a compiled model: generated code that walks the plan."""

from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64, U8
from graphkiln.format import abi
from graphkiln.format.abi import Frame
from graphkiln.format.description import Description
from graphkiln.kernel import Builder, Function, Pointer, Reg
from graphkiln.plan import Buffer, Launch, Plan, Switch, Task, launches
from graphkiln.targets.cpu import threads
from graphkiln.targets.cpu.target import Target
from graphkiln.targets.cpu.threads import follow

# LLVM's time grows faster than a function does, so a long plan is cut into functions of this many tasks.
_SEGMENT = 64


def build_entries(plan: Plan, description: Description, target: Target) -> list[Function]:
    driver = _Driver(plan, description, target.checked)
    k = Builder("main")
    frame = k.pointer(I64)
    threads.begin_run(frame)
    k.call(driver.function(plan.program.tasks), frame, follow(frame[Frame.TEAMS]), 0)
    threads.end_run(k, frame)
    k.leave(frame.atomic_load(Frame.STATUS))
    return [k.finish(), threads.worker()]


class _Driver:
    def __init__(self, plan: Plan, description: Description, checked: bool) -> None:
        self.plan, self.symbols, self.slots, self.checked = plan, description.symbols, abi.slots(description), checked
        self.steps = {launch: number for number, launch in enumerate(launches(plan.program.tasks))}
        self.first_writers: dict[Buffer, Launch] = {}
        for launch in self.steps:
            self.first_writers |= {b: launch for b in launch.writes if b not in self.first_writers}

    def function(self, tasks: Sequence[Task]) -> Function:
        """tasks(frame, team, seat): run these in order, and give the run's status as soon as it is not zero."""
        k = Builder("tasks")
        context = frame, _, _ = k.pointer(I64), k.pointer(I64), k.parameter(I64)
        for number, symbol in enumerate(self.symbols):
            k.bind(symbol, frame[self.slots.symbols + number])
        arguments = k.local(I64, 1 + max((len(t.arguments) for t in tasks if isinstance(t, Launch)), default=0))
        arguments[0] = (frame + self.slots.symbols).address.bitcast(I64)

        def proceed(status: Reg) -> None:
            with k.when(status != 0):
                k.leave(status)

        if len(tasks) > _SEGMENT:
            size = max(_SEGMENT, -(-len(tasks) // _SEGMENT))
            for start in range(0, len(tasks), size):
                proceed(k.call(self.function(tasks[start : start + size]), *context))
            return k.finish()
        for task in tasks:
            if isinstance(task, Launch):
                for number, buffer in enumerate(task.arguments, 1):
                    arguments[number] = self.address(frame, buffer)
                if self.checked:
                    self.poison(frame, task)
                kernel = k.address_of(task.kernel.function).bitcast(I64)
                where = arguments.address.bitcast(I64)
                proceed(k.call(threads.launch(), *context, kernel, where, task.kernel.chunks, self.steps[task]))
            elif isinstance(task, Switch):
                chosen, last = follow(self.address(frame, task.selector))[0], len(task.arms) - 1
                for number, arm in enumerate(task.arms):
                    with k.when(chosen == number if number < last else (chosen < 0) | (chosen >= last)):
                        proceed(k.call(self.function(arm), *context))
            else:
                with k.loop():
                    k.break_if(~follow(self.address(frame, task.flag)).viewed(BOOL)[0])
                    proceed(k.call(self.function(task.body), *context))
        return k.finish()

    def address(self, frame: Pointer, buffer: Buffer) -> Reg:
        if buffer.home == "arena":
            place = self.plan.places[buffer]
            return frame[Frame.ARENA] + (frame[self.slots.offsets + place] if self.plan.placements else place)
        if buffer.home == "weight":
            return follow(frame[Frame.WEIGHTS])[buffer.number]
        first = {"input": self.slots.inputs, "output": self.slots.outputs, "variable": self.slots.variables}
        return frame[first[buffer.home] + buffer.number]

    def poison(self, frame: Pointer, launch: Launch) -> None:
        """Fill the buffers that start here with NaN, so that an element left unwritten shows."""
        for buffer in launch.writes:
            if buffer.home != "variable" and self.first_writers[buffer] is launch:
                start = follow(self.address(frame, buffer)).viewed(U8)
                for byte in frame.address.k.range(sym.maximum(buffer.size, 0)):
                    start[byte] = 0xFF
