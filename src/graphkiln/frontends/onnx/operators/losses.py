"""Losses."""

from graphkiln import ops
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.nn.losses import Reduction, nll_loss


@onnx_op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Value:
    return nll_loss(x, target, weight, ignore_index, reduction)


@onnx_op("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> list[Value]:
    log_p = ops.log_softmax(ops.widen(scores), 1)
    return [ops.cast(x, scores.dtype) for x in (nll_loss(log_p, labels, weights, ignore_index, reduction), log_p)]
