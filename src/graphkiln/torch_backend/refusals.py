"""Which nodes are left to PyTorch and why, and the list of them that users can read."""

import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from graphkiln.base.errors import KilnError, UnsupportedError
from graphkiln.frontends.torch.complexes import is_complex
from graphkiln.frontends.torch.interpreter import find_call, name_of, nodes_in
from graphkiln.frontends.torch.tensors import check_tensor, part_type

# What a fallback is called when it is not for one operator.
WHOLE_GRAPH, WHOLE_PART = "a whole graph", "a compiled part"

_seen = Counter[tuple[str, str]]()


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in PyTorch, and how many nodes of the compiled graphs have it for this reason."""

    operator: str
    reason: str
    count: int


def fallbacks(clear: bool = False) -> list[Fallback]:
    """What this process has left to PyTorch so far, the commonest first. `clear` then empties the list."""
    found = [Fallback(*key, count) for key, count in _seen.most_common()]
    if clear:
        _seen.clear()
    return found


def note(refusals: Iterable[tuple[str, str]], allowed: bool) -> None:
    """List these (operator, reason), or raise one error for them all."""
    if allowed:
        _seen.update(refusals)
    elif lines := [f"  {name}: {reason}" for name, reason in dict.fromkeys(refusals)]:
        raise UnsupportedError("\n".join(["these would run in PyTorch, and the option 'fallback' is False:", *lines]))


def reason_of(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    return first if isinstance(error, KilnError) else f"{type(error).__name__}: {first}"


def unreadable(values: object) -> str | None:
    """Why compiled code cannot hold one of the tensors among these."""
    try:
        for x in tree_leaves(values):
            if isinstance(x, torch.Tensor):
                check_tensor(x)
                part_type(x.dtype)
    except KilnError as error:
        return str(error)
    return None


def obstacle(node: fx.Node) -> str | None:
    """What shows, without translating it, that a call cannot be compiled."""
    examples = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    if reason := unreadable(examples):
        return reason
    if find_call(node) is None:
        return "graphkiln does not implement it" + " for complex numbers" * is_complex(examples)
    for x in node.all_input_nodes:
        found = operator.attrgetter(str(x.target))(node.graph.owning_module) if x.op == "get_attr" else None
        for inner in nodes_in(found) if isinstance(found, fx.GraphModule) else ():
            if reason := obstacle(inner):
                return f"it holds {name_of(inner)}: {reason}"
    return None
