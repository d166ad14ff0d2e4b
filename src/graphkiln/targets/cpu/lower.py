"""From a graph to a program: a buffer for each value that reaches memory, and a launch for each group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import TOKEN, Array
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format.description import Refusal, Step
from graphkiln.format.schedule import Schedule
from graphkiln.fusion import Group, Nest, fuse
from graphkiln.graph import Graph, Node, Value
from graphkiln.ops.elementwise import DIVISION_BY_ZERO
from graphkiln.ops.movement import OUT_OF_RANGE
from graphkiln.plan import Buffer, Launch, Program, Switch, Task, While
from graphkiln.runtime.native import allocate
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Tuned
from graphkiln.targets.cpu.kernels import Kernels
from graphkiln.targets.cpu.shell import Context


def lower(graph: Graph, context: Context, fusion: bool, schedules: Mapping[str, Schedule]) -> Program:
    """The first weights are the variables' initial values."""
    lowering = _Lowering(graph, Kernels(context), fusion, schedules)
    inputs = [Buffer(f"input {n}", x.nbytes, "input", n) for n, x in enumerate(graph.inputs)]
    outputs = [
        Buffer(name, x.nbytes, "output", n) for n, (name, x) in enumerate(zip(graph.output_names, graph.outputs))
    ]
    tasks = lowering.region(graph, inputs, outputs)
    for name in schedules:
        if name not in lowering.names:
            raise OptionError(f"schedules= names {name!r}, which is not a group. {suggest(name, lowering.names)}")
    return Program(tasks, tuple(lowering.weights))


class _Lowering:
    def __init__(self, graph: Graph, kernels: Kernels, fusion: bool, schedules: Mapping[str, Schedule]) -> None:
        self.kernels, self.fusion, self.schedules = kernels, fusion, schedules
        self.names: dict[str, int] = {}
        self.buffers: dict[Value, Buffer] = {}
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

    def region(self, graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> tuple[Task, ...]:
        """The tasks of a graph that reads and writes these buffers in place."""
        self.buffers.update(zip(graph.inputs, inputs, strict=True))
        self.buffers.update(zip(map(ops.source_of, graph.outputs), outputs, strict=True))
        groups = fuse(graph, self.kernels.context.target.l2_bytes, self.fusion)
        return tuple(
            task for group in groups for task in (self.launch(group) if group.nest else self.control(group.nodes[0]))
        )

    def name(self, node: Node) -> str:
        """A group is called after its last node, with a number if another group is too."""
        name = stem = node.origin or node.op.label
        while name in self.names:
            self.names[stem] += 1
            name = f"{stem}.{self.names[stem]}"
        self.names[name] = 1
        return name

    def launch(self, group: Group) -> Iterator[Task]:
        assert group.nest is not None
        if all(x.size == 0 for x in group.outputs):
            return
        name, arguments = self.name(group.nodes[-1]), [self.buffer(x) for x in (*group.inputs, *group.outputs)]
        flops = group.nest.iterations * sum(term.kind in ("apply", "reduce") for term in group.nest.terms)
        if group.anchor and isinstance(op := group.anchor.op, Tuned):
            if name in self.schedules:
                raise OptionError(f"group {name!r} takes no schedule: its loops are those of the {op.label} kernel")
            views = tuple(ops.as_view(x)[1] for x in group.anchor.inputs)
            built, flops = self.kernels.tuned(op, views, group.nest), flops + op.flops(views)
        else:
            built = self.kernels.loops(group.nest, self.schedules.get(name))
        workspaces = built.parts[-1][1].operands[len(arguments) :]
        arguments += [Buffer(f"{name} (workspace)", x.size * x.dtype.itemsize) for x in workspaces]
        nodes = tuple(dict.fromkeys(node.origin or node.op.label for node in group.nodes))
        kind = " ".join(dict.fromkeys(node.op.label for node in group.nodes))
        for kernel, nest in built.parts:
            failures = tuple(f"{_culprits(group, failure)}: {failure}" for failure in kernel.function.failures)
            step = Step(name, kind, kernel.strategy, nodes, 0, _traffic(nest, group), failures)
            if nest is built.parts[-1][1]:
                schedule = None if built.order is None else Schedule(name, built.order, built.tile)
                refusals = tuple(dict.fromkeys(Refusal(n.origin or n.op.label, why) for n, why in group.refusals))
                step = replace(step, flops=flops, schedule=schedule, loops=built.listing, refusals=refusals)
            yield Launch(kernel, tuple(arguments), tuple(arguments[store.operand] for store in nest.stores), step)

    def control(self, node: Node) -> Iterator[Task]:
        inputs, outputs = (
            [self.buffer(x) for x in values if x.dtype is not TOKEN] for values in (node.inputs, node.outputs)
        )
        match node.op:
            case ops.Read(name):
                yield self.copy(self.variables[name], outputs[0], node)
            case ops.Write(name):
                yield self.copy(inputs[0], self.variables[name], node)
            case ops.Branch(arms):
                yield Switch(inputs[0], tuple(self.region(arm, inputs[1:], outputs) for arm in arms))
            case ops.Loop(body):
                state = [Buffer(f"{node.origin} (go)", 1), *outputs]
                following = [Buffer(f"{buffer.name} (next)", buffer.size) for buffer in state]
                yield from (self.copy(first, buffer, node) for first, buffer in zip(inputs, state))
                tasks = self.region(body, [*outputs, *inputs[len(state) :]], following)
                yield While(state[0], (*tasks, *(self.copy(new, old, node) for new, old in zip(following, state))))

    def copy(self, source: Buffer, destination: Buffer, node: Node) -> Launch:
        kernel = self.kernels.copy(source.size)
        origin = node.origin or node.op.label
        step = Step(self.name(node), "copy", kernel.strategy, (origin,), 0, 2 * source.size, kernel.function.failures)
        return Launch(kernel, (source, destination), (destination,), step)


def _traffic(nest: Nest, group: Group) -> Dim:
    """The bytes that a kernel touches. A loop reads no more elements of a table than it has iterations."""
    if group.anchor:
        return sum(x.size * x.dtype.itemsize for x in nest.operands)
    used = {*(term.detail for term in nest.terms if term.kind == "load"), *(store.operand for store in nest.stores)}
    tables = {term.detail for term in nest.terms if term.kind == "load" and term.args}
    return sum(
        (nest.iterations if n in tables else nest.operands[n].size) * nest.operands[n].dtype.itemsize for n in used
    )


def _culprits(group: Group, failure: str) -> str:
    """The nodes of a group that can fail in this way."""
    labels = {OUT_OF_RANGE: ("gather",), DIVISION_BY_ZERO: ("div", "rem")}.get(failure)
    nodes = [node for node in group.nodes if labels is None or node.op.label in labels]
    return "node " + " or ".join(dict.fromkeys(repr(node.origin) for node in nodes))


def _aligned(array: Array) -> Array:
    """The model's own copy of a weight, as bytes. It must not change when the source does."""
    block = allocate(array.nbytes)
    np.copyto(block.view(array.dtype).reshape(array.shape), array)
    return block
