"""Describing a program's launches, with what joins them: the buffers they share, and the blocks they stand in."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from graphkiln.format.description import Block, Operand, Part, Refusal, Step
from graphkiln.kernel import Function
from graphkiln.plan import Buffer, Launch, Plan, Switch, Task, launches
from graphkiln.plan.program import Access


def describe_steps(plan: Plan, names: Mapping[Buffer, str]) -> tuple[Step, ...]:
    temporaries, blocks = dict[Buffer, int](), count()
    # An output may consist of pieces that are written where they lie, with no step that names the whole.
    hosts = {b: g.whole for g in plan.program.groups if g.whole.home == "output" for b in plan.program.leaves(g.whole)}

    # A node that has a kernel is not also named by one that has taken over some small part of it.
    working = {node for launch in launches(plan.program.tasks) for node in launch.work.nodes}

    def identity(buffer: Buffer) -> str:
        if buffer.home != "arena":
            return f"{buffer.home} {buffer.number}"
        place = identity(hosts[buffer]) if buffer in hosts else "arena"
        return f"{place} {temporaries.setdefault(buffer, len(temporaries))}"

    def operand(access: Access, launch: Launch) -> Operand:
        tensor, buffer = access.buffer, launch.arguments[access.argument]
        return Operand(
            # A piece of a concatenation has a name of its own.
            name=names[buffer] if tensor.name == buffer.name else tensor.name,
            argument=access.argument,
            dtype=tensor.dtype,
            shape=(tensor.size,) if tensor.shape is None else tensor.shape,
            is_input=tensor.home == "input",
            part=Part(*access.piece) if access.piece else None,
            buffers=tuple(map(identity, plan.program.leaves(buffer))),
        )

    def step(launch: Launch, stream: int, within: tuple[Block, ...]) -> Step:
        work = launch.work
        return Step(
            group=work.group,
            kind=work.kind,
            strategy=launch.kernel.strategy,
            nodes=work.nodes,
            flops=work.flops,
            bytes_moved=work.bytes_moved,
            failures=work.failures,
            schedule=work.schedule,
            loops=work.loops,
            refusals=tuple(Refusal(*refusal) for refusal in work.refusals),
            stream=stream,
            inputs=tuple(operand(x, launch) for x in work.inputs),
            outputs=tuple(operand(x, launch) for x in work.outputs),
            within=within,
            absorbed=tuple(node for node in work.absorbed if node not in working),
        )

    def steps(tasks: Sequence[Task], stream: int, within: tuple[Block, ...]) -> Iterator[Step]:
        for task in tasks:
            if isinstance(task, Launch):
                yield step(task, stream, within)
                continue
            number = next(blocks)
            for arm, block in enumerate(task.blocks):
                inner = Block(number, arm if isinstance(task, Switch) else None, identity(task.control))
                yield from steps(block, stream, (*within, inner))

    return tuple(step for task, s in zip(plan.program.tasks, plan.streams.stream) for step in steps([task], s, ()))


def label_kernels(plan: Plan) -> dict[Function, str]:
    """What assembly and profilers call each kernel: after the first group that uses it, and how many others do."""
    users: dict[Function, list[str]] = {}
    for launch in launches(plan.program.tasks):
        users.setdefault(launch.kernel.function, []).append(launch.work.group)
    return {
        function: f"{function.name}:{first}" + f":and_{len(others)}_more" * bool(others)
        for function, (first, *others) in users.items()
    }
