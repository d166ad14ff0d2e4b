"""Batch, layer, RMS and group norms, and their gradients."""

from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import DType
from graphkiln.frontends.torch.operators.operands import DTypes, Results, aten, converted
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flat
from graphkiln.ops.nn import norms
from graphkiln.ops.nn.channels import per_channel
from graphkiln.ops.nn.norms import affine, inverse_deviation
from graphkiln.symbolic import Shape


@aten("_native_batch_norm_legit_no_training _batch_norm_no_update")
def batch_norm_fixed(x: Value, *rest: Any, result: DTypes) -> Results:
    *vectors, _, epsilon = rest
    gain, bias, mean, variance = (
        ops.lift(usual, x.dtype) if v is None else per_channel(v, x) for v, usual in zip(vectors, (1, 0, 0, 1))
    )
    return converted([ops.batch_norm(x, gain, bias, mean, variance, epsilon), *[ops.full([0], 0, x.dtype)] * 3], result)


@aten("_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional")
def batch_norm(x: Value, gain: Value | None, bias: Value | None, *rest: Any, result: DTypes) -> Results:
    """If it is given a running mean and variance, their next values are its last results."""
    *running, train, momentum, epsilon = rest
    if running and not train:
        return [*batch_norm_fixed(x, gain, bias, *running, momentum, epsilon, result=result[:3]), *running]
    y, mean, variance = norms.train_batch_norm(x, gain, bias, epsilon)
    # The inverse is taken before flattening, so that it is the very one that the result uses.
    saved = flat(mean), flat(inverse_deviation(variance, epsilon))
    return converted([y, *saved, *norms.follow_batch(x, running, [flat(mean), flat(variance)], momentum)], result)


@aten("_batch_norm_with_update_functional")
def batch_norm_with_update(x: Value, *rest: Any, result: DTypes) -> Results:
    gain, bias, *running, momentum, epsilon = rest
    values = batch_norm(x, gain, bias, *running, True, momentum, epsilon, result=[*result[:3], *result[4:]])
    return [*values[:3], *converted([ops.full([0], 0, x.dtype)], result[3:]), *values[3:]]


@aten("native_batch_norm_backward")
def batch_norm_backward(dy: Value, x: Value, gain: Value | None, *rest: Any, result: DTypes) -> Results:
    running_mean, running_variance, mean, inverse, train, epsilon, _ = rest
    if not train:
        mean, inverse = running_mean, inverse_deviation(running_variance, epsilon)
    return converted(norms.batch_norm_gradients(dy, x, mean, inverse, gain, train), result)


@aten("native_layer_norm")
def layer_norm(
    x: Value, shape: Shape, gain: Value | None, bias: Value | None, epsilon: float, *, result: DTypes
) -> Results:
    wide, axes = ops.widen(x), range(x.rank - len(shape), x.rank)
    y, (mean, variance) = ops.layer_norm(wide, axes, epsilon), norms.statistics(wide, axes)
    return converted([affine(y, gain, bias), mean, inverse_deviation(variance, epsilon)], result)


@aten("native_layer_norm_backward")
def layer_norm_backward(
    dy: Value, x: Value, shape: Shape, mean: Value, inverse: Value, gain: Value | None, *_: Any, result: DTypes
) -> Results:
    first = x.rank - len(shape)
    return converted(norms.layer_norm_gradients(dy, x, mean, inverse, gain, range(first, x.rank), range(first)), result)


@aten("rms_norm")
def rms_norm(x: Value, shape: Shape, gain: Value | None = None, eps: float | None = None, *, result: DType) -> Value:
    wide = ops.widen(x)
    epsilon = float(np.finfo(wide.dtype.numpy).eps) if eps is None else eps
    return ops.cast(affine(ops.rms_norm(wide, range(x.rank - len(shape), x.rank), epsilon), gain), result)


@aten("native_group_norm")
def group_norm(x: Value, gain: Value | None, bias: Value | None, *rest: Any, result: DTypes) -> Results:
    *_, groups, epsilon = rest
    return converted(norms.group_norm(x, groups, gain, bias, epsilon), result)


@aten("native_group_norm_backward")
def group_norm_backward(
    dy: Value, x: Value, mean: Value, inverse: Value, gain: Value | None, *rest: Any, result: DTypes
) -> Results:
    *_, groups, _ = rest
    return converted(norms.group_norm_gradients(dy, x, mean, inverse, gain, groups), result)
