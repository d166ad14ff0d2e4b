"""The translation of a functional FX graph's nodes, in order."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from graphkiln import ops
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError, last_resort, within
from graphkiln.frontends.common.adapters import Adapter, Mode
from graphkiln.frontends.common.custom import UserAdapter
from graphkiln.frontends.common.findings import Finding, refuse_operators
from graphkiln.frontends.common.provenance import INPUT, WEIGHT, Provenance
from graphkiln.frontends.common.signature import Observer, SourceNode
from graphkiln.frontends.torch.complexes import Complex, constant_of, is_complex, tensors_of
from graphkiln.frontends.torch.custom import call_registered
from graphkiln.frontends.torch.operators.complex_numbers import find_complex_adapter
from graphkiln.frontends.torch.registry import find_adapter
from graphkiln.frontends.torch.scalars import as_tensor
from graphkiln.frontends.torch.symbols import conform, expression_of
from graphkiln.frontends.torch.tensors import part_type
from graphkiln.graph import Parameter, Value, label_new_nodes
from graphkiln.ops.control.variables import State
from graphkiln.symbolic import Condition, Dim

_STORAGE_ARGUMENTS = {"device", "layout", "pin_memory", "memory_format", "non_blocking"}


@dataclass(frozen=True)
class Context:
    """Where a graph lies. `path` names the nodes that it lies in, and starts the origin of each of its own."""

    scope: ops.Scope
    state: State
    path: str = ""
    # Gives the keys for random numbers where no variable counts them, as in a region.
    draw: Callable[[], Value] | None = None
    # The values of PyTorch's symbols.
    sizes: Mapping[Any, Dim] = field(default_factory=dict)
    # Makes each call's translation in the interpreter's place, as `check` does to carry on past a failure.
    attempt: Callable[[fx.Node, ops.Scope, Callable[[], Any]], Any] | None = None
    observe: Observer | None = None
    provenance: Provenance = field(default_factory=Provenance)
    # The keys so far, by the tracer's label for a draw.
    keys: dict[object, Value] = field(default_factory=dict)

    def new_key(self) -> Value:
        return (self.draw or self.state.draw)()

    def key_for(self, node: fx.Node) -> Value:
        """Nodes with one label get one key, as a dropout and its recomputation must."""
        if (label := node.meta.get("draw")) is None:
            return self.new_key()
        return self.keys.get(label) or self.keys.setdefault(label, self.new_key())


def draws_from(key: Value) -> Callable[[], Value]:
    """Many keys from one. An odd multiplier spreads those of neighbouring keys far apart."""
    counts = itertools.count(1)
    return lambda: key * 0x5851F42D4C957F2D + next(counts)


def interpret(module: fx.GraphModule, arguments: Sequence[Any], context: Context) -> list[Any]:
    """The graph's results, given a `Value`, `Dim` or Python constant for each placeholder."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in () if context.path else values:
        _note_placeholder(node, tensors_of(values[node]), context.provenance)
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        origin, measured, mark = context.path + node.name, len(context.scope.measures), context.provenance.mark()
        with within(f"node {node.name!r} ({name_of(node)})"):
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                result = constant_of(found) if isinstance(found, torch.Tensor) else found
            else:
                call = functools.partial(_call, node, values, replace(context, path=f"{origin}/"))
                result = context.attempt(node, context.scope, call) if context.attempt else call()
            result = _checked(node, result, context)
        label_new_nodes([*tensors_of(result), *context.scope.measures[measured:]], origin, nested=True)
        values[node] = result
        operands = tensors_of([values[x] for x in node.all_input_nodes])
        kind = "get_attr" if node.op == "get_attr" else name_of(node)
        context.provenance.add(origin, kind, operands, _by_name(node.name, result), mark)
        if context.observe and not context.path:
            tensors = {node.name: result} if isinstance(result, Value) else {}
            context.observe(SourceNode(node.name, name_of(node), tuple(x.name for x in node.all_input_nodes), tensors))
    outputs = fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def _by_name(name: str, result: Any) -> dict[str, list[Value]]:
    if isinstance(result, list | tuple):
        return {f"{name}[{number}]": tensors_of(x) for number, x in enumerate(result)}
    return {name: tensors_of(result)}


def _note_placeholder(node: fx.Node, tensors: Sequence[Value], provenance: Provenance) -> None:
    """It has a name in the graph, and may have another in the module's state or among the model's inputs."""
    stored = [ops.source_of(x) for x in tensors]
    kind = INPUT if any(isinstance(x.op, Parameter) for x in stored) else WEIGHT
    name = next((x.node.origin for x in stored if x.node.origin), node.name)
    provenance.add_given(name, kind, tensors, alias=node.name)


def name_of(node: fx.Node) -> str:
    """The registry's key for a node's operator."""
    target = node.target
    if isinstance(target, str | torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.__name__}"
    return f"{str(getattr(target, '__module__', '')).lstrip('_')}.{getattr(target, '__name__', target)}"


def _named_arguments(node: fx.Node) -> list[tuple[str, Any]]:
    """The positional arguments, with their names in the schema if there is one."""
    names = [x.name for x in node.target._schema.arguments] if isinstance(node.target, torch._ops.OpOverload) else []
    return list(zip(names or [""] * len(node.args), node.args))


def _is_complex(node: fx.Node) -> bool:
    return any(is_complex(x.meta.get("val")) for x in (node, *node.all_input_nodes))


def find_call(node: fx.Node) -> Adapter | None:
    if node.target is operator.getitem:
        return operator.getitem
    if _is_complex(node):
        return find_complex_adapter(name_of(node))
    schema = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    given = {x.name: x.default_value for x in schema} | dict(_named_arguments(node)) | dict(node.kwargs)
    mode: Mode = "training" if given.get("training") or given.get("train") else "inference"
    return find_adapter(name_of(node), mode) if node.op == "call_function" else None


def _call(node: fx.Node, values: dict[fx.Node, Any], context: Context) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [convert(item) for item in x]
        return values[x] if isinstance(x, fx.Node) else part_type(x) if isinstance(x, torch.dtype) else x

    if (adapter := find_call(node)) is None:
        return refuse_operators([_missing(node)])
    if isinstance(adapter, UserAdapter):
        return call_registered(adapter, node, convert, _STORAGE_ARGUMENTS)
    args = [convert(x) for name, x in _named_arguments(node) if name not in _STORAGE_ARGUMENTS]
    kwargs = {name: convert(x) for name, x in node.kwargs.items() if name not in _STORAGE_ARGUMENTS}
    special: dict[str, Callable[[], Any]] = {
        "scope": lambda: context.scope,
        "draw": lambda: functools.partial(context.key_for, node),
        "result": lambda: _dtypes(node.meta.get("val")),
        "context": lambda: context,
        "node": lambda: node,
    }
    if isinstance(node.target, torch._ops.OpOverload) and "assert" not in name_of(node):
        args = [as_tensor(x) if isinstance(x, Condition) else x for x in args]
    with last_resort():
        return adapter(*args, **kwargs, **{name: special[name]() for name in _keywords(adapter) if name in special})


@functools.cache
def _keywords(adapter: Adapter) -> list[str]:
    return [x.name for x in inspect.signature(adapter).parameters.values() if x.kind is x.KEYWORD_ONLY]


def _dtypes(example: Any) -> Any:
    if isinstance(example, list | tuple):
        return tuple(map(_dtypes, example))
    return part_type(example.dtype) if isinstance(example, torch.Tensor) else None


def _checked(node: fx.Node, result: Any, context: Context) -> Any:
    """One of several results is checked by the node that picks it out."""
    example = node.meta.get("val")
    if not node.users or not isinstance(example, torch.Tensor):
        return result
    if not isinstance(result, Complex):
        return _conformed(result, example, context)
    parts = result.map(lambda part: _conformed(part, example, context))
    if example.is_complex():
        return parts
    # A conversion to a real type.
    return parts.real | parts.imag if parts.real.dtype is BOOL else parts.real


def _conformed(result: Any, example: torch.Tensor, context: Context) -> Value:
    dtype = part_type(example.dtype)
    if not isinstance(result, Value) or result.dtype is not dtype or result.rank != example.ndim:
        given = result.type if isinstance(result, Value) else result
        raise ModelError(f"its adapter gives {given}, but PyTorch gives {dtype}{list(example.shape)}")
    # PyTorch knows more of the sizes, such as that x[:n] has n rows, and later nodes rely on what it knows.
    sizes = [expression_of(n) for n in example.shape]
    return conform(None, result, sizes, context.sizes, context.scope)


def nodes_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """The calls in a graph and in those nested in it."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            yield from (node for node in inner.graph.nodes if node.op.startswith("call"))


def is_random(module: fx.GraphModule) -> bool:
    return any("draw" in _keywords(adapter) for adapter in map(find_call, nodes_in(module)) if adapter)


def refuse_unsupported(module: fx.GraphModule) -> None:
    """Raise one error for all the operators that have no adapter."""
    refuse_operators(missing_operators(module))


def _missing(node: fx.Node) -> Finding:
    return Finding("operator", f"{name_of(node)} of complex numbers" if _is_complex(node) else name_of(node), node.name)


def missing_operators(module: fx.GraphModule) -> list[Finding]:
    return [_missing(node) for node in nodes_in(module) if find_call(node) is None]
