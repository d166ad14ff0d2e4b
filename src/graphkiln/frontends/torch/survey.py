"""What the survey behind `check` needs to know of an exported program."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graphkiln import ops
from graphkiln.frontends.common.read_without_weights import SMALL, unread
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.common.survey import NoStandInError, RecordedType, Step, Subject, Survey, Thunk
from graphkiln.frontends.torch import programs
from graphkiln.frontends.torch.complexes import Complex, constant_of
from graphkiln.frontends.torch.interpreter import find_call, missing_operators, name_of, nodes_in
from graphkiln.frontends.torch.reader import read_program
from graphkiln.frontends.torch.tensors import element_type, part_type


def open_subject(source: object, signature: Signature, survey: Survey) -> Subject:
    def attempt(node: fx.Node, scope: ops.Scope, work: Thunk) -> Any:
        guess = partial(_stand_in, node.name, node.meta.get("val"))
        return survey.attempt(Step(node, node.name, name_of(node), work if find_call(node) else None, guess), scope)

    source = read_program(Path(source), SMALL) if isinstance(source, str | os.PathLike) else programs.as_program(source)
    program = programs.make_functional(source, signature)
    nodes, stored = list(nodes_in(program.graph_module)), programs.stored_tensors(program)
    given = [x for name, example in programs.example_inputs(source).items() for x in _types(example, name, "input")]
    used = {x.name for x in program.graph.find_nodes(op="placeholder") if x.users}
    for spec in program.graph_signature.input_specs:
        if spec.arg.name in used and spec.target in stored:
            given += _types(stored[spec.target], spec.target, "parameter")
    results = (x for node in nodes for x in _types(node.meta.get("val"), node.name, "node"))
    dry = programs.DryTranslation(attempt, _weight)
    translate = partial(programs.translate_program, source, program, signature, dry)
    return Subject("forward", len(nodes), missing_operators(program.graph_module), translate, given, results)


def _types(example: Any, name: str, where: str) -> Iterator[RecordedType]:
    for x in example if isinstance(example, list | tuple) else [example]:
        if isinstance(x, torch.Tensor):
            yield name, where, partial(element_type if where == "input" else part_type, x.dtype)


def _weight(name: str, tensor: torch.Tensor) -> Any:
    return _stand_in(name, tensor) if tensor.nbytes > SMALL else constant_of(tensor)


def _stand_in(name: str, example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [_stand_in(f"{name}[{number}]", x) for number, x in enumerate(example)]
    if isinstance(example, torch.Tensor):
        part = partial(unread, dtype=part_type(example.dtype), shape=example.shape)
        return Complex(part(f"{name}.real"), part(f"{name}.imag")) if example.is_complex() else part(name)
    if example is not None:
        raise NoStandInError
    return None
