"""The graphs of a compiled model, as plain data to draw: the step itself, and init, checkpoint and broadcast."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from graphkiln.format.description import Block, Description, Operand, Port, Step
from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.core.shape_plan import shape_of
from graphkiln.runtime.training.ranks import broadcast_groups

Role = Literal["input", "output", "variable", "weight", "kernel", "host", "control"]


@dataclass(frozen=True)
class Vertex:
    """`step` is the number of a kernel. `within` has the branches and loops around it, the outermost first."""

    key: str
    role: Role
    title: str
    details: tuple[str, ...] = ()
    step: int | None = None
    within: tuple[Block, ...] = ()


@dataclass(frozen=True)
class Edge:
    """A `carried` one leads to the next trip of a loop."""

    source: str
    target: str
    label: str = ""
    carried: bool = False


@dataclass(frozen=True)
class Diagram:
    name: str
    vertices: tuple[Vertex, ...]
    edges: tuple[Edge, ...]


def diagrams(model: Model) -> tuple[Diagram, ...]:
    description = package_of(model).description
    main = step_graph(description, model._variants[0].steps)
    return main, _init(description), _checkpoint(description), _broadcast(description)


def step_graph(description: Description, steps: Sequence[Step]) -> Diagram:
    """A variable stands once as it is read and once as written. Only a carried edge leads to an earlier vertex."""
    variables = [variable.port for variable in description.variables]
    vertices = [_port(f"input {n}", "input", port) for n, port in enumerate(description.inputs)]
    vertices += [_port(f"variable {n}", "variable", port) for n, port in enumerate(variables)]
    edges, writers = list[Edge](), defaultdict[str, list[tuple[int, Operand]]](list)
    entered, every_writer = set[int](), defaultdict[str, list[tuple[int, Operand]]](list)
    for number, step in enumerate(steps):
        for x in step.outputs:
            for buffer in x.buffers:
                every_writer[buffer].append((number, x))

    def read(buffer: str, label: str, target: str, number: int, within: tuple[Block, ...]) -> None:
        edges.extend(Edge(f"step {n}", target, type_of(x)) for n, x in writers[buffer])
        if not writers[buffer] and buffer.startswith(("input", "variable")):
            edges.append(Edge(buffer, target, label))
        for depth in (depth for depth, block in enumerate(within, 1) if block.arm is None):
            # What comes from before a loop, and is written again inside it, is carried from trip to trip.
            if all(steps[n].within[:depth] != within[:depth] for n, _ in writers[buffer]):
                later = ((n, x) for n, x in every_writer[buffer] if n >= number)
                written = ((n, x) for n, x in later if steps[n].within[:depth] == within[:depth])
                edges.extend(Edge(f"step {n}", target, type_of(x), carried=True) for n, x in written)

    for number, step in enumerate(steps):
        for depth, block in enumerate(step.within):
            if block.number not in entered:
                entered.add(block.number)
                title, inside = ("while", depth + 1) if block.arm is None else ("branch", depth)
                vertices.append(Vertex(f"control {block.number}", "control", title, within=step.within[:inside]))
                read(block.control, "", f"control {block.number}", number, step.within[:inside])
            if block.arm is not None and (
                not number or steps[number - 1].within[: depth + 1] != step.within[: depth + 1]
            ):
                edges.append(Edge(f"control {block.number}", f"step {number}", f"arm {block.arm}"))
        vertices.append(_kernel(number, step))
        for x in step.inputs:
            for buffer in x.buffers:
                if buffer.startswith("weight"):
                    # Drawn beside each reader, since one constant often serves kernels that lie far apart.
                    vertices.append(Vertex(key := f"{buffer} of {number}", "weight", x.name, within=step.within))
                    edges.append(Edge(key, f"step {number}", type_of(x)))
                else:
                    read(buffer, type_of(x), f"step {number}", number, step.within)
        for x in step.outputs:
            for buffer in x.buffers:
                # An earlier writer stays if this one writes only a part, or may not run when it has.
                kept = [w for w in writers[buffer] if x.part or steps[w[0]].within[: len(step.within)] != step.within]
                writers[buffer] = [*kept, (number, x)]

    vertices += [_port(f"output {n}", "output", port) for n, port in enumerate(description.outputs)]
    for buffer, last in writers.items():
        home, place, *_ = buffer.split()
        if home == "variable" and last:
            vertices.append(Vertex(f"new {buffer}", "variable", variables[int(place)].name, ("updated",)))
        if home in ("output", "variable"):
            edges += [Edge(f"step {n}", f"{'new ' * (home == 'variable')}{home} {place}", type_of(x)) for n, x in last]
    return Diagram("main", tuple(dict.fromkeys(vertices)), tuple(dict.fromkeys(edges)))


def _kernel(number: int, step: Step) -> Vertex:
    role: Role = "host" if step.kind in ("allreduce", "measure", "text") else "kernel"
    return Vertex(f"step {number}", role, f"{number}: {step.kind}", step.nodes, number, step.within)


def _init(description: Description) -> Diagram:
    vertices, edges = list(_variables(description)), []
    for number, variable in enumerate(description.variables):
        title = "zeros" if variable.initial is None else f"weight {variable.initial}"
        vertices.append(Vertex(f"first {number}", "kernel" if variable.initial is None else "weight", title))
        edges.append(Edge(f"first {number}", f"variable {number}", type_of(variable.port)))
    return Diagram("init", tuple(vertices), tuple(edges))


def _checkpoint(description: Description) -> Diagram:
    if not description.variables:
        return Diagram("checkpoint", (), ())
    chain = (
        Vertex("save", "host", "save", ("rank 0, atomically",)),
        Vertex("file", "output", "safetensors file", (f"{sum(_sizes(description)):,} bytes",)),
        Vertex("load", "host", "load", ("all or nothing",)),
    )
    edges = [Edge("save", "file"), Edge("file", "load"), *_through(description, "save", "load")]
    return Diagram("checkpoint", (*_variables(description), *chain, *_variables(description, "restored")), tuple(edges))


def _broadcast(description: Description) -> Diagram:
    sizes, edges = _sizes(description), list[Edge]()
    vertices = [*_variables(description), *_variables(description, "on every rank")]
    for call, group in enumerate(broadcast_groups(sizes)):
        total = f"{sum(sizes[n] for n in group):,} bytes"
        vertices.append(Vertex(key := f"call {call}", "host", "broadcast from rank 0", (total,)))
        edges += _through(description, key, key, group)
    return Diagram("broadcast", tuple(vertices), tuple(edges))


def _variables(description: Description, afterwards: str = "") -> Iterator[Vertex]:
    for number, variable in enumerate(description.variables):
        key, details = (f"new variable {number}", (afterwards,)) if afterwards else (f"variable {number}", ())
        yield Vertex(key, "variable", variable.port.name, details)


def _through(description: Description, first: str, last: str, numbers: Sequence[int] | None = None) -> Iterator[Edge]:
    for number in range(len(description.variables)) if numbers is None else numbers:
        yield Edge(f"variable {number}", first, type_of(description.variables[number].port))
        yield Edge(last, f"new variable {number}")


def _sizes(description: Description) -> list[int]:
    return [math.prod(shape_of(v.port.shape, {})) * v.port.dtype.itemsize for v in description.variables]


def _port(key: str, role: Role, port: Port) -> Vertex:
    return Vertex(key, role, port.name, (type_of(port),))


def type_of(x: Port | Operand) -> str:
    """As in "float32[batch, 8]". For a piece of a concatenation, the shape is the piece's."""
    shape = list(x.shape)
    if isinstance(x, Operand) and x.part:
        shape[x.part.axis] = x.part.stop - x.part.start
    return f"{x.dtype}[{', '.join(map(str, shape))}]"
