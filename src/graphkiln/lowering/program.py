"""From a graph to a program: a buffer for each value that reaches memory, and launches for each group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, TOKEN, dtype_of
from graphkiln.base.errors import OptionError, suggest, within
from graphkiln.format.description import Check, Description, Phase
from graphkiln.format.schedule import Schedule
from graphkiln.fusion import Group, fuse
from graphkiln.fusion.access import operand_of
from graphkiln.fusion.concat import Join, copying, find_joins, redirect
from graphkiln.graph import Graph, Node, Parameter, Value
from graphkiln.kernel.builder import OUT_OF_BOUNDS
from graphkiln.lowering.launches import clear_launch, group_launches, plain_launch
from graphkiln.lowering.phases import Phases, measured_symbols
from graphkiln.lowering.weights import Weights
from graphkiln.ops.control.measured_sizes import is_measured
from graphkiln.plan import Buffer, Kernel, Launch, Program, Switch, Task, While
from graphkiln.plan.contiguous import Groups, clear_together
from graphkiln.plan.updates import write_over
from graphkiln.plan.variables import update_in_place
from graphkiln.symbolic import Dim, Symbol
from graphkiln.targets.cpu.chains import Chain, find_chains, join_launches
from graphkiln.targets.cpu.driver import host_kernels as host
from graphkiln.targets.cpu.kernel_frame import Context
from graphkiln.targets.cpu.kernels import Kernels
from graphkiln.targets.cpu.target import Target

# The key of a cell that every collective writes, so that no order or stream lets one pass another.
_COLLECTIVES = -1 << 32


@dataclass(frozen=True)
class Lowered:
    """A program, and what the runtime must know of its sizes. The checks and scratch are those known at entry."""

    program: Program
    checks: tuple[Check, ...] = ()
    scratch_bytes: Dim = 0
    measured: tuple[Symbol, ...] = ()
    phases: tuple[Phase, ...] = ()
    cells: int = 0


def lower(
    graph: Graph,
    description: Description,
    target: Target,
    weights: Weights,
    fusion: bool,
    schedules: Mapping[str, Schedule],
) -> Lowered:
    context = Context(target, description.symbols, measured_symbols(graph))
    lowering = _Lowering(graph, Kernels(context), weights, fusion, schedules)
    names = [x.op.name for x in graph.inputs if isinstance(x.op, Parameter)]
    ports = [port.name for port in description.inputs]
    inputs = [
        replace(_holding(name, x), home="input", number=ports.index(name)) for name, x in zip(names, graph.inputs)
    ]
    outputs = [
        replace(_holding(name, x), home="output", number=n)
        for n, (name, x) in enumerate(zip(graph.output_names, graph.outputs))
    ]
    checks = lowering.phases.declare(graph)
    updates = {n: port.updates for n, port in enumerate(description.outputs) if port.updates is not None}
    results = [replace(output, home="arena", number=0) if n in updates else output for n, output in enumerate(outputs)]
    tasks = lowering.region(graph, inputs, results)
    for name in schedules:
        if name not in lowering.names:
            raise OptionError(f"schedules= names {name!r}, which is not a group. {suggest(name, lowering.names)}")
    program = Program(tasks, tuple(weights.arrays), tuple(lowering.groups.accepted))
    for number, source in updates.items():
        copy = partial(lowering.copy, graph.outputs[number].node)
        program = write_over(program, inputs[source], results[number], outputs[number], copy)
    program = clear_together(program, lambda buffer: clear_launch(lowering.kernels, buffer))
    program, phases = lowering.phases.apply(program, [x.shape for x in graph.outputs])
    program = update_in_place(program, _can_fail, lowering.commit)
    scratch = lowering.phases.scratch_bytes(program, -1)
    return Lowered(
        program, (*checks, *lowering.phases.checks.get(-1, ())), scratch, context.measured, phases, len(lowering.cells)
    )


def _can_fail(launch: Launch) -> bool:
    """Those that write a cell may call the host, which can run out of memory or lose a rank."""
    calls_host = any(buffer.home == "cell" for buffer in launch.writes)
    return calls_host or any(failure != OUT_OF_BOUNDS for failure in launch.kernel.function.failures)


def _holding(name: str, x: Value) -> Buffer:
    stored = ops.source_of(x)
    tensors = frozenset(stored.node.tensors.get(stored, ()))
    return Buffer(name, x.nbytes, dtype=x.dtype, shape=x.shape, tensors=tensors)


class _Lowering:
    def __init__(
        self, graph: Graph, kernels: Kernels, weights: Weights, fusion: bool, schedules: Mapping[str, Schedule]
    ) -> None:
        self.kernels, self.weights, self.fusion, self.schedules = kernels, weights, fusion, schedules
        self.banded_kernels = Kernels(replace(kernels.context, banded=True))
        self.names: dict[str, int] = {}
        self.constants: dict[Value, Buffer] = {}
        self.buffers: dict[Value, Buffer] = {}
        self.cells: dict[int, Buffer] = {}
        self.groups, self.phases = Groups(), Phases(kernels.context.measured)
        self.variables = {
            name: Buffer(name, x.first.nbytes, "variable", n, dtype_of(x.first.dtype), x.first.shape)
            for n, (name, x) in enumerate(graph.variables.items())
        }

    def buffer(self, x: Value) -> Buffer:
        x = ops.source_of(x)
        name = x.node.origin or x.op.label
        if not isinstance(x.op, ops.Constant):
            return self.buffers.get(x) or self.buffers.setdefault(x, _holding(name, x))
        if x not in self.constants:
            self.constants[x] = replace(_holding(name, x), home="weight", number=self.weights.add(x.op.array))
        return self.constants[x]

    def cell(self, key: int) -> Buffer:
        return self.cells.setdefault(key, Buffer(f"cell {key}", 8, "cell", len(self.cells)))

    def name(self, node: Node) -> str:
        """A group is called after its last node, with a number if another group is too."""
        name = stem = node.origin or node.op.label
        while name in self.names:
            self.names[stem] += 1
            name = f"{stem}.{self.names[stem]}"
        self.names[name] = 1
        return name

    def region(
        self, graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer], top: bool = True
    ) -> tuple[Task, ...]:
        """The tasks of a graph that reads and writes these buffers in place."""
        # Regions may have nodes in common, which each computes into buffers of its own.
        outer, self.buffers = self.buffers, dict(zip(graph.inputs, inputs, strict=True))
        self.buffers.update(zip(map(ops.source_of, graph.outputs), outputs, strict=True))
        target = self.kernels.context.target
        groups, tasks = fuse(graph, target.l2_bytes, self.fusion), list[Task]()
        joins = find_joins(groups, graph.outputs) if self.fusion else {}
        joins = {group: join for group, join in joins.items() if self.may_join(join, () if top else outputs)}
        pieces = {x: (j, n) for j in joins.values() if not j.contiguous for n, x in enumerate(j.sources) if x}
        chains = find_chains(groups, {*map(ops.source_of, graph.outputs)}, target) if self.fusion else []
        linked = {group: chain for chain in chains for group in chain.groups}
        for group in groups:
            if group in joins:
                tasks += self.join(group, joins[group])
            elif group in linked:
                tasks += [self.chain(linked[group], pieces)] if group is linked[group].groups[-1] else []
            else:
                tasks += self.launch(group, pieces) if group.nest else self.single(group.nodes[0])
        self.buffers = outer
        return tuple(tasks)

    def may_join(self, join: Join, results: Sequence[Buffer]) -> bool:
        whole = self.buffer(join.node.outputs[0])
        # The arms of a branch write the same results, so none of them may decide what those consist of. And a whole
        # whose size is measured has no memory yet when its first pieces are made.
        return whole not in results and not is_measured(*(x.size for x in join.node.inputs))

    def nested(self, node: Node, graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> tuple[Task, ...]:
        checks = self.phases.declare(graph)
        first = [self.plain(host.check_kernel(checks, self.kernels.context), "check", node, (), ())] if checks else []
        return (*first, *self.region(graph, inputs, outputs, top=False))

    def plain(self, kernel: Kernel, kind: str, node: Node, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> Launch:
        return plain_launch(kernel, self.name(node), kind, node.origin or node.op.label, reads, writes)

    def copy(self, node: Node, source: Buffer, destination: Buffer) -> Launch:
        return self.plain(self.kernels.copy(source.size), "copy", node, [source], [destination])

    def commit(self, cell: Buffer) -> Launch:
        return plain_launch(host.commit_kernel(self.kernels.context), "commit", "commit", "commit", (), (cell,))

    def launch(self, group: Group, pieces: Mapping[Value, tuple[Join, int]]) -> Iterator[Launch]:
        nest, arguments, shares = group.nest, [self.buffer(x) for x in group.inputs], {}
        assert nest is not None
        for x in group.outputs:
            if x in pieces:
                shares[len(arguments)] = pieces[x]
                nest, x = redirect(nest, len(arguments), *pieces[x]), pieces[x][0].node.outputs[0]
            arguments.append(self.buffer(x))
        yield from self.launches(replace(group, nest=nest), arguments, shares)

    def launches(
        self, group: Group, arguments: Sequence[Buffer], shares: Mapping[int, tuple[Join, int]]
    ) -> Iterator[Launch]:
        if any(x.size != 0 for x in group.outputs):
            name = self.name(group.nodes[-1])
            yield from group_launches(self.kernels, group, name, self.schedules.get(name), arguments, shares)

    def chain(self, chain: Chain, pieces: Mapping[Value, tuple[Join, int]]) -> Launch:
        usual, self.kernels = self.kernels, self.banded_kernels
        parts = [launch for group in chain.groups for launch in self.launch(group, pieces)]
        self.kernels = usual
        return join_launches(chain, parts, usual.context)

    def join(self, group: Group, join: Join) -> Iterator[Launch]:
        """Copy just the pieces of a concatenation that were not written in place."""
        whole, pieces = self.buffer(group.outputs[0]), join.node.inputs
        wanted = [self.buffer(x) if x else _holding(whole.name, piece) for x, piece in zip(join.sources, pieces)]
        members = self.groups.join(whole, wanted) if join.contiguous else wanted
        for number, (x, source, member) in enumerate(zip(pieces, join.sources, members)):
            if source is None or member is not wanted[number]:
                nest = copying(x, operand_of(ops.source_of(x)))
                nest, shares = (nest, {}) if join.contiguous else (redirect(nest, 1, join, number), {1: (join, number)})
                yield from self.launches(
                    replace(group, nest=nest), [self.buffer(x), whole if shares else member], shares
                )

    def single(self, node: Node) -> Iterator[Task]:
        """The tasks of a node that is no loop nest."""
        inputs, outputs = ([self.buffer(x) for x in xs if x.dtype is not TOKEN] for xs in (node.inputs, node.outputs))
        context, label = self.kernels.context, node.op.label
        copy = partial(self.copy, node)
        match node.op:
            case ops.Routine() as op:
                types = (tuple(x.type for x in values) for values in (node.inputs, node.outputs))
                with within(f"node {node.origin!r}"):
                    kernel = self.kernels.routine(op, *types)
                yield self.plain(kernel, label, node, inputs, outputs)
            case ops.Read(name):
                yield copy(self.variables[name], outputs[0])
            case ops.Write(name):
                yield copy(inputs[0], self.variables[name])
            case ops.Measure(symbols):
                kernel = host.measure_kernel(symbols, self.phases.of(symbols[0].expr), context)
                yield self.plain(kernel, label, node, inputs, [self.phases.barrier])
            case ops.Put(key):
                kernel = host.put_kernel(self.cell(key).number, inputs[1].size, context)
                yield self.plain(kernel, label, node, inputs[:2], [*outputs, self.cell(key)])
            case ops.Get(key):
                kernel = host.get_kernel(self.cell(key).number, outputs[0].size, context)
                yield self.plain(kernel, label, node, [inputs[0], self.cell(key)], outputs)
            case ops.Entropy(key, seeded):
                kernel = host.entropy_kernel(self.cell(key).number, seeded, context)
                yield self.plain(kernel, label, node, [], [*outputs, self.cell(key)])
            case ops.Rank():
                yield self.plain(host.rank_kernel(context), label, node, [], outputs)
            case ops.AllReduce():
                kernel = host.all_reduce_kernel(node.outputs[0].dtype, node.outputs[0].size, context)
                launch = self.plain(kernel, label, node, inputs[:1], [*outputs, self.cell(_COLLECTIVES)])
                yield replace(launch, in_place=((outputs[0], inputs[0]),))
            case ops.Branch(arms):
                yield Switch(inputs[0], tuple(self.nested(node, arm, inputs[1:], outputs) for arm in arms))
            case ops.Loop(body):
                state = [Buffer(f"{node.origin} (go)", 1, dtype=BOOL, shape=()), *outputs]
                following = [
                    replace(buffer, name=f"{buffer.name} (next)", home="arena", number=0, tensors=frozenset())
                    for buffer in state
                ]
                yield from map(copy, inputs, state)
                tasks = self.nested(node, body, [*outputs, *inputs[len(state) :]], following)
                yield While(state[0], (*tasks, *map(copy, following, state)))
            case op:
                assert isinstance(op, ops.Start), f"nothing lowers {label}"
