"""A dry translation of a program, with stand-ins for its weights, that carries on past the nodes that fail."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graphkiln import ops
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.common.findings import Survey, finding_of
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.common.support_check import SMALL, DryRun, NoStandInError, unread
from graphkiln.frontends.torch.complexes import Complex, constant_of
from graphkiln.frontends.torch.interpreter import find_call, missing_operators, name_of, nodes_in
from graphkiln.frontends.torch.programs import (
    DryTranslation,
    as_program,
    example_inputs,
    make_functional,
    stored_tensors,
    translate_program,
)
from graphkiln.frontends.torch.reader import read_program
from graphkiln.frontends.torch.tensors import element_type, part_type


def survey_model(source: object, signature: Signature) -> Survey:
    source = read_program(Path(source), SMALL) if isinstance(source, str | os.PathLike) else as_program(source)
    program, examples = make_functional(source, signature), example_inputs(source)
    nodes = list(nodes_in(program.graph_module))
    run = DryRun(survey := Survey(len(nodes)))
    for name, example in examples.items():
        _note_types(survey, example, name, "input")
    used = {x.name for x in program.graph.find_nodes(op="placeholder") if x.users}
    stored = stored_tensors(program)
    for spec in program.graph_signature.input_specs:
        if spec.arg.name in used and spec.target in stored:
            _note_types(survey, stored[spec.target], spec.target, "parameter")
    with run.running("forward"):
        blocked = bool(survey.findings)
        survey.findings += missing_operators(program.graph_module)
        if blocked:
            raise NoStandInError
        translate_program(source, program, signature, DryTranslation(partial(_attempt, run), _weight))
    if not run.finished:
        for node in nodes:
            _note_types(survey, node.meta.get("val"), node.name, "node")
    return survey


def _weight(name: str, tensor: torch.Tensor) -> Any:
    return _stand_in(name, tensor) if tensor.nbytes > SMALL else constant_of(tensor)


def _note_types(survey: Survey, example: Any, name: str, where: str) -> None:
    for x in example if isinstance(example, list | tuple) else [example]:
        try:
            if isinstance(x, torch.Tensor):
                (element_type if where == "input" else part_type)(x.dtype)
        except UnsupportedError as error:
            if (finding := finding_of(error, name, where=where)) not in survey.findings:
                survey.findings.append(finding)


def _stand_in(name: str, example: Any) -> Any:
    if isinstance(example, list | tuple):
        return [_stand_in(f"{name}[{number}]", x) for number, x in enumerate(example)]
    if isinstance(example, torch.Tensor):
        part = partial(unread, dtype=part_type(example.dtype), shape=example.shape)
        return Complex(part(f"{name}.real"), part(f"{name}.imag")) if example.is_complex() else part(name)
    if example is not None:
        raise NoStandInError
    return None


def _attempt(run: DryRun, node: fx.Node, scope: ops.Scope, translate: Callable[[], Any]) -> Any:
    guess = partial(_stand_in, node.name, node.meta.get("val"))
    if find_call(node) is None:
        return run.skip(node, guess)
    return run.attempt(node, (node.name, name_of(node)), scope, translate, guess)
