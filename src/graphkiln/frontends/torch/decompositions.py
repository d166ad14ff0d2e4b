"""How operators that have no adapter become ones that have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from graphkiln.frontends.torch.registry import aten_op, complex_op

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own decompositions of the operators that have no adapter, so that those with one stay whole."""
    wider = {
        op: rule
        for op, rule in torch._decomp.decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
        if torch.Tag.core not in op.tags
    }
    names = aten_op.names | complex_op.names
    table = _ours() | wider | torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if not {str(op), str(op).rpartition(".")[0]} & names}


def _ours() -> dict[Any, Callable[..., Any]]:
    """For operators that PyTorch has none for."""
    rules: dict[Any, Callable[..., Any]] = {aten._weight_norm_interface_backward.default: _weight_norm_backward}
    for name in (name for name in dir(torch) if name.startswith("_foreach_") and not name.endswith("_")):
        single = torch.linalg.vector_norm if name == "_foreach_norm" else getattr(torch, name[len("_foreach_") :], None)
        overloads = (getattr(packet, n) for packet in [getattr(aten, name, None)] if packet for n in packet.overloads())
        if single and name not in ("_foreach_addcmul", "_foreach_addcdiv", "_foreach_maximum", "_foreach_minimum"):
            rules |= {op: partial(_for_each, single) for op in overloads if not op._schema.is_mutable}
    return rules


def _for_each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    return [function(*(x[n] if isinstance(x, list | tuple) else x for x in args), **kwargs) for n in range(count)]


def _weight_norm_backward(dy: Any, direction: Any, gain: Any, norms: Any, dim: int) -> tuple[Any, Any]:
    along = (dy * direction).sum_to_size(norms.shape)
    return (gain / norms * (dy - direction * along / norms**2)).to(dy.dtype), (along / norms).to(gain.dtype)
