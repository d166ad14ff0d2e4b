"""Folding, and the removal of dead, duplicate and idle operators."""

import math
from dataclasses import replace

from graphkiln import ops
from graphkiln.format.description import Check
from graphkiln.graph import Graph, Node, Parameter, Value
from graphkiln.passes.matching import either_way, operands, rebroadcast, unbroadcast
from graphkiln.passes.rewrite import rewrite

# Constants up to this size are compared by content.
_SMALL_BYTES = 1024


def simplify(graph: Graph) -> Graph:
    """Ensures that no Require is left."""
    return merge_duplicates(rewrite(_hoist_checks(graph), lambda node, _: _identity(node) or _broadcast_last(node)))


def _hoist_checks(graph: Graph) -> Graph:
    """Make each condition a check of the graph or region that it stands in. A region that does not run asks nothing."""
    checks = {check.condition.alternatives: check for check in graph.checks}

    def rule(node: Node, old: Node) -> Value | tuple[Value, ...] | None:
        if isinstance(node.op, ops.Require):
            checks.setdefault(
                node.op.condition.alternatives, Check(node.op.condition, old.origin or "?", node.op.problem)
            )
            return node.inputs[0]
        regions = tuple(map(_hoist_checks, node.op.regions))
        if arm := _sure_arm(node, regions):
            checks.update({check.condition.alternatives: check for check in arm.checks} | checks)
            given = dict(zip(arm.inputs, node.inputs[1:], strict=True))
            return rewrite(arm, lambda _, old: given.get(old.outputs[0]), nested=False).outputs
        return ops.apply_many(node.op.with_regions(regions), *node.inputs) if regions != node.op.regions else None

    graph = rewrite(graph, rule, nested=False)
    # A condition on which no result depends has stood among the measures, to stay alive.
    measures = tuple(x for x in graph.measures if isinstance(x.op, ops.Measure))
    same = measures == graph.measures and tuple(checks.values()) == graph.checks
    return graph if same else replace(graph, checks=tuple(checks.values()), measures=measures)


def _sure_arm(node: Node, arms: tuple[Graph, ...]) -> Graph | None:
    """The arm that a branch always takes, if it can stand in the branch's place. Its weights can then be packed."""
    if not isinstance(node.op, ops.Branch) or (index := ops.scalar_of(node.inputs[0])) is None:
        return None
    arm = arms[int(index) if 0 <= index < len(arms) else -1]
    return None if arm.measures or arm.effects or any(isinstance(x.op, ops.Put | ops.Get) for x in arm.nodes) else arm


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[object, Node] = {}

    def rule(node: Node, old: Node) -> tuple[Value, ...] | None:
        key: object = node.op, node.inputs
        if isinstance(node.op, ops.Constant) and node.op.array.nbytes <= _SMALL_BYTES:
            key = node.outputs[0].type, node.op.array.tobytes()
        return None if isinstance(node.op, Parameter) else seen.setdefault(key, node).outputs

    return rewrite(graph, rule)


def _identity(node: Node) -> Value | None:
    """The operand that an operator gives back unchanged, for every value of it. x + 0.0 is not one: x may be -0.0."""
    if not isinstance(node.op, ops.Elementwise):
        return None
    (x,) = node.outputs
    for kept, other in either_way(x, "mul"):
        if ops.scalar_of(other) == 1:
            return kept
    for kept, other in either_way(x, "add"):
        if ops.scalar_of(other) == 0 and (not x.dtype.is_float or math.copysign(1, ops.scalar_of(other)) < 0):
            return kept
    if (pair := operands(x, "div")) and ops.scalar_of(pair[1]) == 1:
        return pair[0]
    if (choice := operands(x, "select")) and (condition := ops.scalar_of(choice[0])) is not None:
        return choice[1 if condition else 2]
    if (inner := operands(x, "not")) and (twice := operands(inner[0], "not")):
        return twice[0]
    return None


def _broadcast_last(node: Node) -> Value | None:
    """Where all operands repeat along an axis, compute one copy and repeat the result."""
    op = node.op
    if not isinstance(op, ops.Elementwise | ops.Cast) or not all(isinstance(x.op, ops.View) for x in node.inputs):
        return None
    small = [unbroadcast(x) for x in node.inputs]
    shape = ops.broadcast_shapes(*(x.shape for x in small))
    if shape == node.outputs[0].shape or 0 in node.outputs[0].shape:
        return None
    return rebroadcast(ops.apply(op, *(rebroadcast(x, shape) for x in small)), node.outputs[0].shape)
