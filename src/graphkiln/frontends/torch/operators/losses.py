"""Losses and their gradients. Those that are plain arithmetic are left to torch's decompositions."""

from graphkiln import ops
from graphkiln.frontends.torch.operators.operands import aten
from graphkiln.graph import Value
from graphkiln.ops.nn import losses

# By torch's numbers.
_REDUCTIONS: tuple[losses.Reduction, ...] = ("none", "mean", "sum")


def _batched(log_p: Value, labels: Value) -> tuple[Value, Value]:
    return (log_p, labels) if log_p.rank > 1 else (ops.unsqueeze(log_p, [0]), ops.reshape(labels, [1]))


@aten("nll_loss_forward nll_loss2d_forward")
def nll_loss(log_p: Value, labels: Value, weights: Value | None, reduction: int, ignored: int) -> tuple[Value, Value]:
    """Gives the loss and the total weight of the labels that count."""
    scores, labels = _batched(log_p, labels)
    loss = losses.nll_loss(scores, labels, weights, ignored, _REDUCTIONS[reduction])
    if not reduction and log_p.rank > 1:
        return loss, ops.lift(0, log_p.dtype)
    total = losses.nll_weight(scores, labels, weights, ignored)
    return ops.reshape(loss, ()), total


@aten("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    dy: Value, log_p: Value, labels: Value, weights: Value | None, reduction: int, ignored: int, total: Value
) -> Value:
    scores, labels = _batched(log_p, labels)
    share = dy / total if _REDUCTIONS[reduction] == "mean" else dy
    return ops.reshape(losses.nll_gradient(share, scores, labels, weights, ignored), log_p.shape)
