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
from graphkiln.frontends.signature import Signature
from graphkiln.frontends.torch.complexes import Complex, constant_of, tensors_of
from graphkiln.frontends.torch.inputs import bind_program
from graphkiln.frontends.torch.interpreter import Context, decompositions, interpret, refuse_unsupported
from graphkiln.frontends.torch.names import input_names, output_names
from graphkiln.frontends.torch.reader import read_program, without_logged_tracebacks
from graphkiln.frontends.torch.scalars import as_tensor
from graphkiln.frontends.torch.small_sizes import demand_larger, specialised, with_gears
from graphkiln.frontends.torch.symbols import is_symbol
from graphkiln.frontends.torch.tensors import check_tensor, to_array
from graphkiln.graph import Graph, Value, label_new_nodes
from graphkiln.ops.state import State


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
    context = Context(scope, State(), torch.initial_seed() % (1 << 31), sizes=bound.sizes, observe=signature.observe)
    context = replace(context, attempt=dry.attempt) if dry else context
    specs = program.graph_signature
    given = [spec.arg.name for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
    values, variables = _state(program, context.state, dry)
    values |= zip(given, bound.values, strict=True)
    results = interpret(program.graph_module, [values[spec.arg.name] for spec in specs.input_specs], context)

    names, outputs, updates = iter(output_names(source)), {}, {}
    for spec, result in zip(specs.output_specs, results, strict=True):
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            updates[f"{list(examples)[given.index(str(spec.target))]}.updated"] = result
        elif spec.target in variables:
            name = variables[spec.target]
            context.state[name] = ops.cast(result, context.state[name].dtype)
        elif spec.kind is OutputKind.USER_OUTPUT and (name := next(names)) and not isinstance(result, str | None):
            if isinstance(result, Complex):
                raise UnsupportedError(f"the output {name!r} is complex. Return torch.view_as_real of it.")
            outputs[name] = as_tensor(result)
    outputs |= updates
    if not outputs and not variables:
        raise ModelError("the program has no outputs")
    graph = Graph(bound.parameters, tuple(outputs.values()), tuple(outputs), measures=tuple(scope.measures))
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


def _state(program: ExportedProgram, state: State, dry: DryTranslation | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The value of each placeholder for a stored tensor, and the variable of each such tensor that a run changes."""
    specs, stored = program.graph_signature, stored_tensors(program)
    mutations = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    targets = {spec.arg.name: str(spec.target) for spec in specs.input_specs if spec.kind is not InputKind.USER_INPUT}
    # Tied tensors have several names and one memory.
    memory = {name: (x.data_ptr(), x.dtype, x.shape, x.stride()) for name, x in stored.items()}
    changed = [str(spec.target) for spec in specs.output_specs if spec.kind in mutations]
    used = {targets.get(node.name) for node in program.graph.find_nodes(op="placeholder") if node.users}
    found: dict[Any, Value | Complex] = {}
    owners: dict[Any, str] = {}
    for name in stored:
        with within(repr(name)):
            if memory[name] in found:
                continue
            if any(memory[name] == memory[other] for other in changed):
                first = to_array(stored[name])
                found[memory[name]], owners[memory[name]] = state.declare(name, first if dry else first.copy()), name
            elif name in used:
                found[memory[name]] = dry.weight(name, stored[name]) if dry else constant_of(stored[name])
                label_new_nodes(tensors_of(found[memory[name]]), name)
    values = {placeholder: found.get(memory.get(name)) for placeholder, name in targets.items()}
    return values, {name: owners[memory[name]] for name in changed}
