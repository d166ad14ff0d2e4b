"""Nested tuples, lists and dicts, taken apart into their arrays and a hashable outline of the rest.

An outline is a tuple that starts with a tag. It holds all that a trace may depend on, so it is the key of the cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from graphkiln.base.errors import InputError
from graphkiln.frontends.jit.array import Traced
from graphkiln.frontends.jit.operands import changed_meaning
from graphkiln.runtime.core.foreign import is_lazy, is_tensor, tensor_elements

Outline = tuple[Any, ...]
_STATIC = (int, str, bytes, type(None), type(...), type, np.dtype, Enum)


@dataclass(frozen=True)
class Own:
    """One of the caller's own objects, by its number among the `nodes_of` the arguments."""

    number: int


def nodes_of(tree: Any) -> Iterator[Any]:
    """A tree, and then all that it holds."""
    yield tree
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple | list) else ():
        yield from nodes_of(item)


def flatten(tree: Any, leaves: list[Any], static: bool = False) -> Outline:
    """Append the arrays and floats to `leaves`. With `static` there are none: any hashable value joins the outline."""
    kind = type(tree)
    if not static:
        if kind is np.ndarray or isinstance(tree, np.ndarray | np.generic):
            if kind is not np.ndarray and (problem := changed_meaning(kind)):
                raise InputError(problem)
            leaves.append(tree)
            return "array", tree.dtype, tree.shape
        if isinstance(tree, float):
            leaves.append(np.array(tree))
            return ("float",)
    if isinstance(tree, tuple | list):
        return "sequence", kind, tuple([flatten(item, leaves, static) for item in tree])
    if isinstance(tree, dict):
        return "dict", tuple(tree), tuple([flatten(item, leaves, static) for item in tree.values()])
    if kind is Traced:
        leaves.append(tree)
        return ("float",) if tree._slot.weak else ("array", tree.dtype, tree.shape)
    if kind is Own:
        return "own", tree.number
    # The type keeps 1, 1.0 and True apart.
    if isinstance(tree, _STATIC) or (static and kind.__hash__ is not None):
        return "static", kind, tree
    if static:
        raise InputError(f"a static argument must be hashable, and a {kind.__name__} is not")
    if hasattr(tree, "__array__"):
        array = (tensor_elements(tree) if is_tensor(tree) else np.asanyarray(tree)).view()
        # Only a tensor is known to lend its own memory. A write to a copy would be lost.
        array.flags.writeable &= is_tensor(tree) and not is_lazy(tree)
        return flatten(array, leaves)
    raise InputError(
        f"a compiled function cannot take or return a {kind.__name__}. Use arrays, numbers, strings and None, "
        "in tuples, lists and dicts, or name the argument in static=."
    )


def rebuild(outline: Outline, leaf: Callable[[str, Outline], Any], path: str) -> Any:
    """The tree, with leaf(path, its outline) in place of each leaf. A path reads like "layers.0.bias"."""
    if outline[0] == "sequence":
        _, kind, children = outline
        items = [rebuild(child, leaf, f"{path}.{number}") for number, child in enumerate(children)]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if outline[0] == "dict":
        return {key: rebuild(child, leaf, f"{path}.{key}") for key, child in zip(*outline[1:])}
    return outline[2] if outline[0] == "static" else leaf(path, outline)
