"""A group's kernels as launches: what each reads and writes, and how it is described."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import OptionError
from graphkiln.format.description import Operand, Part, Refusal, Step
from graphkiln.format.schedule import Schedule
from graphkiln.fusion import Group, Nest
from graphkiln.fusion.concat import Join
from graphkiln.ops.primitives.elementwise import DIVISION_BY_ZERO
from graphkiln.ops.primitives.movement import OUT_OF_RANGE
from graphkiln.plan import Buffer, Kernel, Launch
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Tuned
from graphkiln.targets.cpu.kernels import Kernels, unless_empty
from graphkiln.targets.cpu.loops.reductions import last_pass_stores

_CAUSES = {OUT_OF_RANGE: ("gather",), DIVISION_BY_ZERO: ("div", "rem")}


def group_launches(
    kernels: Kernels,
    group: Group,
    name: str,
    schedule: Schedule | None,
    buffers: Sequence[Buffer],
    pieces: Mapping[int, tuple[Join, int]],
) -> Iterator[Launch]:
    """`pieces` has the arguments that are the whole of a concatenation, and the piece that is written into each."""
    assert group.nest is not None
    flops = group.nest.iterations * sum(term.kind in ("apply", "reduce") for term in group.nest.terms)
    streamed = own = len(group.anchor.inputs) if group.anchor else 0
    if group.anchor and isinstance(op := group.anchor.op, Tuned):
        if schedule:
            raise OptionError(f"group {name!r} takes no schedule: its loops are those of the {op.label} kernel")
        views = tuple(ops.as_view(x)[1] for x in group.anchor.inputs)
        built, flops = kernels.tuned(op, views, group.nest), flops + op.flops(views)
        streamed = op.streamed or own
    else:
        built = kernels.loops(group.nest, schedule)
    workspaces = built.parts[-1][1].operands[len(buffers) :]
    spare = (
        Buffer(f"{name} (workspace)", x.size * x.dtype.itemsize, dtype=x.dtype, shape=(x.size,)) for x in workspaces
    )
    arguments, shares = (*buffers, *spare), [buffers[n] for n in pieces]
    nodes = tuple(dict.fromkeys(node.origin or node.op.label for node in group.nodes))
    kind = " ".join(dict.fromkeys(node.op.label for node in group.nodes))
    for kernel, nest in built.parts:
        fused = {term.detail for term in nest.terms if term.kind == "load"}
        loaded, usual = (sorted({*range(count), *fused}) for count in (own, streamed))
        failures = tuple(f"{_culprits(group, failure)}: {failure}" for failure in kernel.function.failures)
        step = Step(name, kind, kernel.strategy, nodes, 0, _traffic(nest, usual), failures)
        stored = dict.fromkeys(store.operand for store in nest.stores)
        outputs = tuple(_piece(n, *pieces[n]) if n in pieces else _operand(n, arguments[n]) for n in stored)
        step = replace(step, inputs=_operands(loaded, arguments), outputs=outputs)
        if nest is built.parts[-1][1]:
            followed = None if built.order is None else Schedule(name, built.order, built.tile)
            refusals = tuple(dict.fromkeys(Refusal(n.origin or n.op.label, why) for n, why in group.refusals))
            absorbed = tuple(sorted({name for node in group.nodes for name in node.absorbed}))
            step = replace(
                step, absorbed=absorbed, flops=flops, schedule=followed, loops=built.listing, refusals=refusals
            )
        reads, writes = tuple(arguments[n] for n in loaded), tuple(arguments[store.operand] for store in nest.stores)
        pairs = ((arguments[result], arguments[operand]) for result, operand in _in_place(nest, own))
        in_place = tuple((result, operand) for result, operand in pairs if reads.count(operand) == 1)
        kernel = unless_empty(kernel, (buffer.size for buffer in writes))
        yield Launch(kernel, arguments, reads, writes, step, in_place, tuple(b for b in shares if b in writes))


def plain_launch(
    kernel: Kernel, name: str, kind: str, node: str, reads: Sequence[Buffer], writes: Sequence[Buffer]
) -> Launch:
    """A kernel that is no group's. It is handed what it reads and then what it writes, except for cells."""
    arguments = tuple(buffer for buffer in (*reads, *writes) if buffer.home != "cell")
    failures = tuple(text if kind == "check" else f"node {node!r}: {text}" for text in kernel.function.failures)
    step = Step(name, kind, kernel.strategy, (node,), 0, sum(buffer.size for buffer in arguments), failures)
    numbers, read = range(len(arguments)), sum(buffer.home != "cell" for buffer in reads)
    step = replace(step, inputs=_operands(numbers[:read], arguments), outputs=_operands(numbers[read:], arguments))
    return Launch(kernel, arguments, tuple(reads), tuple(writes), step)


def clear_launch(kernels: Kernels, buffer: Buffer) -> Launch:
    return plain_launch(kernels.clear(buffer.size), buffer.name, "clear", buffer.name, (), (buffer,))


def _operand(number: int, buffer: Buffer) -> Operand:
    shape = (buffer.size,) if buffer.shape is None else buffer.shape
    return Operand(buffer.name, number, buffer.dtype, shape, buffer.home == "input")


def _operands(numbers: Iterable[int], arguments: Sequence[Buffer]) -> tuple[Operand, ...]:
    """A buffer that is handed over twice is listed once."""
    return tuple({arguments[n]: _operand(n, arguments[n]) for n in numbers}.values())


def _piece(number: int, join: Join, piece: int) -> Operand:
    assert isinstance(join.node.op, ops.Concat)
    axis, x, whole = join.node.op.axis, join.node.inputs[piece], join.node.outputs[0]
    start, source = sum(y.shape[axis] for y in join.node.inputs[:piece]), ops.source_of(x)
    part = Part(axis, start, start + x.shape[axis])
    return Operand(source.node.origin or source.op.label, number, whole.dtype, whole.shape, part=part)


def _in_place(nest: Nest, own: int) -> Iterator[tuple[int, int]]:
    """(result, operand) where each element of the operand is last read just before the result's replaces it."""
    offsets: dict[int, set[Dim]] = {}
    for term in (term for term in nest.terms if term.kind == "load" and term.detail >= own):
        offsets.setdefault(term.detail, set()).add(term.dims[0])
    for store in last_pass_stores(nest) if nest.reduced else nest.stores:
        for operand, read in offsets.items():
            if read == {store.offset} and nest.operands[operand].dtype.bits == nest.operands[store.operand].dtype.bits:
                yield store.operand, operand


def _traffic(nest: Nest, loaded: Sequence[int]) -> Dim:
    """The bytes that a kernel touches. It stores, or gathers, no more elements than it has iterations."""
    sparse = {term.detail for term in nest.terms if term.kind == "load" and term.args}
    sizes = {n: nest.iterations if n in sparse else nest.operands[n].size for n in loaded}
    sizes |= {store.operand: sym.minimum(nest.iterations, nest.operands[store.operand].size) for store in nest.stores}
    return sum(size * nest.operands[n].dtype.itemsize for n, size in sizes.items())


def _culprits(group: Group, failure: str) -> str:
    """The nodes of a group that can fail in this way."""
    nodes = [node for node in group.nodes if failure not in _CAUSES or node.op.label in _CAUSES[failure]]
    return "node " + " or ".join(dict.fromkeys(repr(node.origin) for node in nodes))
