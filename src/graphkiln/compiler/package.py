"""Describing a compiled model for the runtime."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import dtype_of
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format import abi
from graphkiln.format.description import Description, Image, Package, Port, Variable, Variant
from graphkiln.graph import Graph, Parameter
from graphkiln.plan import Plan, launches
from graphkiln.plan.report import list_buffers, summarise_memory
from graphkiln.targets.cpu import Target


def describe(graph: Graph, donate: Sequence[str] = ()) -> Description:
    """All that the variants of a model have in common."""
    inputs = tuple(Port(x.op.name, x.dtype, x.shape, x.op.layout) for x in graph.inputs if isinstance(x.op, Parameter))
    plain = [port.name for port in inputs if port.layout == "contiguous"]
    if not isinstance(donate, list | tuple | set | frozenset):
        raise OptionError(f"donate= takes a list of input names, not {donate!r}")
    for name in donate:
        if name not in plain:
            raise OptionError(f"donate= names {name!r}, which is not a contiguous input. {suggest(name, plain)}")
    inputs = tuple(replace(port, donated=port.name in donate) for port in inputs)
    outputs = tuple(Port(name, x.dtype, x.shape) for name, x in zip(graph.output_names, graph.outputs, strict=True))
    variables = tuple(
        Variable(Port(name, dtype_of(array.dtype), array.shape), number)
        for number, (name, array) in enumerate(graph.variables.items())
    )
    symbols = sorted(sym.symbols(*(size for port in inputs for size in port.shape)))
    for port in (port for port in inputs if port.layout == "strided"):
        span, origin, strides = abi.stride_symbols(port.name, len(port.shape))
        symbols += [span, origin, *strides]
    return Description(inputs, outputs, variables, tuple(symbols), graph.checks, ())


def package(description: Description, plan: Plan, image: Image, target: Target) -> Package:
    placed = [(launch, s) for task, s in zip(plan.program.tasks, plan.streams.stream) for launch in launches([task])]
    variant = Variant(
        target=target.name,
        features=target.flags,
        steps=tuple(replace(launch.step, stream=stream) for launch, stream in placed),
        memory=summarise_memory(plan),
        placements=plan.placements,
        scratch_bytes=reduce(sym.maximum, [*dict.fromkeys(launch.kernel.scratch_bytes for launch, _ in placed), 0]),
        streams=plan.streams.count,
        buffers=list_buffers(plan),
    )
    return Package(replace(description, variants=(variant,)), (image,), plan.program.weights)
