"""Arithmetic, layers and updates."""

import operator
from typing import Any

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I32
from graphkiln.frontends.mindir.operators.codes import channel_axis, dtype_or, other_axes, per_channel, promoting
from graphkiln.frontends.mindir.registry import Ref, Values, mindir_op
from graphkiln.graph import Value
from graphkiln.ops import training
from graphkiln.ops.losses import nll_loss

_BINARY = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Muls": operator.mul,
    "Div": operator.truediv,
    "Greater": operator.gt,
    "Less": operator.lt,
}
_PLAIN: dict[str, Any] = {
    "ReLU": lambda x: ops.maximum(x, 0),
    "ReLU6": lambda x: ops.clip(x, 0, 6),
    "Tanh": lambda x: ops.tanh(x),
    "Sigmoid": lambda x: ops.sigmoid(x),
    "Erf": lambda x: ops.erf(x),
    "HSigmoid": lambda x: ops.clip(x / 6 + 0.5, 0, 1),
    "HSwish": lambda x: x * ops.clip(x / 6 + 0.5, 0, 1),
    "TensorMove": lambda x: x,
    "Shape": lambda x: x.shape,
    "Flatten": lambda x: ops.reshape(x, (x.shape[0], sym.product(x.shape[1:]))),
    "ReluGrad": lambda dy, y: ops.where(y > 0, dy, 0),
    "MatMulExt": lambda a, b: ops.matmul(a, b),
    "MatMul": lambda a, b, s, t: ops.matmul(ops.move_axis(a, -1, -2) if s else a, ops.move_axis(b, -1, -2) if t else b),
    "BiasAdd": lambda x, b, f: x + per_channel(b, x, channel_axis(f)),
    "BiasAddGrad": lambda x, f: ops.reduce("add", x, other_axes(x, channel_axis(f)), False),
    "Softmax": lambda x, axes: ops.softmax(x, axes[0]),
    "ReduceMean": lambda x, axes, keep: ops.mean(x, axes or None, keep),
    "SumExt": lambda x, axes, keep, dtype: ops.reduce("add", ops.cast(x, dtype_or(dtype, x.dtype)), axes or None, keep),
    "Split": lambda x, axis, n: tuple(ops.split(x, axis, [x.shape[axis] // n] * n)),
    "Concat": lambda xs, axis: ops.concat(xs, axis),
    "Reshape": lambda x, shape: ops.reshape(x, shape),
    "Transpose": lambda x, order: ops.transpose(x, order),
    "LayerNorm": lambda x, g, b, axis, _, epsilon: (
        ops.layer_norm(x, range(axis % x.rank, x.rank), epsilon) * g + b,
        None,
        None,
    ),
}
for _name, _function in _BINARY.items():
    mindir_op(_name)(promoting(_function))
for _name, _adapter in _PLAIN.items():
    mindir_op(_name)(_adapter)


@mindir_op("TopK")
def top_k(x: Value, k: int) -> Values:
    values, indices = ops.sort(x, -1, True, k)
    return values, ops.cast(indices, I32)


@mindir_op("BatchNorm", mode="inference")
def batch_norm(
    x: Value, g: Value, b: Value, m: Value, v: Value, _: bool, epsilon: float, momentum: float, format: int
) -> Any:
    gain, bias, centre, variance = (per_channel(t, x, channel_axis(format)) for t in (g, b, m, v))
    return ops.batch_norm(x, gain, bias, centre, variance, epsilon), g, b, m, v


@mindir_op("BatchNorm", mode="training")
def train_batch_norm(
    x: Value, g: Value, b: Value, m: Ref, v: Ref, _: bool, epsilon: float, momentum: float, format: int
) -> Any:
    axis = channel_axis(format)
    centre, variance = training.moments(x, other_axes(x, axis))
    y = (x - centre) * (per_channel(g, x, axis) / ops.sqrt(variance + epsilon)) + per_channel(b, x, axis)
    centre, variance, n = (
        ops.reshape(centre, g.shape),
        ops.reshape(variance, g.shape),
        ops.lift(x.size // g.size, x.dtype),
    )
    m.value += (centre - m.value) * momentum
    v.value += (variance * (n / (n - 1)) - v.value) * momentum
    return y, g, b, centre, variance


@mindir_op("BatchNormGrad")
def batch_norm_gradient(
    dy: Value, x: Value, g: Value, m: Value, v: Value, _: Any, is_training: bool, epsilon: float, format: int
) -> Values:
    axis = channel_axis(format)
    axes, centre, inverse = (
        other_axes(x, axis),
        per_channel(m, x, axis),
        per_channel(1 / ops.sqrt(v + epsilon), x, axis),
    )
    dx = training.norm_gradient(dy, x, centre, inverse, axes) * per_channel(g, x, axis)
    return (
        dx,
        ops.reshape(training.gain_gradient(dy, x, centre, inverse, axes), g.shape),
        ops.reduce("add", dy, axes, False),
    )


@mindir_op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(x: Value, labels: Value, *, is_grad: bool = False) -> Value:
    if not is_grad:
        return nll_loss(ops.log_softmax(x), labels, None, None, "mean")
    hot = ops.equal(ops.cast(ops.iota([x.shape[1]]), labels.dtype), ops.unsqueeze(labels, [1]))
    return (ops.softmax(x) - ops.cast(hot, x.dtype)) / x.shape[0]


@mindir_op("Assign")
def assign(x: Ref, value: Value) -> Value:
    x.value = ops.cast(value, x.value.dtype)
    return x.value


@mindir_op("AssignAdd")
def assign_add(x: Ref, value: Value) -> Value:
    x.value += ops.reshape(ops.cast(value, x.value.dtype), x.value.shape)
    return x.value


@mindir_op("ApplyMomentum")
def apply_momentum(w: Ref, total: Ref, rate: Value, g: Value, momentum: Value) -> Value:
    total.value = total.value * momentum + g
    w.value -= rate * total.value
    return w.value


@mindir_op("Adam")
def adam(
    w: Ref, m: Ref, v: Ref, p1: Value, p2: Value, rate: Value, b1: Value, b2: Value, epsilon: Value, g: Value
) -> Values:
    m.value += (g - m.value) * (1 - b1)
    v.value += (g * g - v.value) * (1 - b2)
    w.value -= rate * ops.sqrt(1 - p2) / (1 - p1) * m.value / (ops.sqrt(v.value) + epsilon)
    return w.value, m.value, v.value
