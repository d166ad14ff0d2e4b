"""Every stage, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphkiln import passes
from graphkiln.compiler.package import describe, package
from graphkiln.compiler.sources import read_source
from graphkiln.format.schedule import read_schedules
from graphkiln.frontends.signature import Signature
from graphkiln.graph import Graph, verify
from graphkiln.llvm import build_image
from graphkiln.plan import Options, make_plan
from graphkiln.runtime.model import Model
from graphkiln.targets import cpu
from graphkiln.targets.cpu.shell import Context

_STAGES = ("read", "optimise", "build kernels", "plan memory", "generate code")


def compile(
    source: Any,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    target: str = "native",
    streams: int = 1,
    priority: str = "speed",
    memory_limit: int | None = None,
    donate: Sequence[str] = (),
    borrow_outputs: bool = False,
    no_reuse: Sequence[str] = (),
    pools: Mapping[str, Sequence[str]] | None = None,
    pins: Mapping[str, int] | None = None,
    strided: Sequence[str] = (),
    mapped: Sequence[str] = (),
    schedules: Any = None,
    fuse: bool = True,
    reuse_memory: bool = True,
    checked: bool = False,
    progress: Callable[[str, int, int], object] | None = None,
) -> Model:
    """Compile a model: the path of an ONNX file, or an `onnx.ModelProto`. docs/api.md describes the options."""

    def stage(name: str) -> None:
        if progress:
            progress(name, _STAGES.index(name), len(_STAGES))

    processor = replace(cpu.find_target(target), checked=checked)
    wishes = Options(
        streams, priority, memory_limit, reuse_memory, no_reuse, pools or {}, pins or {}, (), borrow_outputs
    )
    stage("read")
    graph = read_source(source, Signature(shapes or {}, dims or {}, constants or {}))
    stage("optimise")
    graph = optimise(passes.set_input_layouts(graph, strided or (), mapped or ()), processor)
    description = describe(graph, donate)
    stage("build kernels")
    program = cpu.lower(graph, Context(processor, description.symbols), fuse, read_schedules(schedules or ()))
    stage("plan memory")
    plan = make_plan(program, replace(wishes, donated=[n for n, x in enumerate(description.inputs) if x.donated]))
    stage("generate code")
    image = build_image(cpu.build_entries(plan, description, processor), processor.machine)
    return Model(package(description, plan, image, processor))


def optimise(graph: Graph, target: cpu.Target) -> Graph:
    for step in (
        passes.simplify,
        passes.recognise,
        passes.decompose,
        passes.propagate_layouts,
        passes.simplify,
        passes.fold_scales,
        lambda graph: cpu.select_kernels(graph, target),
        passes.simplify,
        passes.settle_views,
    ):
        graph = step(graph)
        if target.checked:
            verify(graph)
    return graph
