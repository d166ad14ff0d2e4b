"""Losses and their gradients."""

from typing import Any

from graphkiln import ops
from graphkiln.base.dtypes import I64
from graphkiln.frontends.mindir.operators.arithmetic import xlogy
from graphkiln.frontends.mindir.operators.codes import Code, length_of, reduction_of
from graphkiln.frontends.mindir.registry import Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops.math.arithmetic import sign
from graphkiln.ops.nn import losses
from graphkiln.ops.nn.channels import per_channel
from graphkiln.ops.nn.losses import nll_gradient, nll_loss, nll_weight
from graphkiln.ops.nn.norms import affine

# What MindSpore adds to a probability before it takes the logarithm.
_TINY = 1e-12


def _reduced(terms: Value, reduction: Code, weights: Value | None = None) -> Value:
    return losses.reduced(affine(terms, weights), reduction_of(reduction))


def _spread(dy: Value, slopes: Value, reduction: Code, weights: Value | None = None) -> Value:
    return losses.reduced_gradient(dy, affine(slopes, weights), reduction_of(reduction))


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
    return _reduced(losses.smooth_l1(x - target, beta), reduction)


@mindir_op("SmoothL1LossGrad")
def smooth_l1_gradient(x: Value, target: Value, dy: Value, beta: float, reduction: Code) -> Value:
    return _spread(dy, losses.smooth_l1_slope(x - target, beta), reduction)


@mindir_op("L2Loss")
def half_sum_of_squares(x: Value) -> Value:
    return _reduced(x * x, "sum") * 0.5


@mindir_op("BinaryCrossEntropy")
def binary_cross_entropy(p: Value, target: Value, weights: Value | None, reduction: Code) -> Value:
    return _reduced(losses.binary_cross_entropy(p, target, _TINY), reduction, weights)


@mindir_op("BinaryCrossEntropyGrad")
def binary_cross_entropy_gradient(p: Value, target: Value, dy: Value, weights: Value | None, reduction: Code) -> Value:
    return _spread(dy, losses.binary_cross_entropy_slope(p, target, _TINY), reduction, weights)


@mindir_op("BCEWithLogitsLoss", "SigmoidCrossEntropyWithLogits")
def logistic_loss(
    x: Value, target: Value, weights: Value | None = None, positive: Value | None = None, reduction: Code = "none"
) -> Value:
    return _reduced(losses.logistic_loss(x, target, positive), reduction, weights)


@mindir_op("BinaryCrossEntropyWithLogitsBackward")
def logistic_gradient(
    dy: Value, x: Value, target: Value, weights: Value | None, positive: Value | None, reduction: Code
) -> Value:
    return _spread(dy, losses.logistic_slope(x, target, positive), reduction, weights)


@mindir_op("SigmoidCrossEntropyWithLogitsGrad")
def plain_logistic_gradient(x: Value, target: Value, dy: Value) -> Value:
    return dy * (ops.sigmoid(x) - target)


@mindir_op("KLDivLoss")
def divergence(log_p: Value, target: Value, *, reduction: Any) -> Value:
    terms = ops.where(target > 0, xlogy(target, target) - target * log_p, 0)
    return _reduced(terms, "sum") / length_of(log_p, 0) if reduction == "batchmean" else _reduced(terms, reduction)


@mindir_op("KLDivLossGrad")
def divergence_gradient(dy: Value, log_p: Value, target: Value, *, reduction: Any) -> Value:
    slopes = ops.where(target > 0, -target, 0)
    return slopes * (dy / length_of(log_p, 0)) if reduction == "batchmean" else _spread(dy, slopes, reduction)
