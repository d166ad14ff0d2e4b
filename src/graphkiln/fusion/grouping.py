"""Dividing a graph into groups, each of which becomes one kernel.

Epilogues are claimed first. Then each operator, last to first, joins a group that reads it or starts one, and
groups that read the same value merge. Every group holds a position in the order of the nodes that lies after all
it reads and before all that read it, so there can be no cycle, and the order of effects stands.
"""

import heapq
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I8, U8
from graphkiln.fusion import rules
from graphkiln.fusion.access import LOOP_OPS, build_nest
from graphkiln.fusion.draft import Draft
from graphkiln.fusion.nest import Nest
from graphkiln.graph import Graph, Node, Op, Parameter, Value, readers

# How many of a value's readers are compared with each other. It keeps a value with thousands of them affordable.
_SIBLINGS = 8
# The operators that it takes to dequantise.
_DECODING = 3


class Anchor(Op):
    """An op that a target runs as a tuned kernel. Its one result passes through an epilogue, as rows and columns."""

    foldable = False


@dataclass(frozen=True, eq=False)
class Group:
    """`nest` is the whole kernel, or the epilogue of `anchor`. It is None for control flow and effects."""

    nodes: tuple[Node, ...]
    anchor: Node | None
    nest: Nest | None
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    # The neighbours that stayed out, and why.
    refusals: tuple[tuple[Node, str], ...]


def find_groups(graph: Graph, costs: rules.Costs, enabled: bool) -> list[Group]:
    """The groups in an order in which they can run. Requires settled views."""
    return _Grouping(graph, costs, enabled).run()


class _Grouping:
    def __init__(self, graph: Graph, costs: rules.Costs, enabled: bool) -> None:
        self.graph, self.costs, self.enabled = graph, costs, enabled
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.users = readers(graph)
        self.measures = sorted(self.position[x.node] for x in graph.measures)
        self.results = {ops.source_of(x) for x in graph.outputs}
        self.drafts: dict[Draft, None] = {}
        self.home: dict[Node, Draft] = {}
        self.readers: dict[Value, dict[Draft, None]] = defaultdict(dict)

    def run(self) -> list[Group]:
        for node in reversed(self.graph.nodes):
            if not isinstance(node.op, LOOP_OPS | ops.View | ops.Constant | Parameter):
                self.start_anchor(node)
        for node in reversed(self.graph.nodes):
            if node.outputs and not isinstance(node.op, ops.View):
                self.merge_readers(node.outputs[0])
            if isinstance(node.op, LOOP_OPS) and node not in self.home:
                self.place(node)
            elif node in self.home and node.outputs:
                for reader in (r for r in self.readers[node.outputs[0]] if not r.anchor):
                    reader.refusals.append((node, self.taken(node)))
        return [self.finish(draft) for draft in sorted(self.drafts, key=lambda draft: draft.position)]

    def register(self, draft: Draft) -> None:
        self.drafts[draft] = None
        for x in draft.needs:
            self.readers[x][draft] = None

    def start_anchor(self, node: Node) -> None:
        draft = self.home[node] = Draft(self.position[node], anchor=node)
        draft.tables = dict.fromkeys(map(ops.source_of, node.inputs))
        if isinstance(node.op, Anchor):
            (x,), tail = node.outputs, self.epilogue(node, draft) if self.enabled else []
            rows, columns = sym.axis("#row", sym.product(x.shape[:-1])), sym.axis("#column", x.shape[-1])
            last, offset = (tail[-1] if tail else node), rows.expr * x.shape[-1] + columns.expr
            draft.position, draft.axes = self.position[last], [rows, columns]
            draft.stores[last.outputs[0]], draft.wants[last.outputs[0]] = offset, {offset: 1.0}
            for member in reversed(tail):
                draft.absorb(member)
                self.home[member] = draft
            del draft.wants[x]
        self.register(draft)

    def epilogue(self, anchor: Node, draft: Draft) -> list[Node]:
        """The longest run of elementwise operators after a kernel from which just one value escapes."""
        taken, ends = list[Node](), [0]
        pending: list[int] = []
        end = len(self.position)

        def follow(x: Value) -> None:
            for position in {end if user is None else self.position[user] for user in self.users[x]} - set(pending):
                heapq.heappush(pending, position)

        follow(anchor.outputs[0])
        while pending and pending[0] < end and len(taken) < self.costs.max_weight:
            node = self.graph.nodes[heapq.heappop(pending)]
            x = node.outputs[0]
            if not (isinstance(node.op, ops.View) and node.op.is_reshape and x.size == node.inputs[0].size):
                if reason := self.taken(node) if node in self.home else rules.no_epilogue(node):
                    draft.refusals.append((node, reason))
                    break
                taken.append(node)
                ends += [] if pending else [len(taken)]
            follow(x)
        best, why = ends[-1], "what it reads is needed outside the epilogue too"
        # Codes are smaller than what they stand for, so a reader that can decode them itself should.
        following = self.users[(taken[best - 1] if best else anchor).outputs[0]]
        if all(
            user and (user in self.home or isinstance(user.op, ops.Reduce)) and isinstance(user.op, LOOP_OPS)
            for user in following
        ):
            narrow = [n for n in ends[1:] if taken[n - 1].outputs[0].dtype in (U8, I8) and best - n <= _DECODING]
            if (last := max(narrow, default=best)) < best:
                best, why = last, "its reader dequantises the result itself, so that fewer bytes pass through memory"
        draft.refusals += [(node, why) for node in taken[best:][:1]]
        return taken[:best]

    def taken(self, node: Node) -> str:
        """Why a node that is an anchor, or in the epilogue of one, can join no other group."""
        is_anchor = self.home[node].anchor is node
        return "it is a kernel with loops of its own" if is_anchor else "it is another kernel's epilogue"

    def place(self, node: Node) -> None:
        (x,) = node.outputs
        users = sorted(self.readers[x], key=lambda draft: draft.position)
        if users and self.enabled:
            first, stored = users[0], len(users) > 1 or x in self.results
            if x not in self.results and not any(x in draft.tables for draft in users) and self.repeats(node, users):
                for draft in users:
                    draft.absorb(node)
                    self.register(draft)
                return
            reason = rules.illegal(first, node, stored) or rules.unprofitable(first, node, self.costs)
            if rules.interleaves(first, node) and sum(ops.source_of(y).node in self.home for y in node.inputs) > 1:
                reason = "other kernels write its pieces in place, and picking among them costs more than a load"
            if self.is_bucket(first):
                reason = "each piece of a sum over the ranks is written in place, by a kernel of its own"
            for later in users[1:]:
                later.refusals.append((node, "an earlier kernel needs it too"))
            if not reason:
                return self.join(first, node, stored)
            first.refusals.append((node, reason))
        draft = Draft(self.position[node])
        draft.wants[x] = {sym.flatten(draft.add_axes(list(x.shape)), x.shape): 1.0}
        self.join(draft, node, stored=True)

    def is_bucket(self, draft: Draft) -> bool:
        joined = (x for x in draft.stores if isinstance(x.op, ops.Concat))
        return any(user and isinstance(user.op, ops.AllReduce) for x in joined for user in self.users[x])

    def repeats(self, node: Node, users: list[Draft]) -> bool:
        """Whether each reader should compute the node for itself, which reads no more than its result would take."""
        if not node.inputs:
            return True
        if len(users) < 2 or not isinstance(node.op, ops.Elementwise) or ops.FUNCTIONS[node.op.function].cost > 1:
            return False
        size, sources = sym.nominal(node.outputs[0].nbytes), set(map(ops.source_of, node.inputs))
        large = [x for x in sources if 16 * sym.nominal(x.nbytes) > size]
        reread = len(large) == 1 and large[0].node in self.home and sym.nominal(large[0].nbytes) <= size
        if not reread and not rules.is_positional(node):
            return False
        return not any(rules.illegal(d, node, False) or rules.unprofitable(d, node, self.costs) for d in users)

    def join(self, draft: Draft, node: Node, stored: bool) -> None:
        (x,) = node.outputs
        offset = next(iter(draft.wants[x]))
        if isinstance(node.op, ops.Reduce) and not draft.reduced:
            draft.reduced = [axis for axis in draft.axes if axis not in sym.symbols(offset)]
            if draft.reduced:
                draft.inner = None
            else:
                before = len(draft.axes)
                draft.add_axes([node.inputs[0].shape[axis] for axis in node.op.axes])
                draft.reduced = draft.axes[before:]
        if stored:
            draft.stores[x] = offset
        draft.absorb(node)
        self.home[node] = draft
        self.readers[x].pop(draft, None)
        self.register(draft)

    def merge_readers(self, x: Value) -> None:
        if not self.enabled or len(self.readers[x]) < 2 or ops.scalar_of(x) is not None:
            return
        kept: list[Draft] = []
        for draft in sorted(self.readers[x], key=lambda draft: draft.position):
            if not any(self.merge(other, draft, x) for other in kept[-_SIBLINGS:]):
                kept.append(draft)

    def merge(self, a: Draft, b: Draft, x: Value) -> bool:
        """Merge `b` into the earlier `a`, if that saves reading `x` twice and one place in the order suits both."""
        if x not in a.wants or x not in b.wants or rules.unlike(a, b, self.costs):
            return False
        names = {theirs: ours.expr for theirs, ours in zip(b.axes, a.axes)}
        if a.wants[x].keys().isdisjoint(sym.substitute(offset, names) for offset in b.wants[x]):
            return False
        if 8 * sym.nominal(x.size) < sym.nominal(sym.product(map(sym.extent, a.axes))):
            return False
        # What `b` makes of a's totals, after its own loops, it can make in the same kernel.
        handed = {
            y
            for y, offset in a.stores.items()
            if b.reduced and b.inner is not None and y in b.wants and y not in b.inner and y not in b.tables
            if {sym.substitute(at, names) for at in b.wants[y]} == {offset}
        }
        # Nothing moves up past a Measure, whose symbols it may mention.
        same_phase = bisect(self.measures, a.position) == bisect(self.measures, b.position)
        if same_phase and all(self.ready(y) < a.position for y in b.needs if y not in handed):
            position = a.position
        elif all(u.position > b.position or (u is b and y in handed) for y in a.stores for u in self.readers[y]):
            position = b.position
        else:
            a.refusals.append((b.members[0], "it reads the same value, but other kernels must run between the two"))
            return False
        for y in b.needs:
            self.readers[y].pop(b, None)
        a.position = position
        a.take_over(b)
        for y in handed:
            del a.wants[y]
        self.home |= dict.fromkeys(b.members, a)
        del self.drafts[b]
        self.register(a)
        return True

    def ready(self, x: Value) -> int:
        if isinstance(x.op, ops.Constant | Parameter):
            return -1
        return self.home[x.node].position if x.node in self.home else self.position[x.node]

    def finish(self, draft: Draft) -> Group:
        anchor = draft.anchor
        nodes = tuple(sorted({*draft.members, *([anchor] if anchor else [])}, key=self.position.__getitem__))
        if anchor and not isinstance(anchor.op, Anchor):
            return Group(nodes, anchor, None, anchor.inputs, anchor.outputs, ())
        nest, inputs = build_nest(draft.axes, draft.reduced, set(draft.members), draft.stores, anchor)
        # A neighbour that was refused may have joined since, when two groups merged.
        refusals = tuple((node, reason) for node, reason in draft.refusals if node not in nodes)
        return Group(nodes, anchor, nest, tuple(inputs), tuple(draft.stores), refusals)
