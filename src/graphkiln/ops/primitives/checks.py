"""Conditions that fail a run, on data or on sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphkiln.base.dtypes import I64, Array
from graphkiln.base.errors import RunError
from graphkiln.graph import Type, Value
from graphkiln.ops.control.measured_sizes import Scope
from graphkiln.ops.primitives.core import apply, require, scalar_of
from graphkiln.ops.primitives.elementwise import lift
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.views import reshape
from graphkiln.symbolic import Condition


@dataclass(frozen=True)
class Check(Routine):
    """An int64 zero if a bool scalar holds, and otherwise the run fails."""

    problem: str
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, ())

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        if not arrays[0]:
            raise RunError(self.problem)
        return (~arrays[0]).astype(I64.numpy)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        context.k.require(inputs[0].data[0], self.problem)
        outputs[0].data[0] = 0


def checked(x: Value, condition: Value, problem: str) -> Value:
    """An int64 tensor, provided that a condition about data holds."""
    return x if scalar_of(condition) else x + apply(Check(problem), reshape(condition, ()))


def insist(scope: Scope, condition: Value, problem: str) -> None:
    """Fail the run unless a condition about data holds, whether or not any result depends on it."""
    scope.measure(checked(lift(0), condition, problem))


def demand(scope: Scope, condition: Condition, problem: str) -> None:
    """Fail the run unless a condition about sizes holds, whether or not any result depends on it."""
    if not condition.proved:
        scope.measures.append(require(lift(0), condition, problem))
