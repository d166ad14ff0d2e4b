"""A dry translation of a .mindir file, with stand-ins for its weights, that carries on past the nodes that fail."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import UnsupportedError
from graphkiln.base.reading import Kind
from graphkiln.frontends.common.findings import Survey, finding_of
from graphkiln.frontends.common.read_without_weights import Layout, skim
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.common.support_check import SMALL, DryRun, NoStandInError, unread
from graphkiln.frontends.mindir.importer import missing_operators, possible_variables, translate_program
from graphkiln.frontends.mindir.interpreter import is_supported
from graphkiln.frontends.mindir.literals import Recorded, element_type, read_tensor
from graphkiln.frontends.mindir.messages import Message, Model
from graphkiln.frontends.mindir.reader import Node, Program, assemble, parse_model, short_name
from graphkiln.frontends.mindir.trees import Slot, leaves, map_leaves


def _external(location: str, offset: int, length: int) -> bytes:
    tensor = Model().graph.parameter.add(external_data={"location": location, "offset": offset, "length": length})
    return bytes(tensor.SerializeToString())


# The numbers are those in messages.py.
_LAYOUT = Layout(
    {
        "Model": {7: "Graph", 8: "Graph"},
        "Graph": {1: "Node", 3: "Tensor"},
        "Node": {5: "Attribute"},
        "Attribute": {6: "Tensor", 12: "Tensor"},
    },
    {9},
    _external,
)


def survey_model(source: str | os.PathLike[str], signature: Signature) -> Survey:
    data, storage = skim(Path(source), Kind.MINDIR, _LAYOUT)
    survey = Survey()

    def read(tensor: Message) -> Array:
        try:
            return read_tensor(tensor, storage)
        except UnsupportedError as error:
            survey.findings.append(finding_of(error, str(tensor.ref_key or short_name(tensor.name)), where="parameter"))
            return np.zeros(())

    program = assemble(parse_model(data), storage, read)
    for name, recorded in zip(program.main.inputs, program.input_types):
        _note_types(survey, recorded, short_name(name), "input")
    nodes = [node for node in program.nodes if node.operator]
    run = DryRun(survey, doubtful=bool(storage.missing))
    with run.running(program.main.name):
        survey.nodes, blocked = len(nodes), bool(survey.findings)
        survey.findings += missing_operators(program)
        if blocked:
            raise NoStandInError
        variables, known = possible_variables(program), _stand_ins(program, bool(storage.missing))
        translate_program(program, signature, variables, variables, known=known, attempt=partial(_attempt, run))
    if not run.finished:
        for node in nodes:
            _note_types(survey, node.recorded, node.origin, "node")
    survey.notes += storage.missing.values()
    return survey


def _note_types(survey: Survey, recorded: Any, name: str, where: str) -> None:
    for code in {x.code for x in leaves(recorded).values() if isinstance(x, Recorded) and x.code}:
        try:
            element_type(code)
        except UnsupportedError as error:
            if (finding := finding_of(error, name, where=where)) not in survey.findings:
                survey.findings.append(finding)


def _stand_ins(program: Program, all_parameters: bool) -> dict[str | Slot, Any]:
    arrays: dict[str | Slot, Array] = {
        Slot(key): array for key, array in program.parameters.items() if all_parameters or array.nbytes > SMALL
    }
    for name, attribute in program.constants.items():
        if (tensor := attribute.tensors[0] if attribute.tensors else attribute.t).HasField("external_data"):
            arrays[name] = read_tensor(tensor, program.storage)
    return {name: unread(str(name), dtype_of(array.dtype), array.shape) for name, array in arrays.items()}


def _attempt(run: DryRun, node: Node, scope: ops.Scope, translate: Callable[[], Any]) -> Any:
    def stand_in(path: tuple[object, ...], x: Any) -> Any:
        if not isinstance(x, Recorded) or x.shape is None or x.is_host:
            raise NoStandInError
        return unread(f"{node.name}{list(path)}", x.dtype, x.shape)

    guess = partial(map_leaves, node.recorded, stand_in)
    if not is_supported(node):
        return run.skip(node, guess)
    return run.attempt(node, (node.origin, node.operator or ""), scope, translate, guess)
