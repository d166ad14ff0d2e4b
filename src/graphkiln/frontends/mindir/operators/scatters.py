"""Assignment by index, as in `self.table[ids] = rows`, and its forms that combine the new values with the old."""

from graphkiln import ops
from graphkiln.frontends.mindir.registry import Ref, Shape, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math.indexing import by_coordinates
from graphkiln.ops.primitives.reductions import Combiner

_COMBINERS: dict[str, Combiner | None] = {"Update": None, "Add": "add", "Mul": "mul", "Max": "max", "Min": "min"}


def _scatter(how: str, x: Value, indices: Value, updates: Value) -> Value:
    """The last axis of the indices has the leading coordinates in `x`."""
    updates = ops.cast(updates, x.dtype)
    if how == "Sub":
        return _scatter("Add", x, indices, -updates)
    if how == "Div":
        # Dividing by the product is dividing by each in turn, even where integers truncate.
        return x / _scatter("Mul", ops.full(x.shape, 1, x.dtype), indices, updates)
    shape, target = by_coordinates(x, indices)
    return ops.scatter(x, ops.broadcast_to(updates, shape), target, _COMBINERS[how])


def _register(how: str) -> None:
    @mindir_op(f"TensorScatter{how}")
    def into_a_copy(x: Value, indices: Value, updates: Value) -> Value:
        return _scatter(how, x, indices, updates)

    @mindir_op(f"ScatterNd{how}")
    def in_place(x: Ref, indices: Value, updates: Value) -> Value:
        return x.store(_scatter(how, x.value, indices, updates))

    @mindir_op(f"Scatter{how}")
    def rows_in_place(x: Ref, rows: Value, updates: Value) -> Value:
        return in_place(x, ops.unsqueeze(rows, [-1]), updates)


for _how in (*_COMBINERS, "Sub", "Div"):
    _register(_how)


@mindir_op("ScatterNd")
def into_zeros(indices: Value, updates: Value, shape: Shape) -> Value:
    return _scatter("Add", ops.full(shape, 0, updates.dtype), indices, updates)
