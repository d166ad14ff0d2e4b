"""Einstein summation, as views, sums and matrix products."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.core import require
from graphkiln.ops.primitives.elementwise import cast
from graphkiln.ops.primitives.reductions import reduce, widen
from graphkiln.ops.primitives.views import broadcast_shapes, broadcast_to, reindex, reshape
from graphkiln.symbolic import Dim

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. The axes of an ellipsis are numbered from its end."""

    x: Value
    labels: tuple[str, ...]

    def arranged(self, labels: Sequence[str], sizes: dict[str, Dim]) -> Value:
        """With these axes. One that it lacks has size 1, and a label that it repeats is a diagonal."""
        shape = [sizes[label] if label in self.labels else 1 for label in labels]
        return reindex(self.x, shape, lambda *i: [i[labels.index(k)] if k in labels else 0 for k in self.labels])

    def summed(self, kept: Collection[str]) -> "_Term":
        if not (axes := [axis for axis, label in enumerate(self.labels) if label not in kept]):
            return self
        total = cast(reduce("add", widen(self.x), axes, keepdims=False), self.x.dtype)
        return _Term(total, tuple(label for label in self.labels if label in kept))


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """NumPy's `einsum`. Of many operands, the pair with the smallest product is always multiplied first."""
    terms, output = _parse(equation, operands)
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.x.shape):
            (sizes[label],) = broadcast_shapes((sizes.get(label, 1),), (size,))
    terms = [_plain(term, sizes) for term in terms]

    def needed(pair: Collection[int]) -> set[str]:
        return set(output).union(*(term.labels for number, term in enumerate(terms) if number not in pair))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(terms[number].labels) for number in pair)
        return a.isdisjoint(b), sym.nominal(sym.product(sizes[label] for label in (a | b) & needed(pair)))

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _contract(terms[first], terms[second], needed(pair), sizes)
        del terms[second]
    return terms[0].summed(output).arranged(output, sizes)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], tuple[str, ...]]:
    left, arrow, right = "".join(equation.split()).partition("->")
    problem = f"the equation {equation!r} does not fit {', '.join(str(x.type) for x in operands)}"

    def labels(text: str, spare: int) -> tuple[str, ...]:
        if not (match := _TERM.fullmatch(text)):
            raise ModelError(f"{text!r} in the equation {equation!r} is not letters with at most one ellipsis")
        return (*match[1], *(map(str, range(-spare, 0)) if match[2] else ()), *match[3])

    texts = left.split(",")
    terms = [_Term(x, labels(text, x.rank - len(text) + 3)) for text, x in zip(texts, operands)]
    if len(texts) != len(operands) or any(len(term.labels) != term.x.rank for term in terms):
        raise ModelError(problem)
    used = [label for term in terms for label in term.labels]
    once = "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
    output = labels(right if arrow else "..." + once, len({label for label in used if not label.isalpha()}))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise ModelError(problem)
    return terms, output


def _plain(term: _Term, sizes: dict[str, Dim]) -> _Term:
    """With no repeated label, and none along which it is known to be broadcast."""
    x, own = term.x, dict(zip(term.labels, term.x.shape))
    for label, size in zip(term.labels, x.shape):
        x = require(x, sym.equal(size, own[label]), f"{list(x.shape)} has no diagonal along {label!r}")
    labels = tuple(label for label in own if own[label] != 1 or sizes[label] == 1)
    return _Term(broadcast_to(_Term(x, term.labels).arranged(labels, own), [sizes[k] for k in labels]), labels)


def _contract(a: _Term, b: _Term, kept: set[str], sizes: dict[str, Dim]) -> _Term:
    a, b = a.summed(kept | set(b.labels)), b.summed(kept | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows, columns = ([label for label in p.labels if label not in q.labels] for p, q in ((a, b), (b, a)))
    labels = (*batch, *rows, *columns)
    if not inner or not (rows or columns):
        # With nothing to reuse, a fused loop beats a batch of tiny matrix products.
        every = (*labels, *inner)
        return _Term(a.arranged(every, sizes) * b.arranged(every, sizes), every).summed(kept)

    def matrices(term: _Term, down: list[str], across: list[str]) -> Value:
        shape = [*(sizes[k] for k in batch), *(sym.product(sizes[k] for k in side) for side in (down, across))]
        return reshape(term.arranged([*batch, *down, *across], sizes), shape)

    product = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)
