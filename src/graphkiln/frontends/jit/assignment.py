"""Writes in place, as rules that give the new value of the array that is written to."""

from collections.abc import Callable
from functools import partial

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.jit.indexing import index
from graphkiln.frontends.jit.operands import Like, tensor, weak_type
from graphkiln.graph import Node, Value, parameter
from graphkiln.ops.control.primitives import Body
from graphkiln.ops.primitives.movement import Gather
from graphkiln.ops.primitives.scattering import Scatter
from graphkiln.ops.primitives.views import View


def _fitted(new: Like, like: Value) -> Value:
    """What an assignment stores: it converts and broadcasts, and drops axes of size 1 in front."""
    value = tensor(new, like.dtype)
    return ops.broadcast_to(ops.squeeze(value, range(value.rank - like.rank)), like.shape)


def _put(x: Value, select: Callable[[Value], Value], new: Like) -> Value:
    """`x` with the elements that `select` shows replaced. Each of its views and gathers is undone in turn."""
    shown = select(probe := parameter("", x.dtype, x.shape))
    value, chain = _fitted(new, shown), list[Node]()
    if 0 in shown.shape:
        return x
    while shown is not probe:
        chain.append(shown.node)
        shown = shown.node.inputs[0]
    operands = [x]
    for node in reversed(chain[1:]):
        operands.append(ops.apply(node.op, operands[-1], *node.inputs[1:]))
    for node, old in zip(chain, reversed(operands)):
        if isinstance(op := node.op, View) and op.is_reshape and value.size == old.size:
            value = ops.reshape(value, old.shape)
        elif isinstance(op, View | Gather):
            picks = op.picks if isinstance(op, Gather) else ()
            value = ops.apply(Scatter(op.shape, op.offset, picks, None), old, value, *node.inputs[1:])
        else:  # a condition on sizes
            value = ops.apply(op, value)
    return value


def read_view(x: Value, view: Body, others: Like) -> Value:
    return view(x, *map(tensor, others))[0]


def write_view(x: Value, view: Body, others: Like, new: Value) -> Value:
    return _put(x, lambda whole: read_view(whole, view, others), new)


def write_shared(x: Value, places: Value, source: Value, source_places: Value) -> Value:
    """For arrays that overlap: some of the source's elements are also elements of `x`."""
    shared = index(ops.reshape(source, [-1]), source_places)
    return _put(x, lambda whole: index(ops.reshape(whole, [-1]), places), shared)


def write_result(x: Value, new: Like, where: Like = True, casting: str = "same_kind") -> Value:
    """What `out=` and np.copyto do."""
    given = np.result_type(x.dtype.numpy, kind()) if (kind := weak_type(new)) else tensor(new).dtype.numpy
    if not np.can_cast(given, x.dtype.numpy, casting):  # type: ignore[arg-type]
        raise ModelError(f"cannot store {given} in {x.dtype} in place. Convert it with astype.")
    return _fitted(new if where is True else ops.where(tensor(where, BOOL), _fitted(new, x), x), x)


def write_items(x: Value, key: Like, new: Like) -> Value:
    entries = list(key) if isinstance(key, tuple) else [key]
    masks = [n for n, entry in enumerate(entries) if _is_mask(entry)]
    if not masks:
        return _put(x, partial(index, key=key), new)
    place, mask = masks[0], tensor(entries[masks[0]])
    if (known := ops.array_of(mask)) is not None and mask.rank:
        _under_mask(x, entries, place, mask)
        return write_items(x, (*entries[:place], *map(ops.constant, known.nonzero()), *entries[place + 1 :]), new)
    select, mask, rest = _under_mask(x, entries, place, mask)
    value, old = tensor(new, x.dtype), select(x)
    arrays = [e for e in entries if isinstance(e, list | tuple) or (isinstance(e, Value) and e.rank)]
    if len(arrays) > 1 or any(n != 1 for n in value.shape[: max(value.rank - rest, 0)]):
        raise UnsupportedError(
            "how many elements a traced mask picks depends on the data, so each must get the same value. "
            "Use x[...] = np.where(mask, new, x)."
        )
    return _put(x, select, ops.where(mask, _fitted(value, old), old))


def _is_mask(entry: Like) -> bool:
    return entry is not None and entry is not ... and not isinstance(entry, slice) and tensor(entry).dtype is BOOL


def _under_mask(x: Value, entries: list[Like], place: int, mask: Value) -> tuple[Callable[[Value], Value], Value, int]:
    """The selection with whole axes in place of a mask, the mask to go with that, and how many axes follow its own."""
    before, after = entries[:place], entries[place + 1 :]
    widths = [tensor(e).rank if _is_mask(e) else int(e is not None and e is not ...) for e in entries]
    first = x.rank - sum(widths[place:]) if any(e is ... for e in before) else sum(widths[:place])
    problem = f"the mask {list(mask.shape)} does not fit {list(x.shape)}"
    if first < 0 or first + mask.rank > x.rank:
        raise ModelError(problem)
    for own, size in zip(mask.shape, x.shape[first:]):
        mask = ops.require(mask, sym.equal(own, size), problem)
    taken = sum(e is not None and e is not ... and not isinstance(e, slice) for e in after)
    rest = max(x.rank - first - mask.rank - taken + sum(e is None for e in after), 0)
    select = partial(index, key=(*before, *[slice(None)] * mask.rank, *after))
    return select, ops.unsqueeze(mask, range(-rest, 0)), rest
