"""A training step on the first rows of its batch, which stands in for the whole in the check against eager mode.

That check runs the step four times, which for a large batch takes longer than all the rest of compiling. What it looks
for lies in the step's Python, so fewer rows will do as long as that Python does the same with them.

The trace of the whole batch can mostly be run on them too, with the sizes and counts that eager mode has in the same
calls. Where the numbers arise only inside a decomposition, the step has to be traced again.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from graphkiln.frontends.torch.call_log import Call, Seen
from graphkiln.frontends.torch.step import Step, TracedPart

_ROWS = 2
# Tracing an operator again takes about as long as the check spends on this many elements of its result.
_ELEMENTS_PER_TRACE = 1 << 17


def shorten(step: Step, parts: Sequence[TracedPart]) -> Step | None:
    """The step on few rows, if that saves more than another trace costs."""
    nodes = [node for part in parts if part.trace for node in part.trace.graph.graph.nodes]
    results = (x for node in nodes for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    elements = sum(count for x in results if isinstance(count := x.numel(), int))
    if (rows := _rows(step)) < 2 * _ROWS or elements < _ELEMENTS_PER_TRACE * len(nodes):
        return None
    short = copy.copy(step)
    with torch.inference_mode(False):
        short.batch = {name: x[:_ROWS].clone() if x.shape[:1] == (rows,) else x for name, x in step.batch.items()}
    return short


def _rows(step: Step) -> int:
    return next((len(x) for x in step.batch.values() if x.ndim), 0)


class Resizing:
    """How the trace of the whole batch is run on few rows. A wrong guess only makes the check fail."""

    def __init__(self, step: Step, whole: TracedPart, short: Step) -> None:
        assert whole.trace
        batch = dict(zip(step.batch.values(), short.batch.values()))
        self.part = whole._replace(
            trace=replace(whole.trace, inputs=tuple(batch.get(x, x) for x in whole.trace.inputs))
        )
        self._ratio, self._shapes = _rows(step) / _ROWS, dict[tuple[int, ...], tuple[int, ...]]()
        self._numbers: dict[tuple[Any, ...], list[Any]] = {}

    def learn(self, calls: Sequence[Call]) -> None:
        """From the calls of eager mode on few rows, which must be those of the trace but for numbers in proportion."""
        for whole, few in zip(self.part.calls, calls, strict=True):
            pairs = list(zip([*whole.arguments, *whole.results], [*few.arguments, *few.results], strict=True))
            if whole.form != few.form or not all(_matches(*pair, self._ratio) for pair in pairs):
                raise ValueError("the step does something else with few rows")
            self._shapes.update((a.shape, b.shape) for a, b in pairs if isinstance(a, Seen) and a.shape != b.shape)
            self._numbers[_signature(whole.arguments)] = few.arguments

    def fits(self, whole: Sequence[int], few: Sequence[int]) -> bool:
        return _matches(Seen(None, tuple(whole)), Seen(None, tuple(few)), self._ratio)

    def arguments(self, node: fx.Node) -> Any:
        """Its (args, kwargs), with the numbers of a call that had the same ones and tensors of the same shapes."""
        leaves, layout = pytree.tree_flatten((node.args, dict(node.kwargs)))
        signature = _signature(x.meta.get("val") if isinstance(x, fx.Node) else x for x in leaves)
        if few := self._numbers.get(signature):
            return layout.unflatten([b if isinstance(a, int | float) else a for a, b in zip(leaves, few)])
        return tuple(self._guess(x, signature[0]) for x in node.args), node.kwargs

    def _guess(self, x: Any, operand: Any) -> Any:
        """A number of a decomposition may be a shape, or the factor in the gradient of a mean or a mean square."""
        if isinstance(x, list) and all(type(n) is int for n in x):
            return list(self._shapes.get(tuple(x), x))
        if type(x) is float and operand in self._shapes and x in (n / max(math.prod(operand), 1) for n in (1, 2)):
            return x * self._ratio
        return x


def _signature(arguments: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        tuple(x.shape) if isinstance(x, Seen | torch.Tensor) else x if isinstance(x, int | float) else None
        for x in arguments
    )


def does_the_same(step: Step, parts: Sequence[TracedPart], short: Step, short_parts: Sequence[TracedPart]) -> bool:
    """Whether the traces differ only in the batch, and in numbers that are in proportion to its rows."""
    ratio, batch = _rows(step) / _ROWS, dict(zip(short.batch.values(), step.batch.values()))
    for whole, few in zip(parts, short_parts, strict=True):
        if _rebound(whole) != _rebound(few) or not _identical(whole.trained, few.trained):
            return False
        if whole.trace and few.trace:
            for ours, theirs in ((whole.trace.inputs, few.trace.inputs), (whole.trace.outputs, few.trace.outputs)):
                if not _identical(ours, [batch.get(x, x) for x in theirs]):
                    return False
            ours, theirs = _items(whole.trace.graph), _items(few.trace.graph)
            if len(ours) != len(theirs) or not all(_matches(a, b, ratio) for a, b in zip(ours, theirs)):
                return False
    return True


def _rebound(part: TracedPart) -> Any:
    return [call.form for call in part.calls[-1:]]


def _identical(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> bool:
    return list(map(id, ours)) == list(map(id, theirs))


def _items(module: fx.GraphModule) -> tuple[Any, ...]:
    """Each operator in turn, with its arguments, in which the place of a node stands for that node."""
    places, items = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}, []
    for node in places:
        arguments, layout = pytree.tree_flatten(fx.map_arg((node.args, node.kwargs), places.__getitem__))
        items += [getattr(module, node.target) if node.op == "get_attr" else node.target, layout, *arguments]
    return tuple(items)


def _matches(whole: Any, few: Any, ratio: float) -> bool:
    if isinstance(whole, torch.Tensor) and isinstance(few, torch.Tensor):
        return whole.dtype == few.dtype and torch.equal(whole, few)
    if type(whole) is not type(few):
        return False
    if isinstance(whole, Seen):
        same = whole.source is few.source or (type(whole.source) is type(few.source) is str and whole[0] == few[0])
        return same and len(whole.shape) == len(few.shape) and all(map(_matches, whole.shape, few.shape, repeat(ratio)))
    if isinstance(whole, int | float):
        return whole == few or math.isclose(whole, few * ratio) or math.isclose(whole * ratio, few)
    return bool(whole == few)
