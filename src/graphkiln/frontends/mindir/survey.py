"""What the survey behind `check` needs to know of a .mindir file."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.base.errors import UnsupportedError
from graphkiln.format.kinds import Kind
from graphkiln.frontends.common.read_without_weights import SMALL, Layout, skim, unread
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.common.survey import NoStandInError, RecordedType, Step, Subject, Survey, Thunk
from graphkiln.frontends.mindir.importer import missing_operators, possible_variables, translate_program
from graphkiln.frontends.mindir.interpreter import is_supported
from graphkiln.frontends.mindir.literals import Recorded, element_type, read_tensor
from graphkiln.frontends.mindir.messages import Message, Model
from graphkiln.frontends.mindir.reader import Node, Program, assemble, parse_model, short_name
from graphkiln.frontends.mindir.trees import Slot, leaves, map_leaves


def _external(location: str, offset: int, length: int) -> Message:
    return Model().graph.parameter.add(external_data={"location": location, "offset": offset, "length": length})


def open_subject(source: str | os.PathLike[str], signature: Signature, survey: Survey) -> Subject:
    data, storage = skim(Path(source), Kind.MINDIR, Layout(Model.DESCRIPTOR, {"raw_data"}, _external))
    survey.missing_files = storage.missing

    def read(tensor: Message) -> Array:
        with survey.noting(tensor.ref_key or short_name(tensor.name), "parameter", UnsupportedError):
            return read_tensor(tensor, storage)
        return np.zeros(())

    def attempt(node: Node, scope: ops.Scope, work: Thunk) -> Any:
        guess = partial(map_leaves, node.recorded, partial(_guess, node))
        step = Step(node, node.origin, node.operator or "", work if is_supported(node) else None, guess)
        return survey.attempt(step, scope)

    def translate() -> None:
        variables, known = possible_variables(program), _stand_ins(program, bool(storage.missing))
        translate_program(program, signature, variables, variables, known=known, attempt=attempt)

    program = assemble(parse_model(data), storage, read)
    nodes, inputs = [node for node in program.nodes if node.operator], zip(program.main.inputs, program.input_types)
    given = (x for name, recorded in inputs for x in _types(recorded, short_name(name), "input"))
    results = (x for node in nodes for x in _types(node.recorded, node.origin, "node"))
    return Subject(program.main.name, len(nodes), missing_operators(program), translate, given, results)


def _types(recorded: Any, name: str, where: str) -> Iterator[RecordedType]:
    codes = (x.code for x in leaves(recorded).values() if isinstance(x, Recorded) and x.code)
    return ((name, where, partial(element_type, code)) for code in codes)


def _stand_ins(program: Program, all_parameters: bool) -> dict[str | Slot, Any]:
    arrays: dict[str | Slot, Array] = {
        Slot(key): array for key, array in program.parameters.items() if all_parameters or array.nbytes > SMALL
    }
    for name, attribute in program.constants.items():
        if (tensor := attribute.tensors[0] if attribute.tensors else attribute.t).HasField("external_data"):
            arrays[name] = read_tensor(tensor, program.storage)
    return {name: unread(str(name), dtype_of(array.dtype), array.shape) for name, array in arrays.items()}


def _guess(node: Node, path: tuple[object, ...], x: Any) -> Any:
    if not isinstance(x, Recorded) or x.shape is None or x.is_host:
        raise NoStandInError
    return unread(f"{node.name}{list(path)}", x.dtype, x.shape)
