"""A training step on the first rows of its batch, which stands in for the whole in the check against eager mode.

That check runs the step four times, which for a large batch takes longer than all the rest of compiling. What it looks
for lies in the step's Python, so fewer rows will do as long as that Python does the same with them.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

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


def does_the_same(step: Step, parts: Sequence[TracedPart], short: Step, short_parts: Sequence[TracedPart]) -> bool:
    """Whether the traces differ only in the batch, and in numbers that are in proportion to its rows."""
    ratio, batch = _rows(step) / _ROWS, dict(zip(short.batch.values(), step.batch.values()))
    for whole, few in zip(parts, short_parts, strict=True):
        if whole.rebound != few.rebound or not _identical(whole.trained, few.trained):
            return False
        if whole.trace and few.trace:
            for ours, theirs in ((whole.trace.inputs, few.trace.inputs), (whole.trace.outputs, few.trace.outputs)):
                if not _identical(ours, [batch.get(x, x) for x in theirs]):
                    return False
            ours, theirs = _items(whole.trace.graph), _items(few.trace.graph)
            if len(ours) != len(theirs) or not all(_matches(a, b, ratio) for a, b in zip(ours, theirs)):
                return False
    return True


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
    if isinstance(whole, int | float):
        return whole == few or math.isclose(whole, few * ratio) or math.isclose(whole * ratio, few)
    return bool(whole == few)
