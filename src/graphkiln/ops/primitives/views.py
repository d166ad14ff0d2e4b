"""Views: one primitive, an index map, behind reshape, transpose, slice and broadcast."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import I64, Array, DType
from graphkiln.base.errors import ModelError
from graphkiln.base.once import once
from graphkiln.graph import Op, Parameter, Type, Value
from graphkiln.graph.ir import check_shape
from graphkiln.ops.primitives.core import Lazy, apply, concrete, constant, distinct_axes, normalize_axis, require
from graphkiln.symbolic import Dim, Shape, Symbol

# Two index maps are joined only while the result has at most this many divisions: it can double with each.
_MAX_DIVISIONS = 12
# Up to this length of a size's formula, the lengths of slices are so written that those of neighbours add up.
_PLAIN_LENGTH = 40
# How exporters spell the end of a slice that has none.
_NO_END = (1 << 31) - 1
# No axis is this long, so such a step takes one element. Dividing by it could overflow in generated code.
_ENDLESS_STEP = limits.ELEMENTS


@lru_cache(maxsize=1 << 12)
def axes_of(shape: Shape) -> tuple[Symbol, ...]:
    """The symbols in which an index map into this shape is written."""
    check_shape(shape)  # before the index map, whose cost grows with the square of the rank
    return tuple(sym.axis(f"#{number}", size) for number, size in enumerate(shape))


@lru_cache(maxsize=1 << 12)
def index_of(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else axis.expr for size, axis in zip(shape, axes_of(shape)))


@lru_cache(maxsize=1 << 12)
def _in_order(shape: Shape) -> Dim:
    """The index map that takes the elements as they lie."""
    return sym.flatten(index_of(shape), shape)


def offsets_of(offset: Dim, shape: Shape, sizes: Mapping[str, int | Array]) -> Array:
    """An index map's value at every element."""
    extents = tuple(sym.evaluate(n, sizes) for n in shape)
    grid = dict(zip((axis.name for axis in axes_of(shape)), np.indices(extents, sparse=True)))
    return np.broadcast_to(sym.evaluate(offset, {**sizes, **grid}), extents)


@dataclass(frozen=True)
class View(Lazy):
    """The element at `index_of(shape)` is the operand's at the row-major `offset`."""

    shape: Shape
    offset: Dim

    @once
    def foldable(self) -> bool:
        return sym.symbols(self.offset, *self.shape) <= set(axes_of(self.shape))

    @property
    def strides(self) -> tuple[Dim, Shape] | None:
        """(first offset, stride of each axis), if the map is affine."""
        return _strides(self)

    @property
    def is_reshape(self) -> bool:
        """Whether the elements keep their order, from the operand's first on."""
        return self.offset == _in_order(self.shape)

    def at(self, index: Sequence[Dim]) -> Dim:
        return _compose(self, tuple(index))

    def infer(self, *inputs: Value) -> Type:
        return Type(inputs[0].dtype, self.shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        flat, shape = arrays[0].reshape(-1), concrete(self.shape, sizes)
        if 0 in shape:
            return np.empty(shape, flat.dtype)
        if self.is_reshape:
            return flat[: math.prod(shape)].reshape(shape)
        if self.strides is None or flat.dtype == object:
            return np.asarray(flat[offsets_of(self.offset, self.shape, sizes)], flat.dtype)
        first, strides = self.strides
        steps = [stride * flat.strides[0] for stride in concrete(strides, sizes)]
        # Through plain bytes, because as_strided loses the dtypes that NumPy does not define itself.
        start = flat[sym.evaluate(first, sizes) :].view(f"u{flat.itemsize}")
        return np.lib.stride_tricks.as_strided(start, shape, steps, writeable=False).view(flat.dtype)


@lru_cache(maxsize=1 << 12)
def _strides(op: View) -> tuple[Dim, Shape] | None:
    rest, strides, axes = op.offset, [], axes_of(op.shape)
    for axis in axes:
        if (parts := sym.linear(rest, axis)) is None or sym.symbols(parts[0]) & set(axes):
            return None
        strides.append(parts[0])
        rest = parts[1]
    return rest, tuple(strides)


@lru_cache(maxsize=1 << 14)
def _compose(op: View, index: Shape) -> Dim:
    return sym.recombine(sym.substitute(op.offset, dict(zip(axes_of(op.shape), index, strict=True))))


@dataclass(frozen=True)
class Iota(Op):
    """An int64 tensor whose elements are a function of their index."""

    shape: Shape
    formula: Dim

    @property
    def foldable(self) -> bool:  # type: ignore[override]
        return View(self.shape, self.formula).foldable

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, self.shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        return offsets_of(self.formula, self.shape, sizes).astype(np.int64)


def iota(shape: Sequence[Dim], formula: Callable[..., Dim] = lambda i: i) -> Value:
    return apply(Iota(tuple(shape), formula(*index_of(tuple(shape)))))


def as_view(x: Value) -> tuple[Value, View]:
    """`x` as a view of something: of itself, if it is no view."""
    if isinstance(x.op, View):
        return x.node.inputs[0], x.op
    return x, View(x.shape, _in_order(x.shape))


def view(x: Value, op: View) -> Value:
    if 0 in op.shape:
        return apply(View(op.shape, 0), constant(0, x.dtype))
    if isinstance(x.op, View) and (offset := _join(x.op, op)) is not None:
        x, op = x.node.inputs[0], View(op.shape, offset)
    return x if op.shape == x.shape and op.is_reshape else apply(op, x)


@lru_cache(maxsize=1 << 12)
def _join(first: View, second: View) -> Dim | None:
    offset = first.at(sym.unflatten(second.offset, first.shape))
    return offset if is_cheap(offset, axes_of(second.shape)) else None


def is_cheap(offset: Dim, axes: Sequence[Symbol]) -> bool:
    """Formulas of sizes alone are worked out once, and so do not count."""
    return sum(not call.free.isdisjoint(axes) for call in sym.calls(offset)) <= _MAX_DIVISIONS


def before_view(x: Value, function: Callable[[Value], Value]) -> Value:
    """An elementwise function of `x`, applied to what `x` is a view of, unless that is a strided input."""
    source, shown = as_view(x)
    if isinstance(source.op, Parameter) and source.op.layout == "strided":
        return function(x)
    return view(function(source), shown)


def reindex(x: Value, shape: Sequence[Dim], index: Callable[..., Sequence[Dim]]) -> Value:
    """The view y of this shape with y[i, j, ...] == x[index(i, j, ...)]. The index must lie inside `x`."""
    shape = tuple(shape)
    at = index(*index_of(shape))
    if isinstance(x.op, View) and 0 not in shape and x.op.strides:
        return view(x.node.inputs[0], View(shape, x.op.at(at)))
    return view(x, View(shape, sym.flatten(at, x.shape)))


def with_shape(x: Value, shape: Sequence[Dim], problem: str) -> Value:
    """`x` with this shape, which it must have already, though perhaps in other symbols."""
    if x.shape == tuple(shape):
        return x
    if x.rank != len(shape):
        raise ModelError(problem)
    for have, want in zip(x.shape, shape):
        x = require(x, sym.equal(have, want), problem)
    return reindex(x, shape, lambda *i: i)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1, for whatever is left."""
    shape, problem = tuple(shape), f"cannot reshape {list(x.shape)} to {list(shape)}"
    if -1 in shape:
        if shape.count(-1) > 1 or (others := sym.product(n for n in shape if n != -1)) == 0:
            raise ModelError(problem)
        shape = tuple(x.size // others if n == -1 else n for n in shape)
    x = _require_sizes(require(x, sym.equal(x.size, sym.product(shape)), problem), shape, problem)
    return view(x, View(shape, _in_order(shape)))


def _require_sizes(x: Value, shape: Shape, problem: str) -> Value:
    for size in shape:
        x = x if sym.nonnegative(size) else require(x, sym.at_most(0, size), problem)
    return x


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    order = [normalize_axis(axis, x.rank) for axis in permutation]
    if sorted(order) != list(range(x.rank)):
        raise ModelError(f"{list(permutation)} is not a permutation of the axes of {list(x.shape)}")
    return reindex(x, [x.shape[axis] for axis in order], lambda *i: [i[order.index(a)] for a in range(x.rank)])


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """Insert axes of size one, at these places in the result."""
    rank, old = x.rank + len(axes), iter(x.shape)
    new = distinct_axes(axes, rank)
    shape = [1 if axis in new else next(old) for axis in range(rank)]
    return reindex(x, shape, lambda *i: [i[axis] for axis in range(rank) if axis not in new])


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    gone = sorted({normalize_axis(axis, x.rank) for axis in axes})
    for axis in gone:
        x = require(x, sym.equal(x.shape[axis], 1), f"cannot squeeze axis {axis} of {list(x.shape)}")
    kept = [axis for axis in range(x.rank) if axis not in gone]
    shape = [x.shape[axis] for axis in kept]
    return reindex(x, shape, lambda *i: [0 if axis in gone else i[kept.index(axis)] for axis in range(x.rank)])


def along(x: Value, axis: int, size: Dim, position: Callable[[Dim], Dim]) -> Value:
    """The view with `size` elements along one axis, of which the i-th is the operand's at position(i)."""
    axis = normalize_axis(axis, x.rank)
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return reindex(x, shape, lambda *i: (*i[:axis], position(i[axis]), *i[axis + 1 :]))


def narrow(x: Value, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Value:
    """`size` elements from `start` on, all of which must exist."""
    return along(x, axis, size, lambda i: start + i * step)


def slice(x: Value, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1) -> Value:
    """Python's slicing: a negative end counts from the back, and ends are clamped."""
    if step == 0:
        raise ModelError("the step of a slice cannot be 0")
    size = x.shape[normalize_axis(axis, x.rank)]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(end: Dim | None, default: Dim) -> Dim:
        if end is None:
            return default
        if end == 0 and step > 0:
            return 0
        if isinstance(end, int) and not isinstance(size, int) and abs(end) >= _NO_END:
            return high if end > 0 else low
        is_negative = sym.minimum(sym.maximum(-end, 0), 1)
        return sym.minimum(sym.maximum(end + size * is_negative, low), high)

    first, last = (clamp(start, low), clamp(stop, high)) if step > 0 else (clamp(start, high), clamp(stop, low))
    distance = last - first if step > 0 else first - last
    if step > 0 and not sym.symbols(start or 0, stop or 0) and (step > 1 or sym.complexity(size)[0] > _PLAIN_LENGTH):
        # The same wherever it is positive, but it mentions the size once, so does not double with each slice.
        begin, end = sym.nominal(start or 0), _NO_END if stop is None else sym.nominal(stop)
        if begin >= 0:
            distance = (size + end if end < 0 else last) - begin
        elif end < 0 or end >= _NO_END:
            distance = sym.minimum(size, -begin) + min(end, 0)
    if abs(step) >= _ENDLESS_STEP:
        return narrow(x, axis, first, sym.minimum(sym.maximum(distance, 0), 1))
    return narrow(x, axis, first, sym.maximum(sym.ceildiv(distance, abs(step)), 0), step)


def split(x: Value, axis: int, parts: Sequence[Dim]) -> list[Value]:
    size = x.shape[normalize_axis(axis, x.rank)]
    problem = f"cannot split {size} elements into {list(parts)}"
    x = _require_sizes(require(x, sym.equal(sum(parts), size), problem), tuple(parts), problem)
    return [narrow(x, axis, start, part) for start, part in zip(accumulate([0, *parts]), parts)]


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. Where sizes cannot be told apart here, `broadcast_to` checks them at entry."""
    if len(set(shapes)) == 1:
        return shapes[0]
    rank, result = max(map(len, shapes)), []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        candidates = _deciding([size for size in column if size != 1] or [1])
        if len(fixed := {size for size in candidates if isinstance(size, int)}) > 1:
            raise ModelError("cannot broadcast " + " with ".join(str(list(shape)) for shape in shapes))
        result.append(fixed.pop() if fixed else _broadcast_size(frozenset(candidates)))
    return tuple(result)


def _deciding(sizes: list[Dim]) -> list[Dim]:
    """One size that is 1 only where all the others are, or else all of them. So a residual's crop adds no formula."""
    if len(set(sizes)) > 1 and not any(isinstance(size, int) for size in sizes):
        for size in sorted(sizes, key=sym.complexity):
            if all(_never_one(size, other - 2) and _never_one(size, other, -other) for other in sizes):
                return [size]
    return sizes


def _never_one(size: Dim, *margins: Dim) -> bool:
    """Whether `size` cannot be 1 while the margins are all zero or more."""
    is_multiple = isinstance(size, sym.Expr) and math.gcd(*size.terms.values()) > 1
    return is_multiple or sym.never(size - 1, 1 - size, *margins)


@lru_cache(maxsize=1 << 12)
def _broadcast_size(sizes: frozenset[Dim]) -> Dim:
    """The largest of some symbolic sizes, times a factor that is 0 if one of them is, since 0 and 1 broadcast to 0.

    The formula depends only on the sizes that first met, so it does not grow as results are broadcast again.
    """
    if len(sizes) == 1:
        return next(iter(sizes))
    parts = sorted({part for size in sizes for part in _broadcast_parts(size)}, key=str)
    largest = reduce(sym.maximum, parts)
    return largest * reduce(sym.minimum, [1, *(part for part in parts if _may_empty(part, largest))])


def _may_empty(size: Dim, largest: Dim) -> bool:
    """Unless `size` is surely not 0 while `largest` is 1."""
    return not sym.nonnegative(size - sym.minimum(largest, 1)) and not _never_one(largest, size, -size)


def _broadcast_parts(size: Dim) -> set[Dim]:
    """The sizes of which `_broadcast_size` made this one, or else the size itself."""
    if not isinstance(size, sym.Expr):
        return {size}
    for factor in (atom for atom in next(iter(size.terms)) if isinstance(atom, sym.Call) and atom.op == "min"):
        if size % factor.expr == 0 and 1 in (flags := _operands(factor.expr, "min")):
            parts = _operands(size // factor.expr, "max") | flags - {1}
            if len(parts) > 1 and size not in parts and _broadcast_size(frozenset(parts)) == size:
                return parts
    return {size}


def _operands(size: Dim, op: str) -> set[Dim]:
    """Of a chain of minima or of maxima."""
    calls = [call for call in sym.calls(size) if call.op == op and call.expr == size]
    return _operands(calls[0].a, op) | _operands(calls[0].b, op) if calls else {size}


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    if (shape := tuple(shape)) == x.shape:
        return x
    problem = f"cannot broadcast {list(x.shape)} to {list(shape)}"
    if x.rank > len(shape):
        raise ModelError(problem)
    extra, strides = len(shape) - x.rank, []
    for have, want in zip(x.shape, shape[extra:]):
        if have not in (1, want):
            x = require(x, sym.one_of(sym.equal(have, want), sym.equal(have, 1)), problem)
        strides.append(1 if have == want or (have != 1 and _never_one(have, want - 2)) else _step(have, want))
    x = _require_sizes(x, shape, problem)
    return reindex(x, shape, lambda *i: [position * stride for position, stride in zip(i[extra:], strides)])


def _step(have: Dim, want: Dim) -> Dim:
    """1 if `have` turns out to be `want`, and 0 if it is 1."""
    last = sym.maximum(have - 1, 0)
    # Where a skip connection meets its own input's size, this form lets indices be proved to lie inside.
    related = sym.symbols(have) == sym.symbols(want) and sym.nominal(have) == sym.nominal(want) > 1
    return sym.Call("floordiv", last, want - 1).expr if related else sym.minimum(last, 1)


def full(shape: Sequence[Dim], fill: float, dtype: DType) -> Value:
    return broadcast_to(constant(fill, dtype), shape)
