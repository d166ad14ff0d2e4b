"""Values, nodes and graphs.

A value points to the node that makes it, and a node to its operands, so a graph is just its inputs and outputs:
what they don't reach is dead. Side effects are ordered by tokens, which are operands like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, TypeAlias

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import Array, DType
from graphkiln.base.errors import ModelError
from graphkiln.base.once import once
from graphkiln.format.description import Border, Case, Check, Layout, Strides
from graphkiln.symbolic import Dim, Expr, Shape

_FIX = "Fix the symbols with shapes= or dims=."
_NO_NAMES = frozenset[str]()


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Op:
    """A primitive: a frozen dataclass of its attributes, with its type rule and its meaning in NumPy."""

    # Whether constant operands make a constant result.
    foldable: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    @property
    def regions(self) -> tuple[Graph, ...]:
        """Nested graphs. They are closed: whatever they use comes in as an input."""
        return ()

    def with_regions(self, regions: tuple[Graph, ...]) -> Op:
        return self

    def without_rounding(self) -> Op:
        """The op that takes and gives float32 where this one has float16 or bfloat16."""
        return self

    def effort(self, *inputs: Value) -> int:
        """How many elements `evaluate` goes through, if that can be far more than it takes and gives."""
        return 0

    def infer(self, *inputs: Value) -> Type | tuple[Type, ...]:
        """The type of the result, or of each of several. Operands that break the rule raise ModelError."""
        raise NotImplementedError

    def evaluate(self, sizes: Mapping[str, int], /, *arrays: Array) -> Array | tuple[Array, ...]:
        """The result, given the value of every symbol. It folds constants and checks tests, and never runs a model."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Parameter(Op):
    """An input of a graph or a region."""

    name: str
    type: Type
    layout: Layout = "contiguous"
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return self.type


class Node:
    """An op applied to operands.

    `origin` is the name of the source model's node that it came from, and `absorbed` has those that passes merged in.
    `tensors` has the source's tensors whose elements each result holds, as pairs of a node's name and a tensor's.
    """

    __slots__ = ("absorbed", "inputs", "op", "origin", "outputs", "tensors")

    def __init__(self, op: Op, inputs: Iterable[Value] = (), like: Node | None = None) -> None:
        """`like` is a node of the same op and types of operands, which saves applying the type rule again."""
        self.op, self.inputs = op, tuple(inputs)
        self.origin: str | None = None
        self.absorbed = _NO_NAMES
        self.tensors: dict[Value, set[tuple[str, str]]] = {}
        types: Any = like.outputs if like else op.infer(*self.inputs)
        types = types if isinstance(types, tuple) else [types]
        self.outputs: tuple[Value, ...] = tuple([Value(self, t.dtype, t.shape) for t in types])
        limits.count_primitive()
        for x in () if like else self.outputs:
            check_shape(x.shape)


@lru_cache(maxsize=1 << 12)
def check_shape(shape: Shape) -> None:
    """Refuse what is past the limits. What depends on the values of symbols is tested again when they have them."""
    limits.check_rank(len(shape))
    elements = terms = 1
    for size in shape:
        if isinstance(size, Expr):
            (length, depth), terms = sym.complexity(size), terms * len(size.terms)
            if depth > limits.FORMULA_DEPTH:
                raise limits.exceeded(f"the formula of a size is nested {depth} deep", limits.FORMULA_DEPTH, _FIX)
            if (length := max(length, terms)) > limits.FORMULA_LENGTH:
                raise limits.exceeded(f"the formula of a size has {length:,} terms", limits.FORMULA_LENGTH, _FIX)
        elif size < 0:
            raise ModelError(f"a tensor cannot have the shape {list(shape)}")
        elements *= int(max(sym.bounds(size)[0], 1))
    if elements > limits.ELEMENTS:
        raise limits.exceeded(f"a tensor of shape {list(shape)} has too many elements", limits.ELEMENTS)


@cache
def _operators() -> Mapping[str, Callable[..., Value]]:
    """`x + y` is short for a function of `ops`, which is built on this module. So it is found by name, at first use."""
    return resolve_name("graphkiln.ops.primitives.elementwise:OPERATORS")  # type: ignore[no-any-return]


class Value:
    """A tensor. `==` is identity, so that values can be keys: `ops.equal` compares elements."""

    __slots__ = ("dtype", "node", "op", "shape")
    __array_ufunc__: ClassVar[Any] = None

    def __init__(self, node: Node, dtype: DType, shape: Shape) -> None:
        self.node, self.op, self.dtype, self.shape = node, node.op, dtype, shape

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return sym.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def hold(self, tensors: Iterable[tuple[str, str]]) -> None:
        """Note that the elements of these tensors of the source lie in this value."""
        self.node.tensors.setdefault(self, set()).update(tensors)

    def __repr__(self) -> str:
        return f"<{self.op.label}: {self.type}>"

    def __neg__(self) -> Value:
        return _operators()["neg"](self)

    def __abs__(self) -> Value:
        return _operators()["abs"](self)

    def __invert__(self) -> Value:
        return _operators()["not"](self)

    def __add__(self, other: Operand) -> Value:
        return _operators()["add"](self, other)

    def __radd__(self, other: Operand) -> Value:
        return _operators()["add"](other, self)

    def __sub__(self, other: Operand) -> Value:
        return _operators()["sub"](self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _operators()["sub"](other, self)

    def __mul__(self, other: Operand) -> Value:
        return _operators()["mul"](self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _operators()["mul"](other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _operators()["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _operators()["div"](other, self)

    def __pow__(self, other: Operand) -> Value:
        return _operators()["pow"](self, other)

    def __rpow__(self, other: Operand) -> Value:
        return _operators()["pow"](other, self)

    def __and__(self, other: Operand) -> Value:
        return _operators()["and"](self, other)

    def __or__(self, other: Operand) -> Value:
        return _operators()["or"](self, other)

    def __xor__(self, other: Operand) -> Value:
        return _operators()["xor"](self, other)

    def __lt__(self, other: Operand) -> Value:
        return _operators()["lt"](self, other)

    def __gt__(self, other: Operand) -> Value:
        return _operators()["lt"](other, self)

    def __le__(self, other: Operand) -> Value:
        return _operators()["le"](self, other)

    def __ge__(self, other: Operand) -> Value:
        return _operators()["le"](other, self)


Operand: TypeAlias = Value | Expr | float
SourceRole: TypeAlias = Literal["given", "work", "view", "folded", "dead"]


@dataclass(frozen=True)
class Source:
    """A node, input or weight of the source model, and what its front end made of it.

    `reads` has the numbers of the sources that make its operands, and `parts` of those in its subgraphs or its body.
    """

    name: str
    operator: str
    tensors: tuple[str, ...]
    role: SourceRole
    reads: frozenset[int]
    parts: frozenset[int]


@dataclass(frozen=True, eq=False)
class Declaration:
    """A variable, with its first value. The other fields are those of the file's `Variable`."""

    first: Array
    same_as: str | None = None
    layout: Strides | None = None
    auxiliary: bool = False
    random: bool = False


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from parameters to outputs.

    `effects` are the last tokens of its side effects, `variables` its state, and
    `checks` what must hold of the sizes for the shapes to be right. `measures` define the symbols that come from
    data, in order. `defaults` are the values of the inputs that a feed may leave out.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    output_names: tuple[str, ...] = ()
    effects: tuple[Value, ...] = ()
    variables: Mapping[str, Declaration] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    measures: tuple[Value, ...] = ()
    defaults: Mapping[str, Array] = field(default_factory=dict)
    # The source's names for the parameters and buffers that became constants.
    frozen: tuple[str, ...] = ()
    # The external data files that its constants came from, as its source names them.
    files: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    # The symbols for which its source takes a size of 1, and it does not. Each gets a gear.
    needs_gears: tuple[str, ...] = ()
    # These go into the file as they are.
    border: Border | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    cases: tuple[Case, ...] = ()
    attachments: Mapping[str, bytes] = field(default_factory=dict)

    def first_values(self) -> dict[str, Array]:
        return {name: x.first for name, x in self.variables.items() if not x.same_as}

    @once
    def nodes(self) -> tuple[Node, ...]:
        """Every live node, each after its operands and after the measures of the symbols that it mentions."""
        return tuple(walk((*self.inputs, *self.measures, *self.outputs, *self.effects)))


def parameter(name: str, dtype: DType, shape: Iterable[Dim], layout: Layout = "contiguous") -> Value:
    return Node(Parameter(name, Type(dtype, tuple(shape)), layout)).outputs[0]


def walk(values: Iterable[Value], stop: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """The nodes behind `values`, operands first, going no further than the nodes that `stop` picks."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Value]]] = [(None, iter(values))]
    while stack:
        node, operands = stack[-1]
        for x in operands:
            if x.node not in seen and not (stop and stop(x.node)):
                seen.add(x.node)
                stack.append((x.node, iter(x.node.inputs)))
                break
        else:
            stack.pop()
            if node:
                yield node


def label_new_nodes(values: Iterable[Value], origin: str, nested: bool = False) -> None:
    """Give an origin to the nodes behind `values` that have none yet, and with `nested` to those in their regions.

    A region's inputs are left for the branch or loop that it belongs to, which may have to copy them.
    """
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node.origin is not None or (isinstance(node.op, Parameter) and node.op.name.startswith("%")):
            continue
        node.origin = origin
        pending += node.inputs
        for region in node.op.regions if nested else ():
            for x in region.inputs:
                x.node.origin = origin
            label_new_nodes([*region.measures, *region.outputs], origin, nested)


def readers(graph: Graph, nested: bool = False) -> dict[Value, list[Node | None]]:
    """The nodes that use each value, in order, and with `nested` in regions too. None stands for the caller."""
    found: dict[Value, list[Node | None]] = {value: [] for node in graph.nodes for value in node.outputs}
    for node in graph.nodes:
        for value in dict.fromkeys(node.inputs):
            found[value].append(node)
    for value in (*graph.outputs, *graph.effects):
        found[value].append(None)
    for region in (region for node in graph.nodes for region in node.op.regions if nested):
        for value, users in readers(region, nested).items():
            found.setdefault(value, []).extend(users)
    return found
