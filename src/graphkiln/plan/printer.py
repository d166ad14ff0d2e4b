"""Programs and plans as text."""

import textwrap
from collections.abc import Callable, Iterator, Sequence

from graphkiln.plan.memory import Plan
from graphkiln.plan.program import Buffer, Launch, Program, Switch, Task, launches
from graphkiln.plan.report import list_buffers


def print_program(program: Program) -> str:
    """Each launch with the buffers that it reads and writes, and the loops of its group."""

    def details(launch: Launch) -> Iterator[str]:
        work, kernel = launch.work, launch.kernel
        yield f"{kernel.strategy}; {kernel.chunks} chunks; {kernel.scratch_bytes} bytes of scratch"
        yield f"nodes {', '.join(map(repr, work.nodes))}"
        yield from work.loops
        yield from (f"not {node!r}: {reason}" for node, reason in work.refusals)

    return _tasks(program.tasks, details)


def print_plan(plan: Plan) -> str:
    """The tasks in their final order, with their streams, and then the place and lifetime of each buffer."""
    numbers = {launch: number for number, launch in enumerate(launches(plan.program.tasks))}
    lines = [f"pool {p.name!r}: {p.arena_bytes} bytes, lower bound {p.lower_bound_bytes}" for p in plan.pools]
    for task, stream, waits in zip(plan.program.tasks, plan.streams.stream, plan.streams.waits):
        lines += [f"stream {stream} waits for {count} tasks of stream {other}" for other, count in waits]
        lines.append(_tasks([task], lambda launch, on=stream: iter([f"step {numbers[launch]} on stream {on}"])))
    for b in list_buffers(plan):
        place = f"{b.size} bytes in {b.memory} at {'an offset found at entry' if b.offset is None else b.offset}"
        lines.append(f"buffer {b.name!r}: {place}, steps {b.first_step} to {b.last_step}. {b.note}".rstrip())
    return "\n".join(lines)


def _tasks(tasks: Sequence[Task], details: Callable[..., Iterator[str]]) -> str:
    lines = []
    for task in tasks:
        if isinstance(task, Launch):
            reads, writes = (", ".join(map(_buffer, dict.fromkeys(used))) for used in (task.reads, task.writes))
            lines.append(f"{writes} = {task.work.kind}({reads})")
            lines += [f"    {line}" for line in details(task)]
            continue
        for arm, block in enumerate(task.blocks):
            control = _buffer(task.control)
            lines.append(f"case {arm} of {control}:" if isinstance(task, Switch) else f"while {control}:")
            lines.append(textwrap.indent(_tasks(block, details), "    "))
    return "\n".join(lines)


def _buffer(buffer: Buffer) -> str:
    shape = [buffer.size] if buffer.shape is None else list(buffer.shape)
    return f"{buffer.home} {buffer.name!r}: {buffer.dtype}{shape}"
