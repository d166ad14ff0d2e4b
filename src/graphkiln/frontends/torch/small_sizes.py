"""Sizes of 0 and 1. PyTorch traces as if every dynamic size were at least 2, yet its programs run with less.

Where the traced graph depends on that, it gets a condition on the size. A program whose options fix such a size is
traced again for it, and the compiler adds a gear for each size of 1 that a condition rules out.
"""

import copy
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._prims_common import is_contiguous_or_false
from torch.export import ExportedProgram

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import KilnError
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.torch.inputs import bind_program
from graphkiln.frontends.torch.symbols import TRACED_LARGER, expression_of, to_dim
from graphkiln.graph import Graph, label_new_nodes
from graphkiln.ops.primitives.checks import demand
from graphkiln.ops.primitives.core import Require
from graphkiln.symbolic import Condition, Dim

# These give their operand itself if its strides allow, as they more often do beside an axis of size 1.
_MAYBE_VIEWS = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


def specialised(program: ExportedProgram, examples: Mapping[str, Any], signature: Signature) -> ExportedProgram:
    """A copy whose example inputs have the sizes that the options fix, if any of those is below 2."""
    fixed: dict[Any, int] = {}
    with suppress(KilnError):  # The translation binds the inputs again, and reports what is wrong with them.
        bound = bind_program(program, examples, replace(signature, observe=None), ops.Scope())
        numbers = {expression_of(x): n for x, n in zip(examples.values(), bound.values) if isinstance(x, torch.SymInt)}
        fixed = {symbol: n for symbol, n in (numbers | bound.sizes).items() if isinstance(n, int)}
    if min(fixed.values(), default=2) >= 2:
        return program
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    for node in graph.find_nodes(op="placeholder"):
        node.meta["val"] = _with_sizes(node.meta.get("val"), fixed)
    special = copy.copy(program)
    special._graph_module = fx.GraphModule(program.graph_module, graph)
    special._guards_code = []  # The translation checks those of the original.
    return special


def _with_sizes(example: Any, fixed: Mapping[Any, int]) -> Any:
    if isinstance(example, torch.SymInt):
        expression = example.node.expr.subs(fixed)
        return (
            example.node.shape_env.create_symintnode(expression, hint=None)
            if expression.free_symbols
            else int(expression)
        )
    if not isinstance(example, torch.Tensor) or not any(isinstance(n, torch.SymInt) for n in example.shape):
        return example
    shape, strides = ([_with_sizes(n, fixed) for n in sizes] for sizes in (example.shape, example.stride()))
    with example.fake_mode:  # type: ignore[attr-defined]
        return torch.empty_strided(shape, strides, dtype=example.dtype, requires_grad=example.requires_grad)


def demand_larger(program: ExportedProgram, known: Mapping[Any, Dim], scope: ops.Scope) -> None:
    """Decomposing the program settles which results are copies, so the adapters cannot set these conditions."""
    for module in program.graph_module.modules():
        for node in _doubtful_copies(module.graph) if isinstance(module, fx.GraphModule) else ():
            for size in (to_dim(expression_of(n), known) for n in node.all_input_nodes[0].meta["val"].shape):
                if isinstance(size, sym.Expr):
                    demand(scope, sym.at_most(2, size), TRACED_LARGER)
            label_new_nodes(scope.measures, node.name)


def _doubtful_copies(graph: fx.Graph) -> Iterator[fx.Node]:
    """The copies that might be views for a size of 1, where a later write in place would show the difference."""
    bases: dict[fx.Node, fx.Node] = {}
    copies: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        operands, written = node.all_input_nodes, _written(node)
        is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
        bases[node] = bases[written[0]] if written else bases[operands[0]] if is_view else node
        if getattr(node.target, "_opname", "") in _MAYBE_VIEWS and (
            node.kwargs or not is_contiguous_or_false(operands[0].meta["val"])
        ):
            copies.setdefault(bases[node], []).append(node)
        for target in written:
            yield from copies.pop(bases[target], ())


def _written(node: fx.Node) -> list[fx.Node]:
    """The operands that a node may write to."""
    if isinstance(node.target, torch._ops.OpOverload):
        given = dict(zip((x.name for x in node.target._schema.arguments), node.args)) | dict(node.kwargs)
        written: list[fx.Node] = []
        fx.node.map_arg([given.get(x.name) for x in node.target._schema.arguments if x.is_write], written.append)
        return written
    inner = (getattr(node.graph.owning_module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    writes = any(_written(x) for module in inner if isinstance(module, fx.GraphModule) for x in module.graph.nodes)
    return [x for x in node.all_input_nodes if writes and x.op != "get_attr"]


def with_gears(graph: Graph) -> Graph:
    """The graph, noting the symbols for which a size of 1 needs a trace of its own."""
    checks = [node.op for node in graph.nodes if isinstance(node.op, Require) and node.op.problem == TRACED_LARGER]
    free = sorted(sym.symbols(*(n for x in graph.inputs for n in x.shape)))
    wanted = (s for s in free if sym.bounds(s.expr)[0] <= 1 and any(_at_one(x.condition, s).refuted for x in checks))
    return replace(graph, needs_gears=tuple(s.name for s in wanted))


def _at_one(condition: Condition, symbol: sym.Symbol) -> Condition:
    ways = (tuple(sym.substitute(n, {symbol: 1}) for n in margins) for margins in condition.alternatives)
    return Condition(tuple(ways), condition.text)
