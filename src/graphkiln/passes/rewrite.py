"""The one traversal that every pass is written on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from graphkiln import ops
from graphkiln.graph import Graph, Node, Op, Parameter, Value, label_new_nodes
from graphkiln.ops.primitives.movement import gather_at

# Given a node whose operands are rewritten already, and the node that it was, give its replacement or None.
Rule = Callable[[Node, Node], Value | Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule, nested: bool = True) -> Graph:
    """Apply a rule to each node once, operands first, and if `nested` in regions too. Constants fold on the way.

    Where nothing changes, the result is the graph itself.
    """
    new: dict[Value, Value] = {}
    changed = False
    for old in graph.nodes:
        op, inputs = old.op, tuple([new[x] for x in old.inputs]) if changed else old.inputs
        if nested and op.regions and (regions := tuple(rewrite(region, rule) for region in op.regions)) != op.regions:
            op = op.with_regions(regions)
        results: Sequence[Value] = old.outputs if op is old.op and inputs == old.inputs else _rebuild(old, op, inputs)
        if results and (results[0].node is old or results[0].node.origin is None):
            if (replacement := rule(results[0].node, old)) is not None:
                results = (replacement,) if isinstance(replacement, Value) else tuple(replacement)
        if results != old.outputs or old.origin is None:
            label_new_nodes(results, old.origin or old.op.label)
        for x, y in zip(old.outputs, results, strict=True):
            new[x] = y
            if y is not x:
                assert y.dtype is x.dtype and y.shape == x.shape, f"a rule changed the type of {old.outputs}"
                changed = True
                if x in old.tensors:
                    ops.source_of(y).hold(old.tensors[x])
    if not changed:
        return graph
    outputs, effects, measures = (tuple(new[x] for x in xs) for xs in (graph.outputs, graph.effects, graph.measures))
    result = replace(graph, outputs=outputs, effects=effects, measures=measures)
    _hand_on_names(graph, result, new)
    return result


def _hand_on_names(before: Graph, after: Graph, new: Mapping[Value, Value]) -> None:
    """Give the names of a node to the one that now makes its result or, if none does, to the heir of a reader."""
    live, heirs, names = set(after.nodes), dict[Node, Node](), defaultdict[Node, set[str]](set)
    makers = {x: ops.source_of(y).node for x, y in new.items()}
    for old in reversed(before.nodes):
        maker = makers[old.outputs[0]] if old.outputs else None
        if maker is None or isinstance(maker.op, (ops.Constant, ops.Sizes)) or isinstance(old.op, Parameter):
            continue
        if heir := maker if maker in live and not isinstance(maker.op, Parameter) else heirs.get(old):
            # A view, or a node that gave way to one of its operands, does no work and has no use for other operands.
            kept = () if heir is old else [x for x in old.inputs if makers[x] is maker]
            for x in kept or old.inputs:
                heirs[x.node] = heir
            if heir is not old and (old.absorbed or old.origin != heir.origin):
                names[heir].update(old.absorbed, [old.origin] if old.origin and not kept else [])
    for heir, gained in names.items():
        heir.absorbed |= gained


def _rebuild(old: Node, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
    if isinstance(op, ops.View):
        return [ops.view(inputs[0], op)]
    if isinstance(op, ops.Gather):
        return [gather_at(inputs[0], op, inputs[1:])]
    return ops.apply_many(op, *inputs, like=old if op is old.op else None)
