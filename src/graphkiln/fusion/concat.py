"""Concatenation without a copy: the kernel that makes a piece writes it where it belongs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.fusion.access import resolve
from graphkiln.fusion.grouping import Group
from graphkiln.fusion.nest import Argument, Nest, Store, Term
from graphkiln.graph import Node, Value
from graphkiln.symbolic import Dim

# A tensor that grows a piece at a time is copied after this many, since the planner takes nested wholes apart often.
_DEEPEST = 100


@dataclass(frozen=True)
class Join:
    """A concatenation that no kernel has to run in full.

    If it is `contiguous`, its pieces lie one after another in memory. `sources` has, for each piece, the value
    that a kernel makes in just that form, or None if the piece must be copied.
    """

    node: Node
    contiguous: bool
    sources: tuple[Value | None, ...]

    def offset(self, piece: int, offset: Dim) -> Dim:
        """Where an element of a piece lies in the whole."""
        assert isinstance(self.node.op, ops.Concat)
        axis, pieces = self.node.op.axis, self.node.inputs
        row, length = (sym.product(x.shape[axis:]) for x in (pieces[piece], self.node.outputs[0]))
        before = sum(sym.product(x.shape[axis:]) for x in pieces[:piece])
        return before + (offset if self.contiguous else sym.recombine(offset // row * length + offset % row))


def find_joins(groups: Sequence[Group], results: Sequence[Value]) -> dict[Group, Join]:
    """The groups that do nothing but concatenate, if most of their bytes can be written in place."""
    made = {x: group for group in groups if group.nest for x in group.outputs}
    taken, readers = {ops.source_of(x) for x in results}, dict[Value, int]()
    for x in (ops.source_of(x) for group in groups for x in group.inputs):
        readers[x] = readers.get(x, 0) + 1
    joins, depths = dict[Group, Join](), dict[Value, int]()
    for group in groups:
        node = group.nodes[-1]
        if len(group.nodes) > 1 or not isinstance(node.op, ops.Concat):
            continue
        contiguous, sources = all(size == 1 for size in node.outputs[0].shape[: node.op.axis]), list[Value | None]()
        # A size that only a check at entry keeps from being negative proves no place for the pieces after it.
        contiguous = contiguous and all(sym.nonnegative(x.size) for x in node.inputs)
        for x in node.inputs:
            source, view = ops.as_view(x)
            usable = view.is_reshape and source.size == x.size and source in made and source not in taken
            if not contiguous:
                # Its rows will have gaps between them, which other readers would not expect.
                usable = usable and readers[source] == 1 and made[source] not in joins
                usable = usable and sum(ops.source_of(y) is source for y in node.inputs) == 1
            sources.append(source if usable else None)
        depth, in_place = 1 + max(depths.get(x, 0) if x else 0 for x in sources), (x.size for x in sources if x)
        if depth <= _DEEPEST and 2 * sum(map(sym.nominal, in_place)) >= sym.nominal(node.outputs[0].size) > 0:
            joins[group], depths[node.outputs[0]] = Join(node, contiguous, tuple(sources)), depth
    return joins


def redirect(nest: Nest, operand: int, join: Join, piece: int) -> Nest:
    """The nest with one result written into the whole."""
    stores = (replace(s, offset=join.offset(piece, s.offset)) if s.operand == operand else s for s in nest.stores)
    whole = replace(nest.operands[operand], size=join.node.outputs[0].size)
    return replace(
        nest, stores=tuple(stores), operands=(*nest.operands[:operand], whole, *nest.operands[operand + 1 :])
    )


def copying(x: Value, source: Argument) -> Nest:
    """A nest that writes out a value from the buffer that it is, or is a view of."""
    axes = [sym.axis(f"#g{n}", size) for n, size in enumerate(x.shape)]
    offset = sym.flatten([0 if size == 1 else axis.expr for axis, size in zip(axes, x.shape)], x.shape)
    load, real = Term("load", x.dtype, 0, (resolve(x, offset)[1],)), tuple(a for a in axes if sym.extent(a) != 1)
    return Nest(real, frozenset(), (source, Argument(x.dtype, x.size)), (load,), (Store(1, offset, 0),))
