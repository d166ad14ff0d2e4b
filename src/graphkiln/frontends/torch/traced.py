"""From one of AOTAutograd's graphs, which torch.compile hands to a backend, to a graph.

Our inputs and outputs are contiguous, and PyTorch's may have their axes in any order. So each crosses with its axes
in the order of its memory, and is transposed inside the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64, I64
from graphkiln.base.errors import within
from graphkiln.frontends.torch.complexes import constant_of, from_pairs, tensors_of, to_pairs
from graphkiln.frontends.torch.interpreter import Context, draws_from, interpret
from graphkiln.frontends.torch.scalars import as_number, as_tensor
from graphkiln.frontends.torch.symbols import bounds_of, conform, expression_of, is_integer, is_symbol, to_dim
from graphkiln.frontends.torch.tensors import check_tensor, part_type
from graphkiln.graph import Graph, Value, label_new_nodes, parameter, walk
from graphkiln.ops.control.variables import State
from graphkiln.symbolic import Dim

# The input from which a graph draws its random numbers.
KEY = "random.key"
# A size that depends on data has no example, and any usual one shows the order of the axes.
_USUAL = 16


@dataclass(frozen=True)
class Crossing:
    """An argument or result. `order` lists a tensor's axes from the outermost in memory, and is None for a number.

    A complex tensor crosses as a real one, with its parts along one more axis. A number that is a `size` crosses as
    the length of an empty array, so that it is known before the run.
    """

    name: str
    position: int
    order: tuple[int, ...] | None
    strided: bool = False
    complex: bool = False
    size: bool = False


@dataclass(frozen=True)
class Traced:
    graph: Graph
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    random: bool


def import_traced(
    module: fx.GraphModule, frozen: Mapping[int, torch.Tensor] | None = None, attempt: Callable[..., Any] | None = None
) -> Traced:
    """`frozen` gives the arguments, by position, that are to be constants. The results must be distinct nodes."""
    key, known = parameter(KEY, I64, ()), dict[Any, Dim]()
    context = Context(ops.Scope(), State(), draw=draws_from(key), sizes=known, attempt=attempt)
    inputs, arguments = _bind(module.graph.find_nodes(op="placeholder"), frozen or {}, known, context.scope)
    results = zip(module.graph.output_node().all_input_nodes, interpret(module, arguments, context), strict=True)
    outputs = dict(_output(position, node.meta["val"], y) for position, (node, y) in enumerate(results))
    random = key.node in walk([*outputs.values(), *context.scope.measures])
    parameters, names = (*inputs.values(), *([key] if random else [])), tuple(x.name for x in outputs)
    graph = Graph(parameters, tuple(outputs.values()), names, measures=tuple(context.scope.measures))
    return Traced(graph, tuple(inputs), tuple(outputs), random)


def _bind(
    nodes: Sequence[fx.Node], frozen: Mapping[int, torch.Tensor], known: dict[Any, Dim], scope: ops.Scope
) -> tuple[dict[Crossing, Value], list[Any]]:
    """The graph's parameters, and the value of each placeholder. `known` gains the values of PyTorch's symbols."""
    examples = [node.meta.get("val") for node in nodes]
    inputs, values = dict[Crossing, Value](), list[Any](examples)
    # Tensors go first, since a symbol's value comes from a shape if it can, even that of a tensor that is not used.
    for position, (node, example) in enumerate(zip(nodes, examples)):
        if isinstance(example, torch.Tensor) and position not in frozen:
            with within(f"input {node.name!r}"):
                crossing, x, values[position] = _tensor_input(node.name, position, example, known)
            inputs[crossing] = x
    for position, (node, example) in enumerate(zip(nodes, examples)):
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            values[position] = to_dim(expression_of(example), known) if is_integer(example) else None
            if values[position] is None and is_integer(example) and bounds_of(example)[0] >= 0:
                values[position] = known[example.node.expr] = size = _size(example, node.name, known)
                inputs[Crossing(node.name, position, None, size=True)] = parameter(node.name, BOOL, (size, 0))
            elif values[position] is None and node.users:
                dtype = I64 if is_integer(example) else F64 if isinstance(example, torch.SymFloat) else BOOL
                inputs[Crossing(node.name, position, None)] = x = parameter(node.name, dtype, ())
                values[position] = known[example.node.expr] = as_number(x, example, scope)  # type: ignore[assignment]
    for position, (node, example) in enumerate(zip(nodes, examples)):
        if position in frozen:
            values[position] = constant_of(frozen[position], copy=False)
        elif isinstance(example, torch.Tensor):
            sizes = [*map(expression_of, example.shape), *([2] if example.is_complex() else [])]
            for size, own in zip(sizes, values[position].shape):
                if to_dim(size, known) is None:  # A formula in sizes that another part has measured.
                    known[size] = own
            x = conform(f"input {node.name!r}", values[position], sizes, known, scope)
            values[position] = from_pairs(x) if example.is_complex() else x
        label_new_nodes([*tensors_of(values[position]), *scope.measures], node.name)
    return inputs, values


def _tensor_input(
    name: str, position: int, example: torch.Tensor, known: dict[Any, Dim]
) -> tuple[Crossing, Value, Value]:
    """How it crosses, its parameter, and that with its axes in PyTorch's order."""
    check_tensor(example)
    shape = [_size(n, f"{name}.{axis}", known) for axis, n in enumerate(example.shape)]
    shape += [2] if example.is_complex() else []
    order = _crossing_order(example)
    x = parameter(name, part_type(example.dtype), [shape[axis] for axis in order])
    crossing = Crossing(name, position, order, not _is_dense(example), example.is_complex())
    return crossing, x, ops.transpose(x, [order.index(axis) for axis in range(x.rank)])


def _output(position: int, example: Any, y: Any) -> tuple[Crossing, Value]:
    name = f"output{position}"
    if not isinstance(example, torch.Tensor):
        return Crossing(name, position, None), as_tensor(y)
    crossing = Crossing(name, position, order := _crossing_order(example), complex=example.is_complex())
    return crossing, ops.transpose(to_pairs(y) if crossing.complex else y, order)


def _crossing_order(x: torch.Tensor) -> tuple[int, ...]:
    return (*_memory_order(x), x.ndim) if x.is_complex() else _memory_order(x)


def _size(size: Any, place: str, known: dict[Any, Dim]) -> Dim:
    if isinstance(expression := expression_of(size), int):
        return expression
    if not is_symbol(expression):
        return sym.symbol(place)
    return known.setdefault(expression, sym.symbol(place, int(max(bounds_of(size)[0], 0))))


def _example(size: Any) -> int:
    if isinstance(expression := expression_of(size), int):
        return expression
    hint = size.node.hint
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _USUAL)) if hint is None else hint)


def _memory_order(x: torch.Tensor) -> tuple[int, ...]:
    """Axes whose stride says nothing keep their places."""
    strides = [_example(n) for n in x.stride()]
    telling = [axis for axis, n in enumerate(x.shape) if _example(n) != 1 and strides[axis]]
    ordered = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in telling else axis for axis in range(x.ndim))


def _is_dense(x: torch.Tensor) -> bool:
    step = 1
    for axis in reversed(_memory_order(x)):
        if (size := _example(x.shape[axis])) > 1 and _example(x.stride(axis)) != step:
            return False
        step *= size
    return True
