"""Operators that keep their identity through the passes, and that any back end can run as primitives."""

from collections.abc import Mapping

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError
from graphkiln.graph import Op, Type, Value
from graphkiln.ops.primitives.contractions import precise
from graphkiln.ops.primitives.views import broadcast_to
from graphkiln.symbolic import Shape


class Composite(Op):
    """Its meaning is stated twice, and neither statement uses the other, so that a test can compare them.

    The function that makes the node checks the operands. By default the result has the type of the first.
    """

    def reference(self, x: Array, *rest: Array) -> Array:
        """The definition, in NumPy, on float64. One that depends on the operands' types overrides `evaluate`."""
        raise NotImplementedError

    def decompose(self, x: Value, *rest: Value) -> Value:
        """The same in primitives, with no composite among them, for a back end that does not claim the node."""
        raise NotImplementedError

    def infer(self, *inputs: Value) -> Type:
        if not inputs[0].dtype.is_float:
            raise ModelError(f"{self.label} cannot take {inputs[0].dtype}")
        return inputs[0].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        return np.asarray(self.reference(*map(precise, arrays))).astype(arrays[0].dtype)


def fitted(x: Value, shape: Shape) -> Value:
    """`x`, provided that it broadcasts to the shape. It stays small unless that takes a check at run time."""
    plain = x.rank <= len(shape) and all(have in (1, want) for have, want in zip(x.shape[::-1], shape[::-1]))
    return x if plain else broadcast_to(x, shape)
