"""Whether an operator may join a group, and whether it should. Each function gives the reason against, or None."""

from dataclasses import dataclass

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.fusion.access import covered_axes, reads_mapped
from graphkiln.fusion.draft import Draft
from graphkiln.graph import Node
from graphkiln.ops.primitives.views import is_cheap
from graphkiln.symbolic import Dim


@dataclass(frozen=True)
class Costs:
    """What fusion knows of a back end."""

    # The cache in which a row must stay between the passes of a reduction.
    cache_bytes: int
    # The most elements that one iteration of a group may compute.
    max_weight: int
    # In instructions for one element: a byte through memory, and a kernel's launch.
    byte: int
    launch: int
    # The rows that share a tile of kept values.
    tile_rows: int


def no_epilogue(node: Node) -> str | None:
    if isinstance(node.op, ops.View):
        return "it reads the result in another order than an epilogue is given it"
    if not isinstance(node.op, ops.Elementwise | ops.Cast | ops.Bitcast | ops.Iota | ops.Sizes):
        return "an epilogue takes only elementwise operators"
    return "an epilogue cannot stage a mapped input" if reads_mapped(node) else None


def is_positional(node: Node, depth: int = 6) -> bool:
    """Whether a few cheap operators make it from indices and broadcasts, as they make a causal mask."""
    if not isinstance(node.op, ops.Elementwise):
        return isinstance(node.op, ops.Iota)
    sources = (source for x in node.inputs if 16 * sym.nominal((source := ops.source_of(x)).size) > sym.nominal(x.size))
    cheap = depth > 0 and ops.FUNCTIONS[node.op.function].cost <= 1
    return cheap and all(is_positional(source.node, depth - 1) for source in sources)


def interleaves(draft: Draft, node: Node) -> bool:
    """Whether it is a concatenation whose pieces the group reads by turns."""
    if not isinstance(node.op, ops.Concat):
        return False
    (x,) = node.outputs
    positions = (sym.unflatten(offset, x.shape)[node.op.axis] for offset in draft.wants.get(x, ()))
    return any(call.op == "mod" for position in positions for call in sym.calls(position))


def illegal(draft: Draft, node: Node, stored: bool) -> str | None:
    """What the loop IR cannot express. `stored` says that the result is needed outside the group too."""
    x, op = node.outputs[0], node.op
    if x in draft.tables:
        return "a matmul, a window or a gather reads it out of order, so it must be in memory"
    offsets = list(draft.wants[x])
    if draft.anchor and (reason := no_epilogue(node)):
        return reason
    covered = covered_axes(offsets[0], draft.axes, x.size) if len(offsets) == 1 else None
    others = [axis for axis in draft.axes if axis not in (covered or ())]
    if isinstance(op, ops.Reduce):
        count = sym.product(node.inputs[0].shape[axis] for axis in op.axes)
        if covered is None or (draft.reduced and others != draft.reduced):
            return "it reduces along other axes than the group"
        if others and sym.product(map(sym.extent, others)) != count:
            return "the rows that it reduces are not the group's rows"
    elif stored and (covered is None or draft.anchor or others not in ([], draft.reduced)):
        return "it is needed elsewhere too, and the group does not compute each of its elements once"
    return None


def unprofitable(draft: Draft, node: Node, costs: Costs) -> str | None:
    x, op = node.outputs[0], node.op
    offsets = draft.wants[x]
    if draft.weight + len(offsets) * max(1, len(node.inputs) - 2) > costs.max_weight:
        return "the group is full"
    if not all(is_cheap(offset, [*draft.axes, *draft.reduced]) for offset in offsets):
        return "its index would cost more than its load"
    if isinstance(op, ops.Reduce):
        row = sym.nominal(node.inputs[0].nbytes) // max(sym.nominal(x.size), 1)
        again = draft.inner is None or x in draft.inner
        again |= not draft.reduced and not sym.symbols(*offsets) >= set(draft.axes)
        return (
            f"a row of {row:,} bytes would leave the cache between passes"
            if again and 2 * row > costs.cache_bytes
            else None
        )
    if isinstance(op, ops.Concat):
        positions = (sym.unflatten(offset, x.shape)[op.axis] for offset in offsets)
        if not sym.symbols(*positions).isdisjoint(draft.reduced):
            return "its pieces would break up the rows of a reduction"
    cost = (
        ops.FUNCTIONS[op.function].cost if isinstance(op, ops.Elementwise) else 4 if isinstance(op, ops.Gather) else 1
    )
    size = sym.nominal(x.size)
    repeated = cost * (
        sum(share * _evaluations(draft, offset, costs.tile_rows) for offset, share in offsets.items()) - size
    )
    if repeated > (saved := 2 * costs.byte * size * x.dtype.itemsize + costs.launch):
        return f"recomputing it would cost {repeated / saved:.1f} times what its trip through memory does"
    return None


def _evaluations(draft: Draft, offset: Dim, tile_rows: int) -> float:
    """How often the element at an offset is computed, given that it is kept while the axes it ignores advance."""
    used = sym.symbols(offset)
    sizes = [(sym.nominal(sym.extent(axis)), axis in used) for axis in draft.axes]
    total = float(sym.nominal(sym.product(size for size, _ in sizes)))
    inside = 1
    while sizes and not sizes[-1][1]:
        inside *= sizes.pop()[0]
    if inside > 1:
        return total / inside
    while sizes and sizes[-1][1]:
        sizes.pop()
    return total / max(min(sizes[-1][0], tile_rows), 1) if sizes and not (draft.reduced or draft.anchor) else total


def unlike(a: Draft, b: Draft, costs: Costs) -> str | None:
    """Why two groups that read one value cannot be one loop."""
    if a.anchor or b.anchor:
        return "one is a kernel of its own"
    if [(sym.extent(x), x in a.reduced) for x in a.axes] != [(sym.extent(x), x in b.reduced) for x in b.axes]:
        return "their axes differ"
    return "together they are too large" if a.weight + b.weight > costs.max_weight else None
