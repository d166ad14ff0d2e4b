"""From a graph to a program: a buffer for each value that reaches memory, and launches for each group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import TOKEN, Array
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format.schedule import Schedule
from graphkiln.fusion import Group, fuse
from graphkiln.fusion.access import operand_of
from graphkiln.fusion.concat import Join, copying, find_joins, redirect
from graphkiln.graph import Graph, Node, Parameter, Value
from graphkiln.plan import Buffer, Launch, Program, Switch, Task, While
from graphkiln.plan.contiguous import Groups, clear_together
from graphkiln.runtime.native import allocate
from graphkiln.targets.cpu.kernels import Kernels
from graphkiln.targets.cpu.launches import clear_launch, copy_launch, group_launches
from graphkiln.targets.cpu.shell import Context


def lower(graph: Graph, context: Context, fusion: bool, schedules: Mapping[str, Schedule]) -> Program:
    """The first weights are the variables' initial values."""
    lowering = _Lowering(graph, Kernels(context), fusion, schedules)
    inputs = [
        Buffer(x.op.name, x.nbytes, "input", n) for n, x in enumerate(graph.inputs) if isinstance(x.op, Parameter)
    ]
    outputs = [
        Buffer(name, x.nbytes, "output", n) for n, (name, x) in enumerate(zip(graph.output_names, graph.outputs))
    ]
    tasks = tuple(lowering.region(graph, inputs, outputs))
    for name in schedules:
        if name not in lowering.names:
            raise OptionError(f"schedules= names {name!r}, which is not a group. {suggest(name, lowering.names)}")
    program = Program(tasks, tuple(lowering.weights), tuple(lowering.groups.accepted))
    return clear_together(program, lambda buffer: clear_launch(lowering.kernels, buffer))


class _Lowering:
    def __init__(self, graph: Graph, kernels: Kernels, fusion: bool, schedules: Mapping[str, Schedule]) -> None:
        self.kernels, self.fusion, self.schedules = kernels, fusion, schedules
        self.names: dict[str, int] = {}
        self.buffers: dict[Value, Buffer] = {}
        self.groups = Groups()
        self.weights = [_aligned(array) for array in graph.variables.values()]
        self.variables = {
            name: Buffer(name, array.nbytes, "variable", n) for n, (name, array) in enumerate(graph.variables.items())
        }

    def buffer(self, x: Value) -> Buffer:
        x = ops.source_of(x)
        if x not in self.buffers:
            name = x.node.origin or x.op.label
            if isinstance(x.op, ops.Constant):
                self.buffers[x] = Buffer(name, x.nbytes, "weight", len(self.weights))
                self.weights.append(_aligned(x.op.array))
            else:
                self.buffers[x] = Buffer(name, x.nbytes)
        return self.buffers[x]

    def name(self, node: Node) -> str:
        """A group is called after its last node, with a number if another group is too."""
        name = stem = node.origin or node.op.label
        while name in self.names:
            self.names[stem] += 1
            name = f"{stem}.{self.names[stem]}"
        self.names[name] = 1
        return name

    def region(self, graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Iterator[Task]:
        """The tasks of a graph that reads and writes these buffers in place."""
        self.buffers.update(zip(graph.inputs, inputs, strict=True))
        self.buffers.update(zip(map(ops.source_of, graph.outputs), outputs, strict=True))
        groups = fuse(graph, self.kernels.context.target.l2_bytes, self.fusion)
        joins = find_joins(groups, graph.outputs) if self.fusion else {}
        # The arms of a branch write the same results, so none of them may decide what those consist of.
        joins = {
            g: join for g, join in joins.items() if (b := self.buffer(g.outputs[0])) not in outputs or b.home != "arena"
        }
        pieces = {x: (j, n) for j in joins.values() if not j.contiguous for n, x in enumerate(j.sources) if x}
        for group in groups:
            if group in joins:
                yield from self.join(group, joins[group])
            elif group.nest:
                yield from self.launch(group, pieces)
            else:
                yield from self.control(group.nodes[0])

    def launch(self, group: Group, pieces: Mapping[Value, tuple[Join, int]]) -> Iterator[Launch]:
        nest, arguments, shares = group.nest, [self.buffer(x) for x in group.inputs], []
        assert nest is not None
        for x in group.outputs:
            if x in pieces:
                nest, x = redirect(nest, len(arguments), *pieces[x]), pieces[x][0].node.outputs[0]
                shares.append(self.buffer(x))
            arguments.append(self.buffer(x))
        yield from self.launches(replace(group, nest=nest), arguments, shares)

    def launches(self, group: Group, arguments: Sequence[Buffer], shares: Sequence[Buffer]) -> Iterator[Launch]:
        if any(x.size != 0 for x in group.outputs):
            name = self.name(group.nodes[-1])
            yield from group_launches(self.kernels, group, name, self.schedules.get(name), arguments, shares)

    def join(self, group: Group, join: Join) -> Iterator[Launch]:
        """Copy just the pieces of a concatenation that were not written in place."""
        whole, pieces = self.buffer(group.outputs[0]), join.node.inputs
        wanted = [self.buffer(x) if x else Buffer(whole.name, piece.nbytes) for x, piece in zip(join.sources, pieces)]
        members = self.groups.join(whole, wanted) if join.contiguous else wanted
        for number, (x, source, member) in enumerate(zip(pieces, join.sources, members)):
            if source is None or member is not wanted[number]:
                nest = copying(x, operand_of(ops.source_of(x)))
                nest, shares = (nest, []) if join.contiguous else (redirect(nest, 1, join, number), [whole])
                yield from self.launches(replace(group, nest=nest), [self.buffer(x), *(shares or [member])], shares)

    def control(self, node: Node) -> Iterator[Task]:
        inputs, outputs = (
            [self.buffer(x) for x in values if x.dtype is not TOKEN] for values in (node.inputs, node.outputs)
        )

        def copy(source: Buffer, destination: Buffer) -> Launch:
            return copy_launch(self.kernels, self.name(node), node.origin or node.op.label, source, destination)

        match node.op:
            case ops.Read(name):
                yield copy(self.variables[name], outputs[0])
            case ops.Write(name):
                yield copy(inputs[0], self.variables[name])
            case ops.Branch(arms):
                yield Switch(inputs[0], tuple(tuple(self.region(arm, inputs[1:], outputs)) for arm in arms))
            case ops.Loop(body):
                state = [Buffer(f"{node.origin} (go)", 1), *outputs]
                following = [Buffer(f"{buffer.name} (next)", buffer.size) for buffer in state]
                yield from map(copy, inputs, state)
                tasks = self.region(body, [*outputs, *inputs[len(state) :]], following)
                yield While(state[0], (*tasks, *map(copy, following, state)))


def _aligned(array: Array) -> Array:
    """The model's own copy of a weight, as bytes. It must not change when the source does."""
    block = allocate(array.nbytes)
    np.copyto(block.view(array.dtype).reshape(array.shape), array)
    return block
