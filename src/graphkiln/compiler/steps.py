"""Describing a program's launches, with what joins them: the buffers they share, and the blocks they stand in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from graphkiln.format.description import Block, Operand, Step
from graphkiln.plan import Buffer, Launch, Plan, Switch, Task, launches


def describe_steps(plan: Plan, names: Mapping[Buffer, str]) -> tuple[Step, ...]:
    temporaries, blocks = dict[Buffer, int](), count()
    # An output may consist of pieces that are written where they lie, with no step that names the whole.
    hosts = {b: g.whole for g in plan.program.groups if g.whole.home == "output" for b in plan.program.leaves(g.whole)}

    # A node that has a kernel is not also named by one that has taken over some small part of it.
    working = {node for launch in launches(plan.program.tasks) for node in launch.step.nodes}

    def identity(buffer: Buffer) -> str:
        if buffer.home != "arena":
            return f"{buffer.home} {buffer.number}"
        place = identity(hosts[buffer]) if buffer in hosts else "arena"
        return f"{place} {temporaries.setdefault(buffer, len(temporaries))}"

    def identified(operand: Operand, launch: Launch) -> Operand:
        buffer = launch.arguments[operand.argument]
        # A piece of a concatenation has a name of its own.
        name = names[buffer] if operand.name == buffer.name else operand.name
        return replace(operand, name=name, buffers=tuple(map(identity, plan.program.leaves(buffer))))

    def steps(tasks: Sequence[Task], stream: int, within: tuple[Block, ...]) -> Iterator[Step]:
        for task in tasks:
            if isinstance(task, Launch):
                inputs, outputs = (
                    tuple(identified(x, task) for x in xs) for xs in (task.step.inputs, task.step.outputs)
                )
                step = replace(task.step, absorbed=tuple(node for node in task.step.absorbed if node not in working))
                yield replace(step, stream=stream, inputs=inputs, outputs=outputs, within=within)
                continue
            number = next(blocks)
            for arm, block in enumerate(task.blocks):
                inner = Block(number, arm if isinstance(task, Switch) else None, identity(task.control))
                yield from steps(block, stream, (*within, inner))

    return tuple(step for task, s in zip(plan.program.tasks, plan.streams.stream) for step in steps([task], s, ()))
