"""Every stage, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from graphkiln import passes
from graphkiln.base.errors import OptionError, suggest
from graphkiln.compiler.forms import read_forms
from graphkiln.compiler.images import choose_images, take_frames
from graphkiln.compiler.package import describe, describe_variant
from graphkiln.compiler.tuning import Tuner
from graphkiln.format.description import Package, Variant
from graphkiln.format.schedule import read_schedules
from graphkiln.frontends.signature import Signature
from graphkiln.graph import Graph, verify
from graphkiln.llvm import build_image
from graphkiln.plan import Options, make_plan
from graphkiln.runtime.model import Model
from graphkiln.targets import cpu

_PRECISIONS = ("f32", "bf16")
_STAGES = ("read", "optimise", "build kernels", "plan memory", "generate code")


def compile(
    source: Any,
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    gears: Sequence[Mapping[str, int]] = (),
    constants: Mapping[str, Any] | None = None,
    precision: str = "f32",
    target: str | Sequence[str] = "native",
    streams: int = 1,
    priority: str = "speed",
    memory_limit: int | None = None,
    in_place: Mapping[str, str] | None = None,
    donate: Sequence[str] = (),
    borrow_outputs: bool = False,
    no_reuse: Sequence[str] = (),
    pools: Mapping[str, Sequence[str]] | None = None,
    pins: Mapping[str, int] | None = None,
    strided: Sequence[str] = (),
    mapped: Sequence[str] = (),
    schedules: Any = None,
    image_inputs: Any = None,
    tune: bool = False,
    fuse: bool = True,
    reuse_memory: bool = True,
    checked: bool = False,
    progress: Callable[[str, int, int], object] | None = None,
) -> Model:
    """Compile the path of a model, an `onnx.ModelProto` or a `gk.Graph`. docs/api.md describes the options."""

    def stage(name: str) -> None:
        if progress:
            progress(name, _STAGES.index(name), len(_STAGES))

    if precision not in _PRECISIONS:
        raise OptionError(f"there is no precision {precision!r}. {suggest(precision, _PRECISIONS)}")
    processors = [replace(processor, checked=checked, precision=precision) for processor in cpu.find_targets(target)]
    chosen = read_schedules(schedules or ())
    wishes = Options(
        streams, priority, memory_limit, reuse_memory, no_reuse, pools or {}, pins or {}, (), borrow_outputs
    )
    stage("read")
    forms = read_forms(source, Signature(shapes or {}, dims or {}, constants or {}), gears or ())
    framed = choose_images(image_inputs or {}, forms[0].graph, (strided, mapped))
    graphs = [take_frames(passes.set_input_layouts(form.graph, strided or (), mapped or ()), framed) for form in forms]
    weights, variants, images = cpu.Weights(), list[Variant](), []
    description = describe(graphs[-1 if forms[-1].overridable else 0], weights, donate, in_place)
    description = replace(description, images=framed)
    wishes = replace(wishes, donated=[number for number, port in enumerate(description.inputs) if port.donated])
    for processor, (form, graph) in product(processors, zip(forms, graphs)):
        stage("optimise")
        graph = optimise(graph, processor, Tuner(processor, _compile_candidate) if tune else None)
        stage("build kernels")
        lowered = cpu.lower(graph, description, processor, weights, fuse, chosen if form is forms[0] else {})
        stage("plan memory")
        plan = make_plan(lowered.program, wishes)
        stage("generate code")
        images.append(build_image(cpu.build_entries(plan, description, processor, lowered.measured), processor.machine))
        variant = describe_variant(graph, lowered, plan, processor)
        variants.append(replace(variant, gears=form.gears, overridable=form.overridable))
    return Model(
        Package(
            replace(description, variants=tuple(variants), tables=weights.tables), tuple(images), tuple(weights.arrays)
        )
    )


def _compile_candidate(graph: Graph, target: Any) -> Model:
    return compile(graph, target=target, precision=target.precision)


def optimise(graph: Graph, target: cpu.Target, tuner: Tuner | None = None) -> Graph:
    for step in (
        passes.simplify,
        passes.recognise,
        passes.multiply_codes,
        passes.decompose,
        passes.propagate_layouts,
        passes.simplify,
        passes.fold_scales,
        passes.join_projections,
        lambda graph: cpu.select_kernels(graph, target, tuner),
        passes.simplify,
        passes.settle_views,
    ):
        graph = step(graph)
        if target.checked:
            verify(graph)
    return graph
