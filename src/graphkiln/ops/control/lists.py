"""Lists of tensors. They stay compile-time lists for as long as their lengths and positions are known."""

from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64, U8, DType
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Value
from graphkiln.ops.control.flow import choose, known_scalar, repeat
from graphkiln.ops.control.items import Closure, Item, List, Listed, Pattern, Table
from graphkiln.ops.control.measured_sizes import HEAP, Scope, cell_bytes, cell_type, get, put
from graphkiln.ops.control.region_values import axes, common, filled, pattern_of, rows_of, store
from graphkiln.ops.control.regions import measured_in
from graphkiln.ops.primitives.checks import checked
from graphkiln.ops.primitives.core import normalize_axis, require
from graphkiln.ops.primitives.elementwise import cast, lift, maximum, where
from graphkiln.ops.primitives.movement import concat, take
from graphkiln.ops.primitives.reductions import reduce
from graphkiln.ops.primitives.views import iota, move_axis, narrow, reshape, unsqueeze
from graphkiln.symbolic import Dim, Shape

# A longer list is built by a loop, so that the code stays small.
_UNROLL_LIMIT = 64
_EMPTY = "cannot concatenate an empty sequence"


def listed(dtype: DType, tensors: Sequence[Value]) -> Listed:
    for x in tensors:
        if x.dtype is not dtype:
            raise ModelError(f"a sequence of {dtype} cannot hold {x.dtype}")
    return Listed(dtype, tuple(tensors))


def length(xs: List) -> Dim:
    return len(xs.tensors) if isinstance(xs, Listed) else xs.rows.shape[0]


def _position(position: Value | Dim, count: Dim, past_end: bool = False) -> Value:
    """A position from the front, given one that may count from the back."""
    at, problem = cast(reshape(lift(position), ()), I64), "a position is out of range for the sequence"
    inside = (at >= lift(-count)) & (at < lift(count + past_end))
    if known_scalar(inside) == 0 or count + past_end == 0:
        raise ModelError(f"{problem}, whose length is {count}")
    return checked(where(at < 0, at + lift(count), at), inside, problem)


def _table(xs: List) -> Table:
    return xs if isinstance(xs, Table) else Table(common(map(pattern_of, xs.tensors)), rows_of(xs))


def _shape(scope: Scope, pattern: Pattern, row: Value) -> Shape:
    if pattern.shape is None:
        raise UnsupportedError("a sequence whose tensors differ in rank cannot be read at a run-time position")
    unknown = [narrow(row, 0, 1 + axis, 1) for axis, n in enumerate(pattern.shape) if n is None]
    return filled(pattern, scope.measure(concat(unknown, 0)) if unknown else ())


def at(scope: Scope, xs: List, position: Value | Dim) -> Value:
    index = _position(position, length(xs))
    if isinstance(xs, Table):
        row = take(xs.rows, index, 0)
        return get(HEAP, take(row, lift(0), 0), xs.dtype, _shape(scope, xs.pattern, row))
    (x,) = choose(scope, index, [Closure(lambda _, x: [x], [x]) for x in xs.tensors])
    assert isinstance(x, Value)
    return x


def insert(xs: List, x: Value, position: Value | None = None) -> List:
    count, new = length(xs), listed(xs.dtype, [x])
    index = lift(count) if position is None else _position(position, count, past_end=True)
    if isinstance(xs, Table):
        old = rows_of(xs, 1 + x.rank)
        table = Table(common([xs.pattern, pattern_of(x)]), concat([old, rows_of(new, sym.nominal(old.shape[1]))], 0))
    elif isinstance(known := known_scalar(index), int):
        return Listed(xs.dtype, (*xs.tensors[:known], x, *xs.tensors[known:]))
    else:
        table = _table(Listed(xs.dtype, (*xs.tensors, x)))
    if position is None:
        return table
    i = iota([count + 1])
    return Table(table.pattern, take(table.rows, where(i < index, i, where(i > index, i - 1, lift(count))), 0))


def erase(scope: Scope, xs: List, position: Value | Dim) -> List:
    index = _position(position, length(xs))
    if isinstance(xs, Listed) and isinstance(known := known_scalar(index), int):
        return Listed(xs.dtype, xs.tensors[:known] + xs.tensors[known + 1 :])
    if not sym.nonnegative(length(xs) - 2):  # With no row left to pick, nothing else would check the position.
        scope.measure(index)
    table, i = _table(xs), iota([sym.maximum(length(xs) - 1, 0)])
    return Table(table.pattern, take(table.rows, where(i < index, i, i + 1), 0))


def build(scope: Scope, count: Dim, member: Closure) -> list[List]:
    """Several lists at once, of which `member` gives the tensors at a position."""
    if isinstance(count, int) and 0 < count <= _UNROLL_LIMIT:
        columns = zip(*(_tensors(member.inline(scope, lift(i))) for i in range(count)))
        return [listed(tensors[0].dtype, tensors) for tensors in columns]
    patterns: list[Pattern] = []

    def body(inner: Scope, *items: Item) -> Sequence[Item]:
        tensors = _tensors(member.body(inner, *items))
        patterns[:] = [pattern_of(x, measured_in(inner).keys()) for x in tensors]
        return None, *map(store, tensors)

    _, rows = repeat(scope, Closure(body, member.captured), (), count)
    return list(map(Table, patterns, rows))


def _tensors(items: Sequence[Item]) -> list[Value]:
    if len(tensors := [x for x in items if isinstance(x, Value)]) < len(items):
        raise ModelError("a sequence can hold only tensors")
    return tensors


def concatenate(scope: Scope, xs: List, axis: int, new_axis: bool = False) -> Value:
    if length(xs) == 0:
        raise ModelError(_EMPTY)
    if isinstance(xs, Listed):
        return concat([unsqueeze(x, [axis]) if new_axis else x for x in xs.tensors], axis)
    if xs.pattern.shape is None:
        raise UnsupportedError("cannot concatenate a sequence whose tensors may differ in rank")
    axis, cell = normalize_axis(axis, len(axes(xs.pattern)) + new_axis), scope.cell()
    start = checked(lift(0), lift(length(xs)) > 0, _EMPTY)
    others = list(_shape(scope, xs.pattern, take(xs.rows, start, 0)))
    if new_axis:
        total = length(xs)
    else:
        del others[axis]
        each = xs.pattern.shape[axis]
        total = scope.measure(reduce("add", narrow(xs.rows, 1, 1 + axis, 1)))[0] if each is None else each * length(xs)

    # With the axis in front, the tensors follow one another in memory.
    def append(inner: Scope, trip: Value, end: Value, table: Table) -> Sequence[Item]:
        x = at(inner, table, trip)
        x = unsqueeze(x, [0]) if new_axis else move_axis(x, axis, 0)
        for have, want in zip(x.shape[1:], others):
            x = require(x, sym.equal(have, want), "the tensors of the sequence do not fit together")
        return None, put(cell, end, x) + lift(cell_bytes(x))

    (end,), _ = repeat(scope, Closure(append, [xs]), [start], length(xs))
    return move_axis(get(cell, 0, xs.dtype, (total, *others), _tensors([end])), 0, axis)


def heap_of(scope: Scope, xs: Table) -> Value:
    """The bytes of the heap, as far as the positions in a table reach."""
    count, width = xs.rows.shape
    elements = reduce("mul", abs(narrow(xs.rows, 1, 1, width - 1)), [1])
    ends = reshape(narrow(xs.rows, 1, 0, 1) + elements * cell_type(xs.dtype).itemsize, [count])
    return get(HEAP, 0, U8, scope.measure(maximum(reduce("max", ends), 0)), [xs.rows])
