"""Constants, and `apply`, through which every node is made and folded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import F32, I64, STRING, Array, DType, dtype_of
from graphkiln.base.errors import ModelError, RunError
from graphkiln.graph import Node, Op, Type, Value
from graphkiln.symbolic import Condition, Dim, Shape

# Folding may make a constant of this many elements from smaller ones. A larger one is cheaper to compute than to load.
FOLD_LIMIT = 1 << 20
# Tensors of sizes are about as long as a rank.
_SIZES_LIMIT = 256


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """An array that no pass writes to. It is often a view of the mapped source file."""

    array: Array
    # If it was folded, the bytes of the model's own data that went into it.
    stored: int | None = None
    # If it is a half that was folded and lost something by rounding, the float32s that other operators see.
    unrounded: Array | None = None
    # If it is a float32 that was only cast from halves, those. A back end may store them in its place.
    halves: Array | None = None

    def infer(self, *inputs: Value) -> Type:
        return Type(dtype_of(self.array.dtype), self.array.shape)

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        return self.array


@dataclass(frozen=True)
class Sizes(Op):
    """A small integer tensor whose elements are symbolic. Arithmetic on shapes is done on these, at compile time."""

    items: Shape
    type: Type
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return self.type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        items = np.array([sym.evaluate(item, sizes) for item in self.items], np.int64)
        return items.astype(self.type.dtype.numpy).reshape(concrete(self.type.shape, sizes))


@dataclass(frozen=True)
class Require(Op):
    """Its operand, on a condition about sizes. The first pass moves the condition to the graph's checks."""

    condition: Condition
    problem: str
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        if not sym.holds(self.condition, sizes):
            raise RunError(f"{self.problem}: it needs {self.condition.text}")
        return arrays[0]


class Rearrangement(Op):
    """An op that only moves elements, so it evaluates on symbolic ones as well."""


class Lazy(Rearrangement):
    """An op of one operand that is left standing over a large constant, so that a chain of them copies only once."""


class SeesStorage(Op):
    """An op that gets a half as it is stored. Any other op gets the float32 that it was computed as."""


def evaluate_unrounded(node: Node, sizes: Mapping[str, int], arrays: Sequence[Array]) -> tuple[Array, ...]:
    """A node's results. Among them and the operands, a half may be an array of float32 that is not yet rounded."""
    op, pairs = node.op, list(zip(node.inputs, arrays, strict=True))
    if isinstance(op, SeesStorage):
        arrays = [as_stored(array, x) for x, array in pairs]
    elif not isinstance(op, Rearrangement) or any(x.dtype.is_half and array.itemsize == 4 for x, array in pairs):
        arrays = [array.astype(np.float32, copy=False) if x.dtype.is_half else array for x, array in pairs]
    results = op.without_rounding().evaluate(sizes, *arrays)
    return results if isinstance(results, tuple) else (results,)


def as_stored(array: Array, x: Value) -> Array:
    return array.astype(x.dtype.numpy, copy=False) if x.dtype.is_half else array


def constant(data: Any, dtype: DType | None = None) -> Value:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype.numpy if dtype else None)
    except (OverflowError, ValueError):
        if not isinstance(data, int | float):
            raise
        raise ModelError(f"{data} is not a value of {dtype}") from None
    return Node(Constant(array)).outputs[0]


def sizes(items: Iterable[Dim], shape: Shape | None = None, dtype: DType = I64) -> Value:
    """A tensor of sizes: a vector unless `shape` says otherwise."""
    items = tuple(items)
    op = Sizes(items, Type(dtype, (len(items),) if shape is None else shape))
    return Node(op).outputs[0] if sym.symbols(*items) else constant(op.evaluate({}))


def require(x: Value, condition: Condition, problem: str) -> Value:
    """`x`, provided that the condition holds. If it never can, that is the `problem`."""
    if condition.refuted:
        raise ModelError(problem)
    return x if condition.proved else Node(Require(condition, problem), [x]).outputs[0]


def concrete(shape: Iterable[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([sym.evaluate(n, sizes) for n in shape])


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def distinct_axes(axes: Iterable[int], rank: int) -> list[int]:
    """The axes, counted from the front and in their own order, of which no two may be the same."""
    axes = list(axes)
    if len(set(normal := [normalize_axis(axis, rank) for axis in axes])) < len(axes):
        raise ModelError(f"the axes {axes} repeat")
    return normal


def source_of(x: Value) -> Value:
    """The value whose elements `x` shows."""
    while isinstance(x.op, Lazy):
        x = x.node.inputs[0]
    return x


def _shown_bytes(x: Value) -> int | None:
    """The size of the largest of a constant and the views that lead from it to `x`, if `x` is such a view."""
    largest = 0
    while isinstance(x.op, Lazy) and x.op.foldable:
        largest, x = max(largest, sym.nominal(x.nbytes)), x.node.inputs[0]
    return largest if isinstance(x.op, Constant) else None


def _stored_bytes(sources: Iterable[Value]) -> int:
    """About how much of the model's own data lies behind these. Folded constants may all come from the same."""
    known = [x.op for x in set(sources) if isinstance(x.op, Constant)]
    own = sum(op.array.nbytes for op in known if op.stored is None)
    return own + max((op.stored or 0 for op in known), default=0)


def is_constant(x: Value) -> bool:
    """A view that repeats a constant until it is too large to make does not count."""
    if (shown := _shown_bytes(x)) is None:
        return False
    return shown <= max(limits.GENERATED_BYTES, limits.EXPANSION * _stored_bytes([source_of(x)]))


def array_of(x: Value) -> Array | None:
    """The elements of a constant, with no copy if strides can express its views."""
    shown = _shown_bytes(x)
    return None if shown is None or not limits.may_generate(shown, _stored_bytes([source_of(x)])) else _known(x)


def scalar_of(x: Value) -> Any:
    """The Python number that every element of `x` is known to be, or None."""
    op = source_of(x).op
    return op.array.item() if isinstance(op, Constant) and op.array.size == 1 else None


def sizes_of(x: Value) -> Shape | None:
    """The elements of an integer tensor in row-major order, if they are known, even as symbols."""
    known = None if x.dtype.is_float or x.dtype is STRING else _known(x, FOLD_LIMIT)
    return None if known is None else tuple(n if isinstance(n, sym.Expr) else int(n) for n in known.ravel().tolist())


def _known(x: Value, most: int = limits.ELEMENTS, unrounded: bool = False) -> Array | None:
    """Unless a view on the way has more than `most` elements."""
    views = []
    while isinstance(x.op, Lazy) and x.op.foldable:
        views.append(x)
        x = x.node.inputs[0]
    if not isinstance(x.op, Constant | Sizes) or any(sym.nominal(view.size) > most for view in views):
        return None
    array = x.op.array if isinstance(x.op, Constant) else np.array(x.op.items, object).reshape(concrete(x.shape, {}))
    if unrounded and isinstance(x.op, Constant) and x.op.unrounded is not None:
        array = x.op.unrounded
    for view in reversed(views):
        array = np.asarray(view.op.evaluate({}, array))
    return array


def apply(op: Op, *inputs: Value) -> Value:
    (result,) = apply_many(op, *inputs)
    return result


def apply_many(op: Op, *inputs: Value, like: Node | None = None) -> tuple[Value, ...]:
    """The results of an op: constants if its operands are known, or else a new node's."""
    node = Node(op, inputs, like)
    return _fold(node) or node.outputs


def _fold(node: Node) -> tuple[Value, ...] | None:
    op, sources = node.op, [source_of(x) for x in node.inputs]
    for x in sources:
        if not isinstance(x.op, (Constant, Sizes)):
            return None
    if not op.foldable or sym.symbols(*[n for x in (*node.inputs, *node.outputs) for n in x.shape]):
        return None
    largest, stored = (sum(sym.nominal(x.size) for x in values) for values in (node.outputs, sources))
    symbolic = any(isinstance(x.op, Sizes) for x in sources)
    if isinstance(op, Lazy):
        limit = _SIZES_LIMIT if symbolic else min(stored, _SIZES_LIMIT)
    else:
        limit = _SIZES_LIMIT if symbolic else max(FOLD_LIMIT, 4 * stored)
    if largest > limit or op.effort(*node.inputs) > 64 * max(FOLD_LIMIT, stored):
        return None
    own = _stored_bytes(sources)
    if not limits.may_generate(sum(sym.nominal(x.nbytes) for x in node.outputs), own):
        return None
    most = 16 * max(FOLD_LIMIT, stored)
    arrays = [array for x in node.inputs if (array := _known(x, most, unrounded=True)) is not None]
    if len(arrays) < len(node.inputs):
        return None
    if symbolic:
        return _fold_sizes(node, arrays)
    try:
        with np.errstate(all="ignore"):
            results = evaluate_unrounded(node, {}, arrays)
            if op.label == "cast" and node.inputs[0].dtype.is_half and node.outputs[0].dtype is F32:
                halves = arrays[0] if arrays[0].itemsize == 2 else None
                return Node(Constant(np.asarray(results[0]), own, halves=halves)).outputs
            return tuple(_folded(np.asarray(array), x, own) for array, x in zip(results, node.outputs))
    except RunError:
        return None  # It may lie in a branch that is never taken: leave it to fail at run time.


def _folded(array: Array, like: Value, stored: int) -> Value:
    rounded = as_stored(array, like)
    is_exact = rounded is array or np.array_equal(rounded.astype(array.dtype), array)
    return Node(Constant(rounded, stored, None if is_exact else array)).outputs[0]


def _fold_sizes(node: Node, arrays: list[Array]) -> tuple[Value, ...] | None:
    result = node.outputs[0]
    if any(x.dtype.is_float for x in (*node.inputs, result)):
        return None
    if isinstance(node.op, Rearrangement):
        try:
            items = np.asarray(node.op.evaluate({}, *arrays), object)
        except RunError:
            return None
    elif (rule := getattr(node.op, "evaluate_sizes", None)) is None or (items := rule(*arrays)) is None:
        return None
    dims = [n if isinstance(n, sym.Expr) else int(n) for n in np.asarray(items, object).ravel().tolist()]
    if not isinstance(node.op, Rearrangement) and not all(map(sym.is_modest, dims)):
        return None
    return (sizes(dims, result.shape, result.dtype),)
