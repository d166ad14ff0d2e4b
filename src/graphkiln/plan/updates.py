"""Outputs that a caller may give the address of an input, to update it in place."""

from collections.abc import Callable
from dataclasses import replace

from graphkiln.plan.program import Buffer, Launch, Program, renamed


def write_over(
    program: Program, source: Buffer, result: Buffer, output: Buffer, copy: Callable[[Buffer, Buffer], Launch]
) -> Program:
    """Bring a temporary `result` to an output that may lie on the input `source`.

    The launch that makes it writes the output itself if no element of the input is needed after that. Otherwise a
    copy ends the program. Either counts as a write of the input too, which keeps it behind every read.
    """
    tasks, uses = list(program.tasks), [program.accesses(task) for task in program.tasks]
    writers = [n for n, (_, writes) in enumerate(uses) if result in writes]
    users = [tasks[n] for n, (reads, writes) in enumerate(uses) if result in reads or result in writes]
    grouped = any(result is group.whole or result in group.members for group in program.groups)
    if len(writers) == 1 and not grouped and all(isinstance(task, Launch) for task in users):
        writer = tasks[writers[0]]
        assert isinstance(writer, Launch)
        harmless = source not in writer.reads or (result, source) in writer.in_place
        if harmless and not any(source in reads for reads, _ in uses[writers[0] + 1 :]):
            tasks[writers[0]] = replace(writer, writes=(*writer.writes, source))
            return replace(program, tasks=tuple(renamed(task, {result: output}) for task in tasks))
    return replace(program, tasks=(*tasks, replace(copy(result, output), writes=(output, source))))
