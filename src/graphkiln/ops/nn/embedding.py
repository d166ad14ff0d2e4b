"""The gradient of looking up rows in a table."""

from graphkiln.base.dtypes import I64
from graphkiln.graph import Value
from graphkiln.ops.primitives.elementwise import cast, equal, maximum, where
from graphkiln.ops.primitives.scattering import scatter
from graphkiln.ops.primitives.views import full, reshape
from graphkiln.symbolic import Dim


def embedding_gradient(dy: Value, indices: Value, count: Dim, padding: int, by_frequency: bool) -> Value:
    """For a table of `count` rows, of which `padding` gets none. `by_frequency` takes each row's mean, not its sum."""
    indices = reshape(cast(indices, I64), (indices.size, 1))
    # The forward pass has checked the indices. Like PyTorch, this ignores any that lie outside.
    inside = (indices >= 0) & (indices < count)
    counts, at = inside & ~equal(indices, padding), where(inside, indices, 0)

    def by_row(rows: Value) -> Value:
        return scatter(full((count, rows.shape[1]), 0, rows.dtype), rows, lambda _, j: (at, j), "add", inside=True)

    total = by_row(where(counts, reshape(dy, (indices.size, *dy.shape[-1:])), 0))
    return total / cast(maximum(by_row(cast(counts, I64)), 1), dy.dtype) if by_frequency else total
