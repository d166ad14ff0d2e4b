"""All that the page shows, as plain data for its scripts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from graphkiln.format.description import Block, Description, Operand, Part, Port, Step, Variant
from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.core.ports import public_inputs
from graphkiln.tools.bottleneck import bound_by
from graphkiln.tools.graphs import step_graph, type_of
from graphkiln.tools.report.memory import at_sizes, figure, map_memory
from graphkiln.tools.report.profile import Profile
from graphkiln.tools.report.sources import list_sources

# A loop may launch its kernels millions of times.
_MOST_LAUNCHES = 50_000


def gather(
    title: str, model: Model, variant: Variant, sizes: Mapping[str, int], profile: Profile | str, made_up: bool
) -> dict[str, Any]:
    """In place of a profile may stand the reason why there is none."""
    description, steps = package_of(model).description, [_at_sizes(step, sizes) for step in variant.steps]
    kernels = [_kernel(step, sizes) for step in steps]
    if isinstance(profile, Profile):
        launches = Counter(step for step, _, _ in profile.launches)
        for time, limit in zip(profile.kernels, profile.roofline.kernels, strict=True):
            kernels[time.step] |= {
                "ms": time.ms,
                "launches": launches[time.step],
                "share": time.share,
                "gflops": time.gflops_per_second,
                "gigabytes": time.gigabytes_per_second,
                "ofPeak": limit.of_peak,
                "ofBandwidth": limit.of_bandwidth,
                "waitingMs": limit.waiting_ms,
                "bound": limit.bound,
            }
    number = next(n for n, other in enumerate(description.variants) if other is variant)
    return {
        "title": title,
        "version": version("graphkiln"),
        "target": variant.target,
        "targets": model.description.targets,
        "gears": [(gear.symbol, gear.size) for gear in variant.gears],
        "streams": variant.streams,
        "sizes": [(symbol.name, sizes[symbol.name]) for symbol in description.symbols if symbol.name in sizes],
        "madeUp": made_up,
        "inputs": _typed(public_inputs(description)),
        "outputs": _typed(description.outputs),
        "variables": _typed(variable.port for variable in description.variables),
        "weightBytes": model.memory.weight_bytes,
        "codeBytes": len(package_of(model).images[number].code),
        "withoutReuseBytes": variant.memory.without_reuse_bytes,
        "kernels": kernels,
        "sources": list_sources(variant),
        "graph": _graph(description, steps),
        "pools": map_memory(variant, sizes),
        "profile": _run(profile) if isinstance(profile, Profile) else None,
        "noProfile": profile if isinstance(profile, str) else None,
    }


def _at_sizes(step: Step, sizes: Mapping[str, int]) -> Step:
    def sized(x: Operand) -> Operand:
        part = x.part and Part(x.part.axis, at_sizes(x.part.start, sizes), at_sizes(x.part.stop, sizes))
        return replace(x, shape=tuple(at_sizes(n, sizes) for n in x.shape), part=part)

    return replace(step, inputs=tuple(map(sized, step.inputs)), outputs=tuple(map(sized, step.outputs)))


def _typed(tensors: Iterable[Port | Operand]) -> list[tuple[str, str]]:
    return [(x.name, type_of(x)) for x in tensors]


def _kernel(step: Step, sizes: Mapping[str, int]) -> dict[str, Any]:
    is_weight = [any(buffer.startswith("weight") for buffer in x.buffers) for x in step.inputs]
    flops, moved = figure(step.flops, sizes), figure(step.bytes_moved, sizes)
    return {
        "group": step.group,
        "kind": step.kind,
        "strategy": step.strategy,
        "nodes": step.nodes,
        "stream": step.stream,
        "flops": flops,
        "bytes": moved,
        "bound": bound_by(flops, moved) if isinstance(flops, int) and isinstance(moved, int) else None,
        "inputs": _typed(x for x, weight in zip(step.inputs, is_weight) if not weight),
        "weights": _typed(x for x, weight in zip(step.inputs, is_weight) if weight),
        "outputs": _typed(step.outputs),
        "loops": step.loops,
        "refusals": [(refusal.node, refusal.reason) for refusal in step.refusals],
    }


def _graph(description: Description, steps: Sequence[Step]) -> dict[str, Any]:
    """Weights would double the vertices, so they are listed with their kernels instead."""
    diagram = step_graph(description, steps)
    drawn = [vertex for vertex in diagram.vertices if vertex.role != "weight"]
    numbers, blocks = {vertex.key: n for n, vertex in enumerate(drawn)}, dict[Block, int]()
    vertices = [
        {
            "role": vertex.role,
            "step": vertex.step,
            "within": [blocks.setdefault(block, len(blocks)) for block in vertex.within],
            "lines": (vertex.title, *vertex.details) if vertex.step is None else (),
        }
        for vertex in drawn
    ]
    return {
        "vertices": vertices,
        "edges": [
            {
                "source": numbers[edge.source],
                "target": numbers[edge.target],
                "label": edge.label,
                "carried": edge.carried,
            }
            for edge in diagram.edges
            if edge.source in numbers
        ],
        "blocks": ["loop" if block.arm is None else f"arm {block.arm}" for block in blocks],
    }


def _run(profile: Profile) -> dict[str, Any]:
    return {
        "threads": profile.threads,
        "latency": asdict(profile.latency),
        "peaks": list(profile.roofline.peaks.items()),
        "bandwidth": profile.roofline.gigabytes_per_second,
        "launches": profile.launches[:_MOST_LAUNCHES],
        "launchCount": len(profile.launches),
    }
