"""The ways in which frameworks index by tensors. Each gives the `Index` that `gather` and `scatter` take."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.graph import Value
from graphkiln.ops.control.measured_sizes import NotKnownError
from graphkiln.ops.primitives.core import normalize_axis, require, sizes
from graphkiln.ops.primitives.views import broadcast_shapes, narrow, reshape, unsqueeze
from graphkiln.symbolic import Dim, Shape

Index: TypeAlias = Callable[..., Sequence[Dim | Value]]


def by_elements(x: Value, axis: int, indices: Value, shape: Shape | None = None) -> tuple[Value, Index]:
    """Each element takes its place along one axis from the indices, and keeps it along the others.

    `x` comes back with the check that it is long enough along those. `shape` is what the indices broadcast to.
    """
    axis, shape = normalize_axis(axis, x.rank), indices.shape if shape is None else shape
    problem = f"indices {list(shape)} do not fit {list(x.shape)}"
    if len(shape) != x.rank:
        raise ModelError(problem)
    for other, (count, size) in enumerate(zip(shape, x.shape)):
        x = x if other == axis else require(x, sym.at_most(count, size), problem)
    return x, lambda *i: (*i[:axis], indices, *i[axis + 1 :])


def by_coordinates(x: Value, indices: Value) -> tuple[Shape, Index]:
    """For indices whose last axis has the leading coordinates in `x`: the shape of their choice, and where it lies."""
    if not isinstance(depth := indices.shape[-1] if indices.rank else -1, int):
        raise NotKnownError(f"the last size of the indices, {depth}, must be known", [sizes([depth])])
    if not 0 <= depth <= x.rank:
        raise ModelError(f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    outer, row = indices.shape[:-1], x.shape[depth:]
    columns = [reshape(narrow(indices, -1, number, 1), outer + (1,) * len(row)) for number in range(depth)]
    return outer + row, lambda *i: (*columns, *i[len(outer) :])


def by_arrays(x: Value, arrays: Mapping[int, Value], together: bool) -> tuple[Shape, Index]:
    """NumPy's advanced indexing, with an array for some axes: the shape of the result, and where its elements lie.

    The arrays' common axes take their place if they stood `together`, and otherwise go first.
    """
    place = min(arrays) if together else 0
    common = broadcast_shapes(*(indices.shape for indices in arrays.values()))
    kept = [size for axis, size in enumerate(x.shape) if axis not in arrays]
    spread = {axis: unsqueeze(indices, range(place - len(kept), 0)) for axis, indices in arrays.items()}

    def source(*i: Dim) -> Sequence[Dim | Value]:
        others = iter(i[:place] + i[place + len(common) :])
        return [spread[axis] if axis in spread else next(others) for axis in range(x.rank)]

    return (*kept[:place], *common, *kept[place:]), source
