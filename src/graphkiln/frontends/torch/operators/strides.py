"""Operators that see how a tensor is stored. Tensors have no storage here, so it follows from torch's metadata."""

from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.torch.operators.operands import aten
from graphkiln.frontends.torch.operators.views import write_view
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flat
from graphkiln.symbolic import Dim, Shape

_ADVICE = "Call contiguous() or clone() on it first."


def _example(node: Any) -> Any:
    return node.args[0].meta["val"]


def _memory_order(node: Any) -> list[int]:
    """The operand's axes, from the outermost in memory."""
    example = _example(node)
    steps = [n if isinstance(n, int) else n.node.hint or 0 for n in example.stride()]
    order = sorted(range(example.ndim), key=lambda axis: -steps[axis])
    if not example.permute(order).is_contiguous():
        raise UnsupportedError(f"it needs a tensor with no gaps or overlaps. {_ADVICE}")
    return order


@aten("sym_stride.int")
def stride(x: Value, dim: int, *, node: Any) -> Dim:
    order = _memory_order(node)
    return sym.product(x.shape[axis] for axis in order[order.index(ops.normalize_axis(dim, x.rank)) + 1 :])


@aten("sym_storage_offset")
def storage_offset(x: Value, *, node: Any) -> int:
    if not isinstance(offset := _example(node).storage_offset(), int):
        raise UnsupportedError(f"it needs a tensor whose offset in its storage is fixed. {_ADVICE}")
    return offset


@aten("sym_is_contiguous")
def is_contiguous(x: Value, *, node: Any) -> bool:
    layout = dict(zip(["memory_format"], node.args[1:])) | node.kwargs
    return bool(_example(node).is_contiguous(**layout))


@aten("as_strided as_strided_copy prims.as_strided")
def as_strided(x: Value, shape: Shape, strides: Shape, offset: Dim | None = None, *, node: Any) -> Value:
    first = 0 if offset is None else offset - storage_offset(x, node=node)
    storage = flat(ops.transpose(x, _memory_order(node)))
    last = first + sum((n - 1) * step for n, step in zip(shape, strides))
    for inside in (sym.at_most(0, first), sym.at_most(last + 1, x.size)):
        condition = sym.one_of(inside, sym.equal(sym.product(shape), 0))
        storage = ops.require(storage, condition, f"as_strided reaches outside the elements of {list(x.shape)}")
    return ops.reindex(storage, shape, lambda *i: [first + sum(at * step for at, step in zip(i, strides))])


@aten("as_strided_scatter prims.as_strided_scatter")
def as_strided_scatter(
    x: Value, update: Value, shape: Shape, strides: Shape, offset: Dim | None = None, *, node: Any
) -> Value:
    return write_view(x, update, lambda whole: as_strided(whole, shape, strides, offset, node=node))
