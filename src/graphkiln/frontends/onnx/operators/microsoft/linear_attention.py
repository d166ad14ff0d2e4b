"""The layers of gated DeltaNet and Mamba models, which carry a state of fixed size in place of a cache."""

from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, required, shaped, with_rank
from graphkiln.frontends.onnx.operators.norms import rms_norm
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import merge_axes
from graphkiln.ops.nn import spatial
from graphkiln.ops.nn.activations import softplus, swish
from graphkiln.ops.nn.attention import split_heads


@onnx_op("CausalConvWithState", domain=DOMAIN)
def causal_conv_with_state(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: Literal[0, 1] = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> list[Value]:
    channels, _, taps = with_rank(weights, 3, "weight").shape
    if dilation < 1 or not isinstance(channels, int) or x.rank < 3:
        raise ModelError(f"cannot convolve {list(x.shape)} with {list(weights.shape)} dilated by {dilation}")
    time, kept = 1 if channels_last else 2, (taps - 1) * dilation
    shape = (*x.shape[:time], kept, *x.shape[time + 1 :])
    whole = ops.concat([ops.full(shape, 0, x.dtype) if past is None else shaped(past, shape, "past_state"), x], time)
    rows = ops.move_axis(merge_axes(whole, 2, x.rank - 1), 2, 1) if channels_last else whole
    y = spatial.conv(floating(rows), weights, bias, [ops.Window(taps, 1, dilation, 0, 0)], channels)
    y = ops.reshape(ops.move_axis(y, 1, 2), x.shape) if channels_last else y
    return [y if activation == "none" else swish(y), ops.narrow(whole, time, x.shape[time], kept)]


@onnx_op("LinearAttention", domain=DOMAIN)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    scope: ops.Scope,
) -> list[Value]:
    """`chunk_size` is only a hint. Queries, keys and values may each have their own number of heads."""

    def by_time(x: Value, heads: int) -> Value:
        return ops.move_axis(split_heads(ops.widen(floating(x)), heads), 2, 0)

    def repeated(x: Value, axis: int, heads: int) -> Value:
        if not isinstance(have := x.shape[axis], int) or not have or heads % have:
            raise ModelError(f"{have} heads cannot be shared among {heads}")
        return ops.along(x, axis, heads, lambda head: head // (heads // have))

    q, v, heads = by_time(query, q_num_heads), by_time(value, kv_num_heads), max(q_num_heads, kv_num_heads)
    if not isinstance(key_heads := with_rank(key, 3, "key").shape[2] // sym.maximum(q.shape[3], 1), int):
        raise ModelError("the number of features must be fixed")
    k, shape = repeated(by_time(key, key_heads), 2, kv_num_heads), (q.shape[1], kv_num_heads, q.shape[3], v.shape[3])
    inputs = [ops.unsqueeze(repeated(q, 2, heads), [-1]), ops.unsqueeze(k, [-1]), ops.unsqueeze(v, [-2])]
    if gated := "gated" in update_rule:
        inputs.append(ops.unsqueeze(ops.exp(by_time(required(decay, "decay"), kv_num_heads)), [-1]))
    if delta := "delta" in update_rule:
        rates = ops.widen(with_rank(required(beta, "beta"), 3, "beta"))
        inputs.append(ops.unsqueeze(ops.move_axis(rates, 1, 0), [-2, -1]))

    def step(_: ops.Scope, state: Value, q: Value, k: Value, v: Value, *gates: Value) -> list[Value]:
        state = state * ops.broadcast_to(gates[0], shape) if gated else state
        v = (v - ops.reduce("add", state * k, [2])) * gates[-1] if delta else v
        state = state + ops.broadcast_to(k * v, shape)
        return [state, ops.reduce("add", repeated(state, 1, heads) * q, [2], keepdims=False)]

    first = ops.full(shape, 0, q.dtype) if past is None else ops.widen(shaped(past, shape, "past_state"))
    (last,), (y,) = ops.scan(scope, ops.Closure(step, ()), [first], inputs)
    y = merge_axes(ops.move_axis(y, 0, 1), 2, 3) * (scale or 1 / ops.sqrt(ops.lift(q.shape[3], q.dtype)))
    return [ops.cast(y, query.dtype), ops.cast(last, (query if past is None else past).dtype)]


@onnx_op("LinearAttentionGate", domain=DOMAIN)
def linear_attention_gate(a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None) -> list[Value]:
    decay = ops.cast(softplus(ops.widen(floating(a)) + dt_bias) * decay_scale, a.dtype)
    return [decay] if b is None else [decay, ops.sigmoid(floating(b))]


@onnx_op("GatedRMSNorm", domain=DOMAIN)
def gated_rms_norm(
    x: Value,
    gain: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    (size,) = with_rank(gain, 1, "scale").shape
    groups = ops.reshape(floating(x), (*x.shape[:-1], sym.product(x.shape[-1:]) // sym.maximum(size, 1), size))
    gate = shaped(floating(gate), x.shape, "gate")
    opened = ops.sigmoid(gate) if activation == "sigmoid" else swish(gate)
    return ops.reshape(rms_norm(groups, gain, epsilon=epsilon), x.shape) * opened
