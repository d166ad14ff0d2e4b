"""Losses and their gradients."""

from typing import Any

from graphkiln import ops
from graphkiln.base.dtypes import I64
from graphkiln.frontends.mindir.operators.arithmetic import xlogy
from graphkiln.frontends.mindir.operators.codes import Code, length_of, reduction_of
from graphkiln.frontends.mindir.registry import Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math.arithmetic import sign
from graphkiln.ops.nn.activations import softplus
from graphkiln.ops.nn.channels import per_channel
from graphkiln.ops.nn.losses import nll_gradient, nll_loss, nll_weight

# What MindSpore adds to a probability before it takes the logarithm.
_TINY = 1e-12


def _reduced(losses: Value, reduction: Code) -> Value:
    if (how := reduction_of(reduction)) == "none":
        return losses
    if how == "mean":
        return ops.mean(losses, keepdims=False)
    return ops.cast(ops.reduce("add", ops.widen(losses), keepdims=False), losses.dtype)


def _spread(dy: Value, slopes: Value, reduction: Code) -> Value:
    """The gradient of a reduced loss, given that of each of its terms."""
    return slopes * (dy / slopes.size if reduction_of(reduction) == "mean" else dy)


def _weighted(x: Value, weights: Value | None) -> Value:
    return x if weights is None else x * weights


def _is_label(scores: Value, labels: Value) -> Value:
    return ops.equal(per_channel(ops.iota([length_of(scores, 1)]), scores), ops.unsqueeze(ops.cast(labels, I64), [1]))


@mindir_op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(x: Value, labels: Value, *, is_grad: bool = False) -> Value:
    if is_grad:
        return (ops.softmax(x) - ops.cast(_is_label(x, labels), x.dtype)) / x.shape[0]
    return nll_loss(ops.log_softmax(x), labels, None, None, "mean")


@mindir_op("SoftmaxCrossEntropyWithLogits")
def cross_entropy(x: Value, target: Value) -> Values:
    return -ops.reduce("add", ops.log_softmax(x) * target, [-1], keepdims=False), ops.softmax(x) - target


@mindir_op("NLLLoss", "NLLLoss2d")
def negative_log_likelihood(x: Value, labels: Value, weights: Value, reduction: Code, ignored: int) -> Values:
    return nll_loss(x, labels, weights, ignored, reduction_of(reduction)), nll_weight(x, labels, weights, ignored)


@mindir_op("NLLLossGrad")
def likelihood_gradient(
    x: Value, dy: Value, labels: Value, weights: Value, total: Value, reduction: Code, ignored: int
) -> Value:
    return nll_gradient(dy / total if reduction_of(reduction) == "mean" else dy, x, labels, weights, ignored)


@mindir_op("NLLLoss2dGrad")
def likelihood_gradient_2d(
    dy: Value, x: Value, labels: Value, weights: Value, reduction: Code, ignored: int, total: Value
) -> Value:
    return likelihood_gradient(x, dy, labels, weights, total, reduction, ignored)


@mindir_op("MSELossExt")
def squared_error(x: Value, target: Value, reduction: Code) -> Value:
    return _reduced((x - target) * (x - target), reduction)


@mindir_op("MSELossGradExt")
def squared_error_gradient(dy: Value, x: Value, target: Value, reduction: Code) -> Value:
    return _spread(dy, (x - target) * 2, reduction)


@mindir_op("L1LossExt")
def absolute_error(x: Value, target: Value, reduction: Code) -> Value:
    return _reduced(abs(x - target), reduction)


@mindir_op("L1LossBackwardExt")
def absolute_error_gradient(dy: Value, x: Value, target: Value, reduction: Code) -> Value:
    return _spread(dy, sign(x - target), reduction)


@mindir_op("SmoothL1Loss")
def smooth_l1(x: Value, target: Value, beta: float, reduction: Code) -> Value:
    gap = abs(x - target)
    return _reduced(ops.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@mindir_op("SmoothL1LossGrad")
def smooth_l1_gradient(x: Value, target: Value, dy: Value, beta: float, reduction: Code) -> Value:
    return _spread(dy, ops.where(abs(x - target) < beta, (x - target) / beta, sign(x - target)), reduction)


@mindir_op("L2Loss")
def half_sum_of_squares(x: Value) -> Value:
    return _reduced(x * x, "sum") * 0.5


@mindir_op("BinaryCrossEntropy")
def binary_cross_entropy(p: Value, target: Value, weights: Value | None, reduction: Code) -> Value:
    wide, truth = ops.widen(p), ops.widen(target)
    losses = -(truth * ops.log(wide + _TINY) + (1 - truth) * ops.log(1 - wide + _TINY))
    return _reduced(_weighted(ops.cast(losses, p.dtype), weights), reduction)


@mindir_op("BinaryCrossEntropyGrad")
def binary_cross_entropy_gradient(p: Value, target: Value, dy: Value, weights: Value | None, reduction: Code) -> Value:
    slopes = ops.widen(p - target) / ops.maximum(ops.widen(p * (1 - p)), _TINY)
    return _spread(dy, _weighted(ops.cast(slopes, p.dtype), weights), reduction)


@mindir_op("BCEWithLogitsLoss", "SigmoidCrossEntropyWithLogits")
def logistic_loss(
    x: Value, target: Value, weights: Value | None = None, positive: Value | None = None, reduction: Code = "none"
) -> Value:
    losses = (1 - target) * softplus(x) + _weighted(target, positive) * softplus(-x)
    return _reduced(_weighted(losses, weights), reduction)


@mindir_op("BinaryCrossEntropyWithLogitsBackward")
def logistic_gradient(
    dy: Value, x: Value, target: Value, weights: Value | None, positive: Value | None, reduction: Code
) -> Value:
    slopes = (1 - target) * ops.sigmoid(x) - _weighted(target, positive) * ops.sigmoid(-x)
    return _spread(dy, _weighted(slopes, weights), reduction)


@mindir_op("SigmoidCrossEntropyWithLogitsGrad")
def plain_logistic_gradient(x: Value, target: Value, dy: Value) -> Value:
    return dy * (ops.sigmoid(x) - target)


@mindir_op("KLDivLoss")
def divergence(log_p: Value, target: Value, *, reduction: Any) -> Value:
    losses = ops.where(target > 0, xlogy(target, target) - target * log_p, 0)
    return _reduced(losses, "sum") / length_of(log_p, 0) if reduction == "batchmean" else _reduced(losses, reduction)


@mindir_op("KLDivLossGrad")
def divergence_gradient(dy: Value, log_p: Value, target: Value, *, reduction: Any) -> Value:
    slopes = ops.where(target > 0, -target, 0)
    return slopes * (dy / length_of(log_p, 0)) if reduction == "batchmean" else _spread(dy, slopes, reduction)
