"""ShapeCalc, which gradients use where sizes were unknown at export. The file only names the function to apply."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, get_origin

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.mindir.registry import Ints, Items, Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.symbolic import Expr


def _shape(x: Value | Shape) -> Shape:
    if isinstance(x, Value):
        return x.shape
    if not isinstance(x, tuple) or not all(isinstance(n, int | Expr) for n in x):
        raise ModelError(f"it needs a tensor or a shape, not {x!r}")
    return x


def _setting(settings: Sequence[Any]) -> int:
    if not settings or not isinstance(settings[0], int):
        raise ModelError(f"the settings of its shape function must start with a number, not {settings}")
    return settings[0]


def _spread_axes(shape: Shape, whole: Shape) -> Ints:
    """Those along which a tensor was broadcast. If an unknown size is too, the reshape that follows refuses the run."""
    padded = (1,) * (len(whole) - len(shape)) + shape
    return tuple(axis for axis, (n, size) in enumerate(zip(padded, whole)) if n == 1 and size != 1)


def _broadcast_axes(settings: Any, a: Any, b: Any) -> tuple[Ints, Ints]:
    """The setting is how many of the last axes take no part."""
    a, b = (shape[: max(len(shape) - _setting(settings), 0)] for shape in (_shape(a), _shape(b)))
    whole = ops.broadcast_shapes(a, b)
    return _spread_axes(a, whole), _spread_axes(b, whole)


def _reduced_shape(settings: Any, x: Value, axes: Any) -> tuple[Shape, Shape]:
    """The result's shape with its axes kept, and how often to repeat that to get the input's."""
    given = ops.sizes_of(axes) if isinstance(axes, Value) else (axes,) if isinstance(axes, int) else _shape(axes or ())
    if not all(isinstance(axis, int) for axis in given or ()):
        raise UnsupportedError("the axes must be known at compile time")
    along = {axis % max(x.rank, 1) for axis in given or (() if _setting(settings) else range(x.rank))}
    kept = tuple(1 if axis in along else size for axis, size in enumerate(x.shape))
    return kept, tuple(size if axis in along else 1 for axis, size in enumerate(x.shape))


def _matrices(a: Value, b: Value) -> tuple[Shape, Shape]:
    if not a.rank or not b.rank:
        raise ModelError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    return (1, *a.shape) if a.rank == 1 else a.shape, (*b.shape, 1) if b.rank == 1 else b.shape


def _swapped(items: Shape) -> Shape:
    return (*items[:-2], *items[-2:][::-1])


def _matmul_shapes(settings: Any, a: Value, b: Value, dy: Value) -> tuple[Shape, ...]:
    """As batches of matrices: b, a, b transposed, and dy for each gradient. Last is an order for the axes of dy."""
    left, right = _matrices(a, b)
    result = (*ops.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    return right, left, _swapped(right), result, result, tuple(range(dy.rank))


def _matmul_axes(settings: Any, a: Value, b: Value, da: Value, db: Value) -> tuple[Ints, Ints]:
    left, right = _matrices(a, b)
    return _spread_axes(left, da.shape), _spread_axes(right, db.shape)


def _concat_offsets(settings: Any, parts: Values, axis: int) -> tuple[Shape, ...]:
    if not parts or not all(isinstance(x, Value) and x.rank == parts[0].rank for x in parts):
        raise ModelError("it needs tensors of one rank")
    axis = ops.normalize_axis(axis, rank := parts[0].rank)
    starts = (sum(x.shape[axis] for x in parts[:number]) for number in range(len(parts)))
    return tuple((*[0] * axis, start, *[0] * (rank - axis - 1)) for start in starts)


def _size(settings: Any, x: Value) -> Shape:
    return (x.size,)


def _transposition(settings: Any, x: Value) -> Shape:
    return _swapped(tuple(range(x.rank)))


_FUNCTORS: dict[str, Callable[..., Any]] = {
    "BroadcastGradientArgs": _broadcast_axes,
    "ReduceShape": _reduced_shape,
    "g_concat": _concat_offsets,
    "g_dyn_size": _size,
    "g_matmul_ext_bprop_shapecalc": _matmul_shapes,
    "g_matmul_ext_bprop_bc_shapecalc": _matmul_axes,
    "g_matmul_ext_transpose_perm_shapecalc": _transposition,
}


@mindir_op("ShapeCalc")
def shape_calc(*inputs: Any, functor: Items) -> Any:
    name, *settings = functor or ("",)
    if (function := _FUNCTORS.get(str(name).removeprefix("ShapeCalc_"))) is None:
        raise UnsupportedError(f"the shape function {name!r} is not supported. Export this step with fixed sizes.")
    kinds = [get_origin(p.annotation) or p.annotation for p in signature(function).parameters.values()][1:]
    if len(inputs) != len(kinds) or not all(kind is Any or isinstance(x, kind) for x, kind in zip(inputs, kinds)):
        raise ModelError(f"its inputs are not the {len(kinds)} that the shape function {name!r} takes")
    return function(settings, *inputs)
