"""From a .mindir file to its functions, with every name checked."""

import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError, UnsupportedError, within
from graphkiln.base.once import once
from graphkiln.format.kinds import HEAD_BYTES, Kind
from graphkiln.frontends.common.files import Storage, read_message, refuse_repeats
from graphkiln.frontends.mindir.literals import port_type, read_tensor, read_type
from graphkiln.frontends.mindir.messages import Message, Model

# That of MindSpore 2.10.
_NEWEST_REVISION = 3
_CUT = "it is cut short, damaged, or not a MindIR model"
# The first bytes that MindSpore writes with AES-GCM, AES-CBC and SM4-CBC.
_ENCRYPTED = (b"\xd8\x5e\x3a\x7f", b"\xd9\x5e\x3a\x7f", b"\xda\x5e\x3a\x7f")


@dataclass(frozen=True)
class Node:
    """A primitive applied to inputs or, with no `operator`, a call of the first input on the rest."""

    name: str
    origin: str
    operator: str | None
    inputs: tuple[str, ...]
    attributes: Mapping[str, Message] = field(default_factory=dict)
    recorded: Any = None

    @property
    def place(self) -> str:
        return f"node {self.origin!r} ({self.operator or 'a call'})"


@dataclass(frozen=True)
class Body:
    name: str
    inputs: tuple[str, ...]
    nodes: Mapping[str, Node]
    output: str

    @once
    def mentions(self) -> set[str]:
        return {self.output, *(name for node in self.nodes.values() for name in node.inputs)}

    @once
    def tail(self) -> tuple[Node | None, set[str]]:
        """The call whose result is the graph's, if only ordering follows it, and the names that hang on that call."""
        call = self.nodes.get(self.output)
        while call and call.operator == "Depend" and call.inputs:
            call = self.nodes.get(call.inputs[0])
        if not call or call.operator:
            return None, set()
        later = {call.name}
        for node in self.nodes.values():
            if later.intersection(node.inputs):
                if node.operator not in ("UpdateState", "Depend", "MakeTuple"):
                    return None, set()
                later.add(node.name)
        return call, later


@dataclass(frozen=True)
class Program:
    """`keys` gives the ref_key for the name of each parameter, and `parameters` the value for each key."""

    main: Body
    input_types: tuple[Any, ...]
    functions: Mapping[str, Body]
    constants: Mapping[str, Message]
    keys: Mapping[str, str]
    parameters: Mapping[str, Array]
    storage: Storage

    @property
    def nodes(self) -> list[Node]:
        return [node for body in self.functions.values() for node in body.nodes.values()]

    def reach(self, names: Iterable[str], avoiding: Set[str] = frozenset()) -> set[str]:
        """The functions among `names`, and all that they lead to."""
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) in self.functions and name not in found and name not in avoiding:
                found.add(name)
                pending += self.functions[name].mentions & self.functions.keys()
        return found

    def cycle(self, name: str, avoiding: Set[str]) -> set[str]:
        """The functions on any path from this one back to itself."""
        ahead = self.reach(self.functions[name].mentions, avoiding)
        return {x for x in ahead if name in self.reach([x], avoiding)} if name in ahead else set()


def read_program(path: Path) -> Program:
    storage = Storage(path)
    return assemble(parse_model(read_message(path, Kind.MINDIR)), storage, partial(read_tensor, storage=storage))


def assemble(model: Message, storage: Storage, read_parameter: Callable[[Message], Array]) -> Program:
    graphs = [model.graph, *model.functions]
    primitives = _by_name("primitives", ((x.name, x) for x in model.primitives))
    # A constant is stored in the first graph that uses it, and serves them all.
    stored = (node for graph in graphs for node in graph.node if node.op_type == "Constant")
    constants = _by_name("constants", ((x.output[0], x.attribute[0]) for x in stored if x.output and x.attribute))
    keys, parameters = dict[str, str](), dict[str, Array]()
    for tensor in (x for graph in graphs for x in graph.parameter):
        key = keys[str(tensor.name)] = str(tensor.ref_key or short_name(str(tensor.name)))
        with within(f"parameter {key!r}"):
            if key in parameters:
                raise ModelError("another has the same name")
            parameters[key] = read_parameter(tensor)
    shared = [*constants, *(str(x.name) for graph in graphs for x in (graph, *graph.parameter))]
    refuse_repeats("graphs, parameters or constants", shared)
    bodies = list(map(partial(_body, primitives=primitives, shared=set(shared)), graphs))
    types = tuple(map(port_type, model.graph.input))
    return Program(bodies[0], types, {body.name: body for body in bodies}, constants, keys, parameters, storage)


def _by_name(what: str, pairs: Iterable[tuple[str, Message]]) -> dict[str, Message]:
    found: dict[str, Message] = {}
    for name, message in pairs:
        if (first := found.setdefault(str(name), message)) is not message and first != message:
            raise ModelError(f"two different {what} have the name {name!r}")
    return found


def short_name(name: str) -> str:
    """A name without that of its graph."""
    return name.partition(":")[2] or name


def parse_model(data: bytes | memoryview) -> Message:
    model = Model()
    if bytes(data[:HEAD_BYTES]).startswith(_ENCRYPTED):
        raise UnsupportedError("the file is encrypted. Export the model again without enc_key.")
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"the file cannot be parsed: {_CUT}") from None
    if not re.match(r"[01]\b|\D|$", str(model.ir_version)) or model.mind_ir_version > _NEWEST_REVISION:
        raise UnsupportedError(
            f"the file has MindIR version {model.ir_version}, revision {model.mind_ir_version}, and this graphkiln "
            f"reads up to version 1, revision {_NEWEST_REVISION}. Upgrade graphkiln, or export with MindSpore 2.10."
        )
    if not model.HasField("graph"):
        raise ModelError(f"the model has no graph: {_CUT}")
    if model.HasField("little_endian") and not model.little_endian:
        raise UnsupportedError("the file was written on a big-endian machine")
    if model.graph.map_parameter:
        raise UnsupportedError("map parameters are not supported")
    return model


def _body(graph: Message, primitives: Mapping[str, Message], shared: Set[str]) -> Body:
    inputs, nodes = tuple(str(x.name) for x in graph.input), dict[str, Node]()
    refuse_repeats("values", [*inputs, *(name for x in graph.node if x.op_type != "Constant" for name in x.output)])
    own = set(inputs)
    for message in graph.node:
        if len(message.output) != 1:
            raise ModelError(f"node {message.name!r} must have one output: {_CUT}")
        if message.op_type != "Constant":
            node = _node(message, primitives)
            # Protobuf has no end mark, so a file that is cut between two graphs or primitives parses, and ends up here.
            for name in node.inputs:
                if name not in own and name not in shared:
                    raise ModelError(f"node {node.origin!r} uses {name!r}, {_undefined(name, graph)}")
            nodes[node.name] = node
            own.add(node.name)
    if len(graph.output) != 1 or not ((output := str(graph.output[0].name)) in own or output in shared):
        raise ModelError(f"graph {graph.name!r} must have one output, which it defines: {_CUT}")
    return Body(str(graph.name), inputs, nodes, output)


def _undefined(name: str, graph: Message) -> str:
    """Why a node cannot use a name."""
    operands = {str(node.output[0]): list(map(str, node.input)) for node in graph.node if node.output}
    try:
        TopologicalSorter(operands).prepare()
    except CycleError as error:
        return f"and the graph has a cycle through {error.args[1][0]!r}"
    return "which only a later node defines" if name in operands else f"which the file does not define: {_CUT}"


def _node(node: Message, primitives: Mapping[str, Message]) -> Node:
    name, inputs, target = str(node.output[0]), tuple(map(str, node.input)), str(node.op_type).removeprefix("REF::")
    origin = str(node.domain or name)
    if target == node.op_type:
        raise UnsupportedError(f"node {origin!r} names its operator as early releases did. Export the model again.")
    if target not in primitives:
        return Node(name, origin, None, (target, *inputs))
    primitive, recorded = primitives[target], next((read_type(x) for x in node.attribute if x.name == "shape"), None)
    return Node(name, origin, str(primitive.op_type), inputs, {str(x.name): x for x in primitive.attribute}, recorded)
