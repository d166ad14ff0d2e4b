"""Dropout. Its masks are graphkiln's own, and differ from those that MindSpore would draw."""

from collections.abc import Callable

from graphkiln import ops
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError
from graphkiln.frontends.mindir.registry import Shape, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.nn.dropout import keep_mask


def _mask(shape: Shape, keep: float, draw: Callable[[], Value], seed: int = 0) -> Value:
    if not 0 <= keep <= 1:
        raise ModelError(f"the chance of keeping an element cannot be {keep}")
    return ops.full(shape, True, BOOL) if keep == 1 else keep_mask(shape, keep, draw(), seed)


@mindir_op("DropoutGrad")
def masked(x: Value, mask: Value, *, keep_prob: float) -> Value:
    return ops.where(ops.cast(mask, BOOL), x * (1 / (keep_prob or 1)), 0)


@mindir_op("Dropout")
def dropout(x: Value, keep: float, seed: int = 0, other_seed: int = 0, *, draw: Callable[[], Value]) -> Values:
    mask = _mask(x.shape, keep, draw, (seed * 65537 + other_seed) % (1 << 31))
    return masked(x, mask, keep_prob=keep), ops.cast(mask, x.dtype)


@mindir_op("Dropout2D", "Dropout3D")
def channel_dropout(x: Value, *, keep_prob: float, draw: Callable[[], Value]) -> Values:
    mask = ops.broadcast_to(_mask(x.shape[:2] + (1,) * (x.rank - 2), keep_prob, draw), x.shape)
    return masked(x, mask, keep_prob=keep_prob), mask
