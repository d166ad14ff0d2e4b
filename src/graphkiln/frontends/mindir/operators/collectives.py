"""Operators that the ranks of a data-parallel job run together."""

from graphkiln import ops
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.mindir.registry import mindir_op
from graphkiln.graph import Value


@mindir_op("AllReduce")
def all_reduce(x: Value, *, op: str = "sum", group: str = "world_group") -> Value:
    if op != "sum":
        raise UnsupportedError(f"the ranks can only sum, so op={op!r} is not supported")
    if not group.lower().endswith("world_group"):
        raise UnsupportedError(f"only the group of all ranks is supported, not {group!r}")
    return ops.all_reduce([x], mean=False)[0]
