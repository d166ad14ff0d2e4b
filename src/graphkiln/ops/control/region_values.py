"""One representation for items that differ between the arms of a branch or the trips of a loop."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Value
from graphkiln.ops.control.items import Item, List, Listed, Map, Maybe, Pattern, Table
from graphkiln.ops.control.measured_sizes import END, HEAP, put
from graphkiln.ops.primitives.core import constant, sizes
from graphkiln.ops.primitives.movement import concat, pad
from graphkiln.ops.primitives.views import full, reshape
from graphkiln.symbolic import Dim, Shape, Symbol


class RankError(UnsupportedError):
    """Tensors of different ranks meet."""


@dataclass(frozen=True)
class Form:
    """How an item is made of tensors. `parts` describes those, and `element` the members of a list."""

    kind: Literal["nothing", "tensor", "listed", "table"]
    parts: tuple[Pattern, ...] = ()
    element: Pattern | None = None
    optional: bool = False

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        """Of each tensor that `flatten` gives."""
        return (Pattern(BOOL, ()),) * self.optional + self.parts


def pattern_of(x: Value | Pattern, hidden: Set[Symbol] = frozenset()) -> Pattern:
    """What can be said of a tensor where the `hidden` symbols have no value."""
    if x.shape is None:
        return Pattern(x.dtype, None)
    return Pattern(x.dtype, tuple(None if n is None or sym.symbols(n) & hidden else n for n in x.shape))


def common(patterns: Iterable[Pattern]) -> Pattern:
    def of_two(a: Pattern, b: Pattern) -> Pattern:
        if a.dtype is not b.dtype:
            raise ModelError(f"one value cannot be both {a.dtype} and {b.dtype}")
        if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
            return Pattern(a.dtype, None)
        return Pattern(a.dtype, tuple(m if m == n else None for m, n in zip(a.shape, b.shape)))

    return reduce(of_two, patterns)


def axes(pattern: Pattern) -> tuple[Dim | None, ...]:
    if pattern.shape is None:
        raise RankError("the rank of a tensor must be known at compile time")
    return pattern.shape


def filled(pattern: Pattern, unknown: Iterable[Dim]) -> Shape:
    """The pattern's shape, with these sizes in its gaps."""
    rest = iter(unknown)
    return tuple(next(rest) if n is None else n for n in axes(pattern))


def stand_in(pattern: Pattern) -> Value:
    return full([0 if n is None else n for n in axes(pattern)], 0, pattern.dtype)


def form_of(x: Item, hidden: Set[Symbol] = frozenset()) -> Form:
    match x:
        case Value():
            return Form("tensor", (pattern_of(x, hidden),))
        case Listed():
            return Form("listed", tuple(pattern_of(y, hidden) for y in x.tensors), Pattern(x.dtype, None))
        case Table():
            return Form("table", (pattern_of(x.rows, hidden),), pattern_of(x.pattern, hidden))
        case Maybe():
            return replace(form_of(x.content, hidden), optional=True)
        case Map():
            raise UnsupportedError("a map cannot go into or out of a subgraph")
    return Form("nothing")


def join(a: Form, b: Form) -> Form:
    """The most specific form that holds the items of both."""
    if a == b:
        return a
    if "nothing" in (a.kind, b.kind):
        form = b if a.kind == "nothing" else a
        return replace(_table_form(form) if form.kind == "table" else form, optional=True)
    if (a.kind == "tensor") != (b.kind == "tensor"):
        raise ModelError("one value cannot be both a tensor and a sequence")
    element = a.element and b.element and common([a.element, b.element])
    optional = a.optional or b.optional
    if a.kind == b.kind != "table" and len(a.parts) == len(b.parts):
        parts = tuple(map(common, zip(a.parts, b.parts)))
        if all(part.shape is not None for part in parts):
            return Form(a.kind, parts, element, optional)
    if a.kind == "tensor":
        raise RankError(f"a result has rank {len(axes(a.parts[0]))} or {len(axes(b.parts[0]))}")
    return replace(_table_form(a, b), optional=optional)


def _table_form(*forms: Form) -> Form:
    members: list[Pattern] = []
    width = 1
    for form in forms:
        if form.kind == "table":
            assert form.element is not None
            members, width = [*members, form.element], max(width, _width(form))
        else:
            members, width = [*members, *form.parts], max([width, *(1 + len(axes(x)) for x in form.parts)])
    return Form("table", (Pattern(I64, (None, width)),), common(members))


def _width(table: Form) -> int:
    width = axes(table.parts[0])[1]
    assert isinstance(width, int)
    return width


def store(x: Value) -> Value:
    """Put a tensor in the heap, and give its row of a table."""
    return concat([reshape(put(HEAP, END, x), [1]), sizes(x.shape)], 0)


def rows_of(x: List, width: int = 1) -> Value:
    """A list as the rows of a table that is at least this wide."""
    blocks = [x.rows] if isinstance(x, Table) else [reshape(store(y), [1, 1 + y.rank]) for y in x.tensors]
    width = max([width, *(sym.nominal(block.shape[1]) for block in blocks)])
    padded = [pad(block, [(0, 0), (0, width - block.shape[1])], fill=-1) for block in blocks]
    return concat(padded, 0) if padded else full([0, width], 0, I64)


def flatten(form: Form, x: Item) -> list[Value]:
    """The tensors that stand for an item which this form holds."""
    present, content = (x.present, x.content) if isinstance(x, Maybe) else (constant(x is not None), x)
    if content is None:
        parts = [stand_in(part) for part in form.parts]
    elif isinstance(content, Value):
        parts = [content]
    elif isinstance(content, Listed) and form.kind == "listed":
        parts = list(content.tensors)
    else:
        assert not isinstance(content, Map)
        parts = [rows_of(content, _width(form))]
    return [present] * form.optional + parts


def unflatten(form: Form, tensors: Iterator[Value]) -> Item:
    """The reverse of `flatten`. It takes only as many tensors as it needs."""
    if form.kind == "nothing":
        return None
    present = next(tensors) if form.optional else None
    parts = tuple(next(tensors) for _ in form.parts)
    content: Value | List
    if form.element is None:
        content = parts[0]
    else:
        content = Table(form.element, parts[0]) if form.kind == "table" else Listed(form.element.dtype, parts)
    return content if present is None else Maybe(present, content)
