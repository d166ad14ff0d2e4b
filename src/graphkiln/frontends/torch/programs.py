"""From an ExportedProgram to a graph: its state, inputs and outputs."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch._export.utils import _get_shape_env_from_gm
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError, within
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.torch.complexes import Complex
from graphkiln.frontends.torch.decompositions import decompositions
from graphkiln.frontends.torch.inputs import bind_program
from graphkiln.frontends.torch.interpreter import Context, interpret, refuse_unsupported
from graphkiln.frontends.torch.names import input_names, output_names
from graphkiln.frontends.torch.reader import read_program, without_logged_tracebacks
from graphkiln.frontends.torch.scalars import as_tensor
from graphkiln.frontends.torch.small_sizes import demand_larger, specialised, with_gears
from graphkiln.frontends.torch.storage import Owners, Values
from graphkiln.frontends.torch.symbols import is_symbol
from graphkiln.frontends.torch.tensors import check_tensor
from graphkiln.graph import Graph, Value
from graphkiln.ops.control.variables import State


@dataclass(frozen=True)
class DryTranslation:
    """What `check` does in place of translating a node, and of copying a weight."""

    attempt: Callable[[torch.fx.Node, ops.Scope, Callable[[], Any]], Any]
    weight: Callable[[str, torch.Tensor], Value | Complex]


def import_program(source: object, signature: Signature) -> Graph:
    """The graph of a program or its file. The program is left as it was, and the graph shares no memory with it."""
    if isinstance(source, str | os.PathLike):
        with within(os.fspath(source)):
            return import_program(read_program(Path(source)), signature)
    program = make_functional(source := as_program(source), signature)
    refuse_unsupported(program.graph_module)
    return with_gears(translate_program(source, program, signature))


def translate_program(
    source: ExportedProgram, program: ExportedProgram, signature: Signature, dry: DryTranslation | None = None
) -> Graph:
    """`program` is the functional form of `source`."""
    scope, examples = ops.Scope(), example_inputs(source)
    bound = bind_program(source, examples, signature, scope)
    demand_larger(source, bound.sizes, scope)
    context = Context(scope, State(), sizes=bound.sizes, observe=signature.observe)
    context = replace(context, attempt=dry.attempt) if dry else context
    specs = program.graph_signature
    given = [spec.arg.name for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
    stored, changed = stored_tensors(program), _changed(program)
    tensors = _declare(program, context.state, signature.variables, dry)
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    targets = {spec.arg.name: str(spec.target) for spec in specs.input_specs if spec.kind is not InputKind.USER_INPUT}
    tensors.refuse_overlaps(map(stored.__getitem__, changed), (stored[targets[n]] for n in used & targets.keys()))
    values: dict[str, Any] = dict.fromkeys(targets)
    for placeholder, name in targets.items():
        with within(repr(name)):
            values[placeholder] = tensors.get(stored[name], name) if placeholder in used else None
    values |= zip(given, bound.values, strict=True)
    results = interpret(program.graph_module, [values[spec.arg.name] for spec in specs.input_specs], context)

    names, outputs, updates = iter(output_names(source)), {}, {}
    for spec, result in zip(specs.output_specs, results, strict=True):
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            updates[f"{list(examples)[given.index(str(spec.target))]}.updated"] = result
        elif spec.target in changed:
            tensors.set(stored[spec.target], result)
        elif spec.kind is OutputKind.USER_OUTPUT and (name := next(names)) and not isinstance(result, str | None):
            if isinstance(result, Complex):
                raise UnsupportedError(f"the output {name!r} is complex. Return torch.view_as_real of it.")
            outputs[name] = as_tensor(result)
    outputs |= updates
    if not outputs and not changed:
        raise ModelError("the program has no outputs")
    graph = Graph(bound.parameters, tuple(outputs.values()), tuple(outputs), measures=tuple(scope.measures))
    frozen = (name for node, name in targets.items() if node in used and name in program.state_dict)
    graph = replace(graph, frozen=tuple(name for name in frozen if name not in context.state))
    return context.provenance.attach(context.state.close(graph))


def as_program(source: object) -> ExportedProgram:
    if not isinstance(source, ExportedProgram):
        raise ModelError(
            f"cannot compile a {type(source).__name__}, since it has no graph yet. Give "
            'torch.export.export(module, inputs), or use torch.compile(module, backend="graphkiln").'
        )
    return source


def example_inputs(program: ExportedProgram) -> dict[str, Any]:
    """Each input by name, as a fake tensor, a SymInt or a constant."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    arguments = [spec.arg for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    examples = [x.value if isinstance(x, ConstantArgument) else nodes[x.name].meta["val"] for x in arguments]
    return dict(zip(input_names(program, [x.name for x in arguments]), examples, strict=True))


def stored_tensors(program: ExportedProgram) -> Mapping[str, Any]:
    return {**program.constants, **program.state_dict}


def make_functional(program: ExportedProgram, signature: Signature) -> ExportedProgram:
    """A copy with no operator that works in place, no autocast or no_grad blocks, and few that lack an adapter."""
    for name, tensor in stored_tensors(program).items():
        with within(repr(name)):
            if not isinstance(tensor, torch.Tensor):
                raise UnsupportedError(f"a program cannot hold a {type(tensor).__name__}")
            check_tensor(tensor)
    program = specialised(program, example_inputs(program), signature)
    # Loading a file lists derived sizes among the symbols, and PyTorch's own decomposition then trips over them.
    env = _get_shape_env_from_gm(program.graph_module)
    ranges = env.var_to_range if env else {}
    derived = {size: ranges.pop(size) for size in list(ranges) if not is_symbol(size)}
    try:
        with warnings.catch_warnings(action="ignore"), without_logged_tracebacks():
            functional: ExportedProgram = program.run_decompositions(decompositions())
    except Exception as error:  # PyTorch has no one class for these.
        raise UnsupportedError(f"PyTorch cannot decompose the program: {error}") from error
    finally:
        ranges.update(derived)
    return functional


def _changed(program: ExportedProgram) -> list[str]:
    mutations = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return [str(spec.target) for spec in program.graph_signature.output_specs if spec.kind in mutations]


def _declare(program: ExportedProgram, state: State, everything: bool, dry: DryTranslation | None) -> Values:
    """The stored tensors that a run changes are variables, and with `everything` all those of the state dict."""
    stored = {**program.state_dict, **program.constants}
    owners = Owners(stored.values())
    variable = {owners.of(stored[name]) for name in (*_changed(program), *(program.state_dict if everything else ()))}
    values = Values(owners, state, dry.weight) if dry else Values(owners, state)
    public = program.state_dict.keys() - set(program.graph_signature.non_persistent_buffers)
    values.declare({name: x for name, x in stored.items() if owners.of(x) in variable}, public, copy=not dry)
    return values
