"""The last pass before fusion: it decides which views must become memory."""

from dataclasses import replace
from functools import cache

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.graph import Graph, Node, Parameter, Value, label_new_nodes, readers
from graphkiln.passes.matching import distinct_shape, rebroadcast, unbroadcast, unreshaped
from graphkiln.passes.rewrite import rewrite

_WANT_MEMORY = ops.Write | ops.Routine | ops.Measure | ops.Put | ops.Get | ops.AllReduce | ops.TextFunction


def materialise_views(graph: Graph) -> Graph:
    """Ensures that no view is of another view, and that each result of a graph or region has storage of its own.

    A constant that is only seen through views is replaced by what they show, unless that would be larger.
    """
    users = readers(graph, nested=True)

    @cache
    def shown(constant: Value) -> int:
        views = [user.outputs[0] if user and isinstance(user.op, ops.View) else constant for user in users[constant]]
        return sum(sym.nominal(sym.product(distinct_shape(x))) for x in views)

    def rule(node: Node, old: Node) -> Value | tuple[Value, ...] | None:
        if isinstance(node.op, ops.View):
            (x,), (y,) = node.inputs, node.outputs
            if isinstance(x.op, ops.View):
                return ops.view(ops.copy(x), node.op)
            # A tuned kernel has chosen the layout that it reads.
            chosen = any(user and not user.op.foldable for user in users[old.outputs[0]])
            if isinstance(x.op, ops.Constant) and not chosen and unreshaped(small := unbroadcast(y)) is not x:
                array = ops.array_of(small)
                if array is not None and shown(old.inputs[0]) <= sym.nominal(x.size):
                    return rebroadcast(ops.constant(array), y.shape)
        elif node.op.regions or isinstance(node.op, _WANT_MEMORY):
            op = node.op.with_regions(tuple(map(_own_outputs, node.op.regions)))
            return ops.apply_many(
                op, *(ops.copy(x) if isinstance(unreshaped(x).op, ops.View) else x for x in node.inputs)
            )
        return None

    return _own_outputs(rewrite(graph, rule))


def _own_outputs(graph: Graph) -> Graph:
    outputs, taken = [], set[Value]()
    for x in graph.outputs:
        source = unreshaped(x)
        if source in taken or isinstance(source.op, Parameter | ops.Constant | ops.View):
            origin, x = x.node.origin, Node(ops.Elementwise("copy"), [x]).outputs[0]
            label_new_nodes([x], origin or "output")
        taken.add(source)
        outputs.append(x)
    return replace(graph, outputs=tuple(outputs))
