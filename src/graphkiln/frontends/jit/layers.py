"""Rules for what NumPy has no name for: layers of networks, and control flow."""

from collections.abc import Sequence
from operator import index
from typing import Any

from graphkiln import ops
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError
from graphkiln.frontends.jit.operands import Like, axes_of, promote, size_of, tensor
from graphkiln.graph import Value
from graphkiln.ops.control.primitives import Body
from graphkiln.ops.nn import spatial
from graphkiln.ops.nn.norms import affine


def erf(x: Value) -> Value:
    return ops.erf(x)


def sigmoid(x: Value) -> Value:
    return ops.sigmoid(x)


def arange(size: Any) -> Value:
    if isinstance(size := size_of(size), int):
        size = max(size, 0)
    return ops.iota([size])


def layer_norm(x: Value, gain: Like, bias: Like, axis: Any, epsilon: float) -> Value:
    factors = (None if v is None else tensor(v, x.dtype) for v in (gain, bias))
    return affine(ops.layer_norm(x, axes_of(axis, x.rank), float(epsilon)), *factors)


def _windows(x: Value, size: Any, stride: Any, padding: Any, dilation: Any) -> list[ops.Window]:
    def each(name: str, given: Any) -> Sequence[Any]:
        items = given if isinstance(given, tuple | list) else [given] * (x.rank - 2)
        if len(items) != x.rank - 2:
            raise ModelError(f"the {name} {list(items)} does not fit the spatial axes of {list(x.shape)}")
        return items

    pads = [pad if isinstance(pad, tuple | list) else (pad, pad) for pad in each("padding", padding)]
    rows = zip(each("window", size), each("stride", stride), each("dilation", dilation), pads)
    return [ops.Window(size_of(n), index(s), index(d), size_of(a), size_of(b)) for n, s, d, (a, b) in rows]


def conv(x: Value, weights: Value, bias: Like, stride: Any, padding: Any, dilation: Any, groups: int) -> Value:
    x, weights = promote(x, weights)
    windows = _windows(x, weights.shape[2:], stride, padding, dilation)
    y = ops.conv(ops.move_axis(x, 1, -1), ops.move_axis(weights, 1, -1), windows, groups)
    return ops.move_axis(y if bias is None else y + tensor(bias, y.dtype), -1, 1)


def max_pool(x: Value, size: Any, stride: Any, padding: Any, dilation: Any) -> Value:
    return spatial.max_pool(x, _windows(x, size, size if stride is None else stride, padding, dilation))


def _keep_constants(body: Body, captured: Sequence[Value]) -> Body:
    """`body` without its constant captures as parameters, so that they still fold and pack inside the region."""

    def closed(*given: Value) -> Sequence[Value]:
        first = len(given) - sum(not ops.is_constant(x) for x in captured)
        passed = iter(given[first:])
        outer = [ops.constant(ops.array_of(x)) if ops.is_constant(x) else next(passed) for x in captured]
        return body(*given[:first], *outer)

    return closed


def _truth(x: Value) -> Value:
    if x.size != 1:
        raise ModelError(f"a condition must have one element, not the shape {list(x.shape)}. Use np.any or np.where.")
    return ops.cast(x, BOOL)


def cond(predicate: Value, arms: Sequence[Body], operands: Like, captured: Like) -> tuple[Value, ...]:
    outer = [tensor(x) for x in captured]
    inputs = [*map(tensor, operands), *(x for x in outer if not ops.is_constant(x))]
    return ops.branch(~_truth(predicate), [_keep_constants(arm, outer) for arm in arms], inputs)


def while_loop(condition: Body, body: Body, carried: Like, captured: Like) -> tuple[Value, ...]:
    first, outer = [tensor(x) for x in carried], [tensor(x) for x in captured]

    def step(*values: Value) -> Sequence[Value]:
        after = body(*values)
        if len(after) != len(first):
            raise ModelError(f"the body takes {len(first)} values and returns {len(after)}")
        return [_truth(condition(*after, *values[len(first) :])[0]), *after]

    go = _truth(condition(*first, *outer)[0])
    return ops.loop(go, _keep_constants(step, outer), first, [x for x in outer if not ops.is_constant(x)])
