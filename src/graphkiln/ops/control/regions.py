"""Tracing a closure into a closed region, and passing tensors of changing shape across its border."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from graphkiln import symbolic as sym
from graphkiln.base.errors import UnsupportedError
from graphkiln.graph import Graph, Parameter, Value, parameter, walk
from graphkiln.ops.control.items import Closure, Item, Pattern, tensors_in
from graphkiln.ops.control.measured_sizes import Measure, NotKnownError, Scope, get, put
from graphkiln.ops.control.region_values import Form, axes, filled, flatten, form_of, unflatten
from graphkiln.ops.primitives.core import Constant, Sizes, sizes, source_of
from graphkiln.ops.primitives.movement import concat
from graphkiln.ops.primitives.views import reshape
from graphkiln.symbolic import Symbol


def measured_in(scope: Scope) -> dict[Symbol, Value]:
    """The measure that defines each of a scope's own symbols."""
    return {symbol: x for x in scope.measures if isinstance(x.op, Measure) for symbol in x.op.symbols}


def parameters_behind(values: Iterable[Value], scope: Scope) -> tuple[list[Value], list[Symbol]]:
    """The parameters on whose elements some values depend, and the symbols from outside the scope that they read."""
    measures, pending = measured_in(scope), list(values)
    parameters: dict[Value, None] = {}
    seen: dict[Symbol, None] = {}
    while pending:
        for node in walk([pending.pop(0)]):
            if isinstance(node.op, Parameter):
                parameters[node.outputs[0]] = None
            for symbol in sorted(sym.symbols(*node.op.items) - set(seen)) if isinstance(node.op, Sizes) else ():
                seen[symbol] = None
                pending += [measures[symbol]] if symbol in measures else []
    return list(parameters), [symbol for symbol in seen if symbol not in measures]


def operands_of(closures: Iterable[Closure]) -> list[Value]:
    """What some closures capture that exists only at run time. The rest stays known inside their regions."""
    captured = dict.fromkeys(x for closure in closures for x in tensors_in(closure.captured))
    return [x for x in captured if not isinstance(source_of(x).op, Constant | Sizes)]


@dataclass(frozen=True)
class Region:
    """A region under construction. Its inputs are `own`, which a loop carries, and then those for its operands."""

    scope: Scope
    own: list[Value] = field(default_factory=list)
    inside: dict[Value, Value] = field(default_factory=dict)

    def declare(self, like: Iterable[Value]) -> list[Value]:
        start = len(self.own)
        self.own.extend(parameter(f"%{start + n}", x.dtype, x.shape) for n, x in enumerate(like))
        return self.own[start:]

    def trace(self, closure: Closure, arguments: Sequence[Item], operands: Sequence[Value]) -> Sequence[Item]:
        self.inside.update((x, parameter(f"%outer{n}", x.dtype, x.shape)) for n, x in enumerate(operands))
        captured = [unflatten(form_of(x), (self.inside.get(y, y) for y in tensors_in([x]))) for x in closure.captured]
        try:
            return closure.body(self.scope, *arguments, *captured)
        except NotKnownError as error:
            parameters, symbols = parameters_behind(error.values, self.scope)
            if any(x in self.own for x in parameters):
                raise UnsupportedError(f"{error}, but may change from one trip of the loop to the next") from None
            error.values = [x for x in operands if self.inside[x] in parameters] + [sizes(s.expr for s in symbols)]
            raise

    def close(self, outputs: Iterable[Value]) -> Graph:
        return Graph((*self.own, *self.inside.values()), tuple(outputs), measures=tuple(self.scope.measures))


@dataclass(frozen=True)
class Crossing:
    """Takes items of these forms across a border, as tensors whose types do not change.

    A tensor whose shape does change goes through a cell of its own, and its position and sizes cross in its place.
    """

    forms: Sequence[Form]
    cells: Sequence[int | None]

    @staticmethod
    def of(scope: Scope, forms: Sequence[Form]) -> "Crossing":
        return Crossing(forms, [scope.cell() if None in axes(x) else None for form in forms for x in form.patterns])

    @property
    def patterns(self) -> list[Pattern]:
        return [pattern for form in self.forms for pattern in form.patterns]

    def send(self, items: Sequence[Item], replacing: Sequence[Value] = ()) -> list[Value]:
        """Each cell is overwritten only once the tensor in `replacing` has been read from it."""
        tensors = [y for form, x in zip(self.forms, items, strict=True) for y in flatten(form, x)]
        for number, (x, pattern, cell) in enumerate(zip(tensors, self.patterns, self.cells)):
            if cell is not None:
                position = reshape(put(cell, 0, x, replacing[number : number + 1]), [1])
                tensors[number] = concat([changing_sizes(x, pattern), position], 0)
        return tensors

    def receive(self, scope: Scope, sent: Sequence[Value]) -> list[Value]:
        # One measure serves them all, since each is a barrier in the plan.
        headers = [x for x, cell in zip(sent, self.cells) if cell is not None]
        numbers: Iterator[sym.Dim] = iter(scope.measure(concat(headers, 0)) if headers else ())
        tensors = []
        for x, pattern, cell in zip(sent, self.patterns, self.cells, strict=True):
            if cell is not None:
                shape = filled(pattern, numbers)
                x = get(cell, next(numbers), pattern.dtype, shape, [x])
            tensors.append(x)
        return tensors

    def items(self, received: Sequence[Value]) -> list[Item]:
        tensors = iter(received)
        return [unflatten(form, tensors) for form in self.forms]


def changing_sizes(x: Value, pattern: Pattern) -> Value:
    """The sizes of a tensor that its pattern leaves open."""
    return sizes(n for n, known in zip(x.shape, axes(pattern)) if known is None)
