"""A record of the source model's nodes and tensors, so that tools can say what became of each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphkiln import ops
from graphkiln.graph import Graph, Source, SourceRole, Value

# The operators of the entries that stand for tensors which no node makes.
INPUT, WEIGHT = "input", "weight"

_Key = tuple[str, str, tuple[str, ...]]


@dataclass(eq=False)
class _Visit:
    """One translation of a node. A loop's body, or a function's, may be translated many times."""

    key: _Key
    role: SourceRole
    results: list[Value]
    reads: list["_Visit"]
    parts: list["_Visit"]


@dataclass
class Provenance:
    """A front end adds each node once it is translated, and at last attaches the record to its graph."""

    _visits: list[_Visit] = field(default_factory=list)
    _makers: dict[Value, _Visit] = field(default_factory=dict)
    # Those that are not yet known to lie within another node.
    _outermost: list[_Visit] = field(default_factory=list)

    def mark(self) -> int:
        """Take one before a node is translated, and `add` makes the nodes since then its parts."""
        return len(self._outermost)

    def add_given(self, name: str, operator: str, values: Sequence[Value], alias: str | None = None) -> None:
        self._add(name, operator, "given", [], {name: values, alias or name: values}, None)

    def add(
        self,
        name: str,
        operator: str,
        reads: Iterable[Value],
        tensors: Mapping[str, Iterable[Value]],
        mark: int | None = None,
    ) -> None:
        """`tensors` has each result by its name. A sequence or a complex tensor is several values."""
        reads, results = list(reads), {tensor: list(values) for tensor, values in tensors.items()}
        made = {x for values in results.values() for x in values}
        computed = {x for x in map(_stored, made) if not _is_known(x)}
        if made and made.issubset(reads):
            # It picks from its operands, as from a tuple, and so does not need the others.
            reads = [x for x in reads if x in made or _is_known(_stored(x))]
        role: SourceRole = "work" if computed - {*map(_stored, reads)} else "view" if computed else "folded"
        self._add(name, operator, role, reads, results, mark)

    def _add(
        self,
        name: str,
        operator: str,
        role: SourceRole,
        reads: list[Value],
        tensors: Mapping[str, Iterable[Value]],
        mark: int | None,
    ) -> None:
        first = self.mark() if mark is None else mark
        makers = [self._makers[x] for x in reads if x in self._makers]
        visit = _Visit((name, operator, tuple(tensors)), role, [], makers, self._outermost[first:])
        self._outermost[first:] = [visit]
        self._visits.append(visit)
        for tensor, values in tensors.items():
            for x in values:
                visit.results.append(x)
                self._makers[x] = visit
                ops.source_of(x).hold([(name, tensor)])

    def attach(self, graph: Graph) -> Graph:
        """The graph with its `sources`, which keep no value alive."""
        live, needed = set(_values(graph)), set[_Visit]()
        for visit in reversed(self._visits):
            # A node with no tensor for a result gives sizes or checks them, and nothing here shows who needs those.
            if visit in needed or not live.isdisjoint(visit.results) or (visit.role == "folded" and not visit.results):
                needed.update([visit, *visit.reads])
        numbers = {key: n for n, key in enumerate(dict.fromkeys(visit.key for visit in self._visits))}
        roles = {visit.key: visit.role for visit in self._visits if visit in needed}
        reads, parts = ({key: set[int]() for key in numbers} for _ in range(2))
        for visit in needed:
            reads[visit.key].update(numbers[other.key] for other in visit.reads)
            parts[visit.key].update(numbers[other.key] for other in visit.parts)
        sources = (
            Source(*key, roles.get(key, "dead"), frozenset(reads[key]), frozenset(parts[key])) for key in numbers
        )
        return replace(graph, sources=tuple(sources))


def _is_known(x: Value) -> bool:
    return isinstance(x.op, ops.Constant | ops.Sizes)


def _stored(x: Value) -> Value:
    """The value in which the elements of `x` lie."""
    while isinstance((x := ops.source_of(x)).op, ops.Require):
        x = x.node.inputs[0]
    return x


def _values(graph: Graph) -> Iterator[Value]:
    for node in graph.nodes:
        yield from node.outputs
        for region in node.op.regions:
            yield from _values(region)
