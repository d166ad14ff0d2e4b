"""The table of MindIR adapters, and how one is called.

    @mindir_op("MatMul")
    def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value: ...

Positional parameters are the node's inputs, without monads: a `Value` for a tensor, a Python number, string or None for
a constant, a `Dim` for a host integer that is symbolic, and a tuple for a tuple or list. The annotation converts:

    Value            Always a tensor. A parameter with no Load is read at this point, and a host number is lifted
                     (bool, int64 or float32). `Value | None` lets None through. `*xs: Value` converts each.
    Values           A tuple of tensors, each converted likewise.
    Ints, Shape      A tuple of host integers, even when the file gives a tensor or a single number. Ints must be
                     known at compile time; a Shape may hold symbols. `| None` lets None through.
    int, float, bool A host number, even when the file gives a constant tensor of one element. `| None` likewise.
    Operand          As float. So a function of `ops.nn` with settings can be an adapter as it is.
    Ref              A handle on a parameter, for an operator that writes it: read its `value`, and call `store`.

Anything else arrives as it is, but for a parameter, which is read. It must be of the annotated class, if there is one.

Keyword-only parameters are the primitive's attributes, by name. Other attributes are ignored. One that is a dtype
arrives as a DType. Two keywords are special: `scope` is the ops.Scope, and `draw()` gives a fresh random key.

A node's mode is "training" if its `is_training` argument or attribute is true. Failing both, so is a BatchNorm
with a monad.
An adapter returns a Value, a host value or a (nested) tuple of them. Results that nothing uses may be None.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from graphkiln import ops
from graphkiln.frontends.common.adapters import OVERRIDES, Registry
from graphkiln.graph import Value
from graphkiln.symbolic import Dim

Values: TypeAlias = tuple[Value, ...]
Ints: TypeAlias = tuple[int, ...]
Items: TypeAlias = tuple[Any, ...]
Shape: TypeAlias = tuple[Dim, ...]

mindir_op = Registry(("graphkiln.frontends.mindir.operators",), OVERRIDES["mindir"])


@dataclass
class Ref:
    """What an adapter stores here is assigned to the parameter once it returns."""

    value: Value

    def store(self, new: Value) -> Value:
        old, new = self.value, ops.cast(new, self.value.dtype)
        # MindSpore takes a scalar and a vector of one element for each other.
        self.value = ops.reshape(new, old.shape) if new.size == old.size == 1 else ops.broadcast_to(new, old.shape)
        return self.value
