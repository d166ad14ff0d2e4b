"""Describing a compiled model for the runtime."""

from dataclasses import replace
from functools import reduce

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import dtype_of
from graphkiln.format import abi
from graphkiln.format.description import Description, Image, Package, Port, Variable, Variant
from graphkiln.graph import Graph, Parameter
from graphkiln.plan import Plan, launches
from graphkiln.targets.cpu import Target


def describe(graph: Graph) -> Description:
    """All that the variants of a model have in common."""
    inputs = tuple(Port(x.op.name, x.dtype, x.shape, x.op.layout) for x in graph.inputs if isinstance(x.op, Parameter))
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
    steps = list(launches(plan.program.tasks))
    scratch = reduce(sym.maximum, [*dict.fromkeys(launch.kernel.scratch_bytes for launch in steps), 0])
    variant = Variant(target.name, target.flags, tuple(s.step for s in steps), plan.memory, plan.placements, scratch)
    return Package(replace(description, variants=(variant,)), (image,), plan.program.weights)
