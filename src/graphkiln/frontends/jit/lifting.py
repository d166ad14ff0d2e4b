"""Captured values that change from call to call, as inputs of the model.

The function is traced again after each change, since NumPy may have computed anything from them. If the new trace
differs from the last only in some operands, one model with those as inputs serves for all such traces.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, Array
from graphkiln.frontends.jit.builder import Graph, number_input
from graphkiln.frontends.jit.tape import Recording, Slot, Step, is_operand


@dataclass(frozen=True)
class Template:
    """A trace in two parts: the operands that could be inputs, and all the rest."""

    skeleton: object
    operands: list[Array]

    def differences(self, other: "Template") -> frozenset[int] | None:
        """The operands that differ, or None if anything else does."""
        if self.skeleton != other.skeleton:
            return None
        return frozenset(n for n, (a, b) in enumerate(zip(self.operands, other.operands)) if a.tobytes() != b.tobytes())


def template_of(graph: Graph) -> Template:
    numbers, operands = dict[Slot, int](), list[Array]()

    def take(x: ops.Constant | float) -> object:
        operands.append(array := x.array if isinstance(x, ops.Constant) else np.array(x))
        return type(x), array.dtype, array.shape

    def describe(x: Any) -> object:
        if isinstance(x, Slot):
            return Slot, numbers.setdefault(x, len(numbers)), x.weak
        if isinstance(x, Step):
            return x.rule, describe([x.results, list(x.arguments.items())])
        if isinstance(x, Recording):
            return describe([x.inputs, x.steps, x.outputs])
        if isinstance(x, slice):
            return slice, describe([x.start, x.stop, x.step])
        if isinstance(x, list | tuple):
            return type(x), [describe(item) for item in x]
        if isinstance(x, ops.Constant):
            return x.array.dtype, x.array.shape, x.array.tobytes()
        # A user's kernel runs later, and may read what has changed.
        return object() if callable(x) and not isinstance(x, type | np.ufunc) else (type(x), repr(x))

    steps = [
        Step(x.label, x.operator, x.rule, dict(_replaced(x, take)), x.results) for x in graph._tape.scopes[0].steps
    ]
    return Template(describe([list(graph._inputs.values()), steps, list(graph._outputs.items())]), operands)


def lift(graph: Graph, chosen: Collection[int]) -> None:
    """Make further inputs of these operands of the graph's template, in their order."""
    numbers = count()

    def replace(x: ops.Constant | float) -> object:
        if (number := next(numbers)) not in chosen:
            return x
        name = f"captured value {number}"
        return (
            graph.input(name, x.array.dtype, x.array.shape)
            if isinstance(x, ops.Constant)
            else number_input(graph, name)
        )._slot

    for step in graph._tape.scopes[0].steps:
        step.arguments.update(dict(_replaced(step, replace)))


def _replaced(step: Step, replace: Callable[[ops.Constant | float], object]) -> Iterator[tuple[str, Any]]:
    def visit(x: Any, floats: bool) -> Any:
        """A rule may need to know a mask, a single integer, or a number in a list."""
        if isinstance(x, list | tuple):
            return type(x)(visit(item, False) for item in x)
        is_data = (
            isinstance(x, ops.Constant) and x.array.dtype != BOOL.numpy and (x.array.ndim or x.array.dtype.kind == "f")
        )
        return replace(x) if is_data or (floats and type(x) is float) else x

    for name, x in step.arguments.items():
        if name == "operands":  # of a ufunc
            yield name, [visit(item, True) for item in x]
        else:
            yield name, visit(x, True) if is_operand(step.rule, name) else x
