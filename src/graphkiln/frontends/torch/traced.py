"""From one of AOTAutograd's graphs, which torch.compile hands to a backend, to a graph.

Our inputs and outputs are contiguous, and PyTorch's may have their axes in any order. So each crosses with its axes
in the order of its memory, and is transposed inside the graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64, I64
from graphkiln.base.errors import within
from graphkiln.frontends.torch.interpreter import Context, draws_from, interpret, refuse_unsupported
from graphkiln.frontends.torch.scalars import as_number, as_tensor
from graphkiln.frontends.torch.symbols import bounds_of, conform, expression_of, is_integer, is_symbol, to_dim
from graphkiln.frontends.torch.tensors import check_tensor, element_type, to_array
from graphkiln.graph import Graph, Value, label_new_nodes, parameter, walk
from graphkiln.ops.state import State
from graphkiln.symbolic import Dim

# The input from which a graph draws its random numbers.
KEY = "random.key"
# A size that depends on data has no example, and any usual one shows the order of the axes.
_USUAL = 16


@dataclass(frozen=True)
class Crossing:
    """An argument or result. `order` lists a tensor's axes from the outermost in memory, and is None for a number."""

    name: str
    position: int
    order: tuple[int, ...] | None
    strided: bool = False


@dataclass(frozen=True)
class Traced:
    graph: Graph
    inputs: tuple[Crossing, ...]
    outputs: tuple[Crossing, ...]
    random: bool


def import_traced(module: fx.GraphModule, frozen: Mapping[int, torch.Tensor]) -> Traced:
    """`frozen` gives the arguments, by position, that are to be constants. The results must be distinct nodes."""
    refuse_unsupported(module)
    key, nodes = parameter(KEY, I64, ()), module.graph.find_nodes(op="placeholder")
    # A symbol's value comes from a tensor's shape if it can, even that of one which is otherwise unused.
    known: dict[Any, Dim] = {}
    context = Context(ops.Scope(), State(), draw=draws_from(key), sizes=known)
    inputs: dict[Crossing, Value] = {}
    values: list[Any] = [node.meta.get("val") for node in nodes]
    for position, (node, example) in enumerate(zip(nodes, values)):
        if isinstance(example, torch.Tensor) and position not in frozen:
            with within(f"input {node.name!r}"):
                check_tensor(example)
                shape = [_size(n, f"{node.name}.{axis}", known) for axis, n in enumerate(example.shape)]
                order, dense = _memory_order(example), _is_dense(example)
                x = parameter(node.name, element_type(example.dtype), [shape[axis] for axis in order])
            inputs[Crossing(node.name, position, order, not dense)] = x
            values[position] = ops.transpose(x, [order.index(axis) for axis in range(x.rank)])
    for position, node in enumerate(nodes):
        if isinstance(example := node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
            values[position] = to_dim(expression_of(example), known) if is_integer(example) else None
            if values[position] is None and node.users:
                dtype = I64 if is_integer(example) else F64 if isinstance(example, torch.SymFloat) else BOOL
                inputs[Crossing(node.name, position, None)] = x = parameter(node.name, dtype, ())
                values[position] = known[example.node.expr] = as_number(x, example, context.scope)  # type: ignore[assignment]
    for position, node in enumerate(nodes):
        if position in frozen:
            values[position] = ops.constant(to_array(frozen[position]).copy())
        elif isinstance(example := node.meta.get("val"), torch.Tensor):
            sizes = [expression_of(n) for n in example.shape]
            values[position] = conform(f"input {node.name!r}", values[position], sizes, known, context.scope)
        label_new_nodes([x for x in (values[position], *context.scope.measures) if isinstance(x, Value)], node.name)

    outputs: dict[Crossing, Value] = {}
    results = zip(module.graph.output_node().all_input_nodes, interpret(module, values, context), strict=True)
    for position, (node, y) in enumerate(results):
        axes = _memory_order(example) if isinstance(example := node.meta["val"], torch.Tensor) else None
        outputs[Crossing(f"output{position}", position, axes)] = (
            as_tensor(y) if axes is None else ops.transpose(y, axes)
        )
    random = key.node in walk([*outputs.values(), *context.scope.measures])
    parameters, names = (*inputs.values(), *[key] * random), tuple(x.name for x in outputs)
    graph = Graph(parameters, tuple(outputs.values()), names, measures=tuple(context.scope.measures))
    return Traced(graph, tuple(inputs), tuple(outputs), random)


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
