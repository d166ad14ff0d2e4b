"""Which of NumPy's functions give views of their operands, and how they lay out their other results."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.jit import indexing, products, shapes, ufuncs
from graphkiln.frontends.jit.memory import Place, new_place, reshaped, views_of
from graphkiln.frontends.jit.tape import Step, leaves_of

_VIEWS = {
    *(shapes.transpose, shapes.swapaxes, shapes.moveaxis, shapes.expand_dims, shapes.squeeze, shapes.flip),
    *(shapes.broadcast_to, shapes.split, shapes.array_split),
}
# These give an array of rank 0 where others give a scalar.
_MAKE_ARRAYS = {shapes.as_array, shapes.full_like, shapes.zeros_like, shapes.ones_like, ufuncs.where}


def places_of(step: Step, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Place]:
    """Where the results of a step lie. In the arguments that it was made from, each traced array is its Place."""
    rule, given = step.rule, [*args, *kwargs.values()]
    first = args[0] if args else kwargs.get(next(iter(inspect.signature(rule).parameters)))
    source = first if isinstance(first, Place) and not first.is_scalar else None
    if rule is products.einsum and len(args[1]) == 1 and _sums_nothing(args[0]) and step.results[0].value.rank:
        return views_of(args[1][0], step)
    if source and rule is shapes.diff and step.arguments.get("n") == 0:
        return [source]
    if source and (rule in _VIEWS or (rule is indexing.index and _is_view(args[1], step))):
        views = views_of(source, step)
        views[0].writable &= rule is not shapes.broadcast_to
        return views
    if source and rule in (shapes.reshape, shapes.ravel):
        return [reshaped(source, step, needs_contiguous=rule is shapes.ravel)]
    ordered = all(map(_is_ordered, leaves_of(given)))
    if rule is products.einsum or (rule is indexing.index and isinstance(args[1], tuple)):
        ordered = False
    elif rule is products.dot or first is np.matmul:
        ordered |= step.results[0].value.rank <= 2
    is_array = rule in _MAKE_ARRAYS or (rule is ufuncs.astype and source is not None)
    return [new_place(slot, ordered, is_array) for slot in step.results]


def _sums_nothing(subscripts: str) -> bool:
    inputs, arrow, output = subscripts.partition("->")
    return all(letter in output if arrow else inputs.count(letter) == 1 for letter in inputs if letter.isalpha())


def _is_ordered(x: Any) -> bool:
    return x.is_ordered if isinstance(x, Place) else not isinstance(x, np.ndarray) or x.flags.c_contiguous


def _is_view(key: Any, step: Step) -> bool:
    """Arrays among the indices make a copy, and an integer for every axis makes a scalar."""
    entries = key if isinstance(key, tuple) else (key,)
    if any(not x.is_scalar if isinstance(x, Place) else isinstance(x, np.ndarray | Sequence) for x in entries):
        return False
    return step.results[0].value.rank > 0 or any(x is ... for x in entries)
