"""A group while it grows, from its results back toward its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.fusion.access import find_split, halves, reads
from graphkiln.graph import Node, Value
from graphkiln.symbolic import Dim, Symbol


@dataclass(eq=False)
class Draft:
    # Its place in the order of the graph's nodes: after all that it reads, before all that read it.
    position: int
    axes: list[Symbol] = field(default_factory=list)
    reduced: list[Symbol] = field(default_factory=list)
    # A kernel of its own, of which the members, if any, are the epilogue.
    anchor: Node | None = None
    members: list[Node] = field(default_factory=list)
    stores: dict[Value, Dim] = field(default_factory=dict)
    # What it reads by offset: for each offset, the share of the iterations that need it.
    wants: dict[Value, dict[Dim, float]] = field(default_factory=dict)
    # What it needs in memory, whole.
    tables: dict[Value, None] = field(default_factory=dict)
    # The values that are needed inside the reduced loops, or None if all are.
    inner: set[Value] | None = field(default_factory=set)
    # How many elements it computes in each iteration, which is about the size of its code.
    weight: int = 0
    refusals: list[tuple[Node, str]] = field(default_factory=list)

    @property
    def needs(self) -> list[Value]:
        return [*self.wants, *self.tables]

    def add_axes(self, sizes: list[Dim]) -> list[Dim]:
        """New innermost axes, and the index along each. A size of one needs none."""
        index: list[Dim] = []
        for size in sizes:
            if size != 1:
                self.axes.append(sym.axis(f"#g{len(self.axes)}", size))
            index.append(0 if size == 1 else self.axes[-1].expr)
        return index

    def absorb(self, node: Node) -> None:
        """Compute a wanted value here, and want its operands in its place."""
        x, op = node.outputs[0], node.op
        offsets = self.wants.pop(x)
        self.members.append(node)
        self.weight += len(offsets) * max(1, len(node.inputs) - 2)
        for offset, share in offsets.items():
            for number, (source, at) in enumerate(reads(node, offset, self.reduced)):
                part = share
                if isinstance(op, ops.Concat):
                    part *= sym.nominal(node.inputs[number].size) / max(sym.nominal(x.size), 1)
                wanted = self.wants.setdefault(source, {})
                wanted[at] = max(wanted.get(at, 0.0), part)
                if self.inner is not None and (x in self.inner or isinstance(op, ops.Reduce)):
                    self.inner.add(source)
        if isinstance(op, ops.Gather):
            self.tables[ops.source_of(node.inputs[0])] = None
        sources = [source for x in node.inputs if (source := ops.source_of(x)) in self.wants]
        # An epilogue keeps the two axes that its kernel knows.
        while not self.anchor and (split := find_split((at for x in sources for at in self.wants[x]), self.axes)):
            outer, inner, whole = halves(*split)
            for axes in (axes for axes in (self.axes, self.reduced) if split[0] in axes):
                axes[axes.index(split[0]) : axes.index(split[0]) + 1] = outer, inner
            self.substitute({split[0]: whole})

    def substitute(self, values: Mapping[Symbol, Dim]) -> None:
        def moved(offset: Dim) -> Dim:
            return sym.recombine(sym.substitute(offset, values))

        self.stores = {x: moved(offset) for x, offset in self.stores.items()}
        self.wants = {x: {moved(at): share for at, share in offsets.items()} for x, offsets in self.wants.items()}

    def take_over(self, other: Draft) -> None:
        """Merge a group whose axes match these, one for one."""
        other.substitute({theirs: ours.expr for theirs, ours in zip(other.axes, self.axes)})
        self.members += other.members
        self.stores |= other.stores
        self.tables |= other.tables
        self.weight += other.weight
        self.refusals += other.refusals
        self.inner = None if self.inner is None or other.inner is None else self.inner | other.inner
        for x, offsets in other.wants.items():
            self.wants[x] = offsets | self.wants.get(x, {})
