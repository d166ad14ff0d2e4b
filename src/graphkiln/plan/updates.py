"""Outputs that a caller may give the address of an input, to update it in place.

Lowering makes such an output in a temporary, and copies it out at the end. The copy counts as a write of the input
too, which keeps it behind every read.
"""

from dataclasses import replace

from graphkiln.plan.program import Launch, Program, renamed


def write_over_inputs(program: Program) -> Program:
    """The launch that makes the temporary writes the output itself, if no element of the input is needed after that."""
    tasks = list(program.tasks)
    copies = {n: t for n, t in enumerate(tasks) if isinstance(t, Launch) and any(b.home == "input" for b in t.writes)}
    uses = [program.accesses(task) for task in tasks] if copies else []
    grouped, homes, dropped = {b for g in program.groups for b in (g.whole, *g.members)}, {}, set()
    for number, copy in copies.items():
        (result,), (output, source) = copy.reads, copy.writes
        writers = [n for n, (_, writes) in enumerate(uses) if result in writes]
        users = [tasks[n] for n, (reads, writes) in enumerate(uses) if result in reads or result in writes]
        if len(writers) == 1 and result not in grouped and all(isinstance(task, Launch) for task in users):
            writer = tasks[writers[0]]
            assert isinstance(writer, Launch)
            harmless = source not in writer.reads or (result, source) in writer.in_place
            if harmless and not any(source in reads for reads, _ in uses[writers[0] + 1 :]):
                tasks[writers[0]], homes[result] = replace(writer, writes=(*writer.writes, source)), output
                dropped.add(number)
    if not dropped:
        return program
    program = replace(program, tasks=tuple(renamed(task, homes) for task in tasks))
    return program.in_order(n for n in range(len(tasks)) if n not in dropped)
