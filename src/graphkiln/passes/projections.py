"""Joining the projections of queries, keys and values into one matmul, whose results attention reads in place."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphkiln import ops
from graphkiln.base.background import Background
from graphkiln.base.dtypes import F32, Array
from graphkiln.graph import Graph, Node, Value, readers
from graphkiln.passes.matching import as_halves, either_way, unbroadcast, unreshaped
from graphkiln.passes.rewrite import rewrite


@dataclass(frozen=True, eq=False)
class _Projection:
    result: Value
    product: Node
    weights: Array
    bias: Array


def join_projections(graph: Graph) -> Graph:
    """Requires recognised attention."""
    users, siblings = readers(graph, nested=True), defaultdict[Value, list[_Projection]](list)

    def feeds_attention(x: Value) -> bool:
        return all(
            user
            and (
                isinstance(user.op, ops.Attention) or (isinstance(user.op, ops.View) and feeds_attention(*user.outputs))
            )
            for user in users[x]
        )

    seen: set[Value] = set()
    for node in (node for node in graph.nodes if isinstance(node.op, ops.Attention)):
        for x in map(ops.source_of, node.inputs[:3]):
            if x not in seen and (found := _projection(x, users)) and feeds_attention(x):
                siblings[found.product.inputs[0]].append(found)
            seen.add(x)
    families = {one.result: family for family in siblings.values() if len(family) > 1 for one in family}
    products = {one.product for family in families.values() for one in family}
    groups = {x: [one.weights for one in family] for x, family in siblings.items() if len(family) > 1}
    copies = [partial(_side_by_side, parts) for parts in groups.values()]
    weights = dict(zip(groups, Background(copies, [sum(x.nbytes for x in xs) for xs in groups.values()]).results()))
    rows: dict[Value, Value] = {}
    joined: dict[Value, Value] = {}

    def rule(node: Node, old: Node) -> Value | None:
        if old in products:
            rows[old.inputs[0]] = node.inputs[0]
        if not old.outputs or (family := families.get(old.outputs[0])) is None:
            return None
        if (x := family[0].product.inputs[0]) not in joined:
            bias = np.concatenate([one.bias for one in family])
            joined[x] = ops.matmul(rows[x], ops.cast(ops.constant(weights[x]), F32)) + ops.constant(bias)
        number = [one.result for one in family].index(old.outputs[0])
        own = ops.narrow(joined[x], -1, sum(one.bias.size for one in family[:number]), family[number].bias.size)
        return ops.reshape(own, old.outputs[0].shape)

    return rewrite(graph, rule) if families else graph


def _side_by_side(parts: list[Array]) -> Array:
    return np.concatenate(parts, -1, dtype=parts[0].dtype if len({x.dtype for x in parts}) == 1 else np.float32)


def _projection(y: Value, users: dict[Value, list[Node | None]]) -> _Projection | None:
    # Adding -0.0 changes nothing, not even a zero.
    for x, bias in [*either_way(y, "add"), (y, ops.constant(-0.0, F32))]:
        product = unreshaped(x)
        if not isinstance(product.op, ops.MatMul) or product.dtype is not F32 or x.shape[-1] != product.shape[-1]:
            continue
        stored = as_halves(product.node.inputs[1]) or product.node.inputs[1]
        weights, shifts = (ops.array_of(unbroadcast(known)) for known in (stored, bias))
        shared = x is not y and len(users[x]) + len(users[product]) > 2
        if weights is None or shifts is None or shared or weights.shape[-2:] != stored.shape[-2:]:
            continue
        if weights.size == weights.shape[-2] * weights.shape[-1] and shifts.shape[-1:] in ((), (shifts.size,)):
            columns = np.broadcast_to(shifts.ravel(), weights.shape[-1:])
            return _Projection(y, product.node, weights.reshape(weights.shape[-2:]), columns)
    return None
