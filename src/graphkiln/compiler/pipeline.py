"""Every stage, in order."""

from collections.abc import Callable, Sequence
from itertools import product

from graphkiln import passes
from graphkiln.base import limits
from graphkiln.compiler import stages
from graphkiln.compiler.dump import Dump, open_dump
from graphkiln.compiler.options import Options
from graphkiln.compiler.package import assemble, describe, describe_variant
from graphkiln.compiler.specialisations import Form, read_forms
from graphkiln.compiler.tuning import Tuner
from graphkiln.format.description import Description, Image, Variant
from graphkiln.graph import Graph, verify
from graphkiln.llvm import build_image
from graphkiln.plan import make_plan
from graphkiln.runtime.core.model import Model
from graphkiln.targets import cpu


def read_model(source: object, options: Options) -> list[Form]:
    # First the options of later stages, so that a mistake in them costs no wait.
    cpu.find_targets(options.target, options.precision, options.checked)
    stages.for_the_planner(options)
    stages.announce("read", options)
    return read_forms(source, options)


def build_model(forms: Sequence[Form], options: Options) -> Model:
    """The model, with a variant for each target and form."""
    targets, weights = cpu.find_targets(options.target, options.precision, options.checked), cpu.Weights()
    description, variants = describe(forms, weights, options), []
    for target, form in product(targets, forms):
        dump = open_dump(options.dump_ir, target.name + form.suffix if len(targets) * len(forms) > 1 else None)
        variants.append(_build_variant(form, target, description, weights, options, dump))
    return assemble(description, variants, weights)


@limits.counting(reading=False)
def _build_variant(
    form: Form, target: cpu.Target, description: Description, weights: cpu.Weights, options: Options, dump: Dump
) -> tuple[Variant, Image]:
    dump.stage("read", graph := form.graph)

    stages.announce("optimise", options)
    for name, rewrite in graph_passes(target, Tuner(target, _build_candidate) if options.tune else None):
        dump.stage(name, graph := rewrite(graph))
        if target.checked:
            verify(graph)

    stages.announce("build kernels", options)
    lowered = cpu.lower(graph, description, target, weights, options.fuse, form.schedules)
    dump.stage("groups", lowered.program)

    stages.announce("plan memory", options)
    dump.stage("plan", plan := make_plan(lowered.program, stages.for_the_planner(options, description.inputs)))

    stages.announce("generate code", options)
    entries, labels = cpu.build_entries(plan, description, target, lowered.measured), cpu.label_kernels(plan)
    dump.code(entries, target.machine, labels)
    return describe_variant(form, graph, lowered, plan, target), build_image(entries, target.machine, labels)


def graph_passes(target: cpu.Target, tuner: Tuner | None = None) -> list[tuple[str, Callable[[Graph], Graph]]]:
    return [
        ("widen_halves", passes.widen_halves),
        ("simplify", passes.simplify),
        ("recognise", passes.recognise),
        ("fuse_quantised_products", passes.fuse_quantised_products),
        ("decompose", passes.decompose),
        ("propagate_layouts", passes.propagate_layouts),
        ("simplify", passes.simplify),
        ("fold_scales", passes.fold_scales),
        ("join_projections", passes.join_projections),
        ("select_kernels", lambda graph: cpu.select_kernels(graph, target, tuner)),
        ("simplify", passes.simplify),
        ("materialise_views", passes.materialise_views),
    ]


def _build_candidate(graph: Graph, target: cpu.Target) -> Model:
    return build_model([Form(graph)], Options(target=target, precision=target.precision))  # type: ignore[arg-type]
