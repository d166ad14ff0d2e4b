"""Which nodes are left to PyTorch and why, and the list of them that users can read."""

import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from graphkiln.base.errors import KilnError, UnsupportedError
from graphkiln.frontends.torch.complexes import is_complex
from graphkiln.frontends.torch.interpreter import find_call, name_of, nodes_in
from graphkiln.frontends.torch.tensors import check_tensor, part_type
from graphkiln.torch_backend.partition import base_of, is_pick, is_view

# What a fallback is called when it is not for one operator.
WHOLE_GRAPH, WHOLE_PART = "a whole graph", "a compiled part"
# These copy their first operand's whole storage, though their traced results do not show it.
_UPDATES = {
    "aten.copy.default",
    *(f"aten.{view}_scatter.default" for view in ("slice", "select", "diagonal", "as_strided")),
}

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


def obstacles(graph: fx.Graph) -> dict[fx.Node, str]:
    """The calls that plainly cannot be compiled, and why."""
    calls = [node for node in graph.nodes if node.op.startswith("call") and not is_pick(node)]
    found = {node: reason for node in calls if (reason := _obstacle(node))}
    # `as_strided` sees a tensor's whole storage, while a compiled result has only its own elements, and a compiled part
    # knows nothing of where its operand lies in one.
    exposed = {y for y in graph.output_node().all_input_nodes if "empty_strided" in name_of(y)}
    for node in reversed(calls):
        if "as_strided" in name_of(node):
            exposed.add(base := base_of(node.all_input_nodes[0]))
            if not _fills_storage(base) or (is_view(node) and (base.op == "placeholder" or base in found)):
                found[node] = "it sees more of a storage than its operand"
        if node in exposed and not _fills_storage(node):
            found[node] = "the gaps in its result's storage can be seen"
            exposed.update(map(base_of, node.all_input_nodes[:1]))
    return found


def _fills_storage(node: fx.Node) -> bool:
    while name_of(node) in _UPDATES:
        node = node.all_input_nodes[0]
    if not isinstance(x := node.meta.get("val"), torch.Tensor) or unreadable(x):
        return True
    return statically_known_true(x.untyped_storage().nbytes() <= x.numel() * x.element_size())


def _obstacle(node: fx.Node) -> str | None:
    examples = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    if reason := unreadable(examples):
        return reason
    if find_call(node) is None:
        return "graphkiln does not implement it" + " for complex numbers" * is_complex(examples)
    for x in node.all_input_nodes:
        found = operator.attrgetter(str(x.target))(node.graph.owning_module) if x.op == "get_attr" else None
        for inner in nodes_in(found) if isinstance(found, fx.GraphModule) else ():
            if reason := _obstacle(inner):
                return f"it holds {name_of(inner)}: {reason}"
    return None
