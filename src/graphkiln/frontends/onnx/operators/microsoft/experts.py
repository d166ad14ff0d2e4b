"""Mixtures of experts. A loop visits the experts that some token has chosen, and gives each only its own tokens."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypedDict, Unpack

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32, I32
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators.microsoft.few_bits import fields
from graphkiln.frontends.onnx.operators.microsoft.operands import (
    DOMAIN,
    floating,
    plus,
    refuse,
    required,
    shaped,
    with_rank,
)
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import flip
from graphkiln.ops.nn.activations import relu, swish
from graphkiln.ops.nn.quantisation import dequantise

# One projection of all the experts: its weights, its bias, and whatever else decodes the weights.
_Layer = Sequence[Value | None]
_Bits = Literal[2, 4, 8]
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": relu,
    "gelu": ops.gelu_tanh,
    "silu": swish,
    "identity": ops.widen,
}


class _Attributes(TypedDict, total=False):
    activation_alpha: float
    activation_beta: float
    activation_type: Literal["relu", "gelu", "silu", "swiglu", "identity"]
    k: int
    normalize_routing_weights: int
    swiglu_fusion: Literal[0, 1, 2]
    swiglu_limit: float
    swiglu_limit_after_activation: Literal[0]
    use_sparse_mixer: Literal[0]


def _activated(x: Value, given: _Attributes) -> Value:
    if (name := given.get("activation_type", "relu")) != "swiglu":
        return _ACTIVATIONS[name](x)
    if not (fusion := given.get("swiglu_fusion")):
        raise UnsupportedError("swiglu needs `swiglu_fusion`")
    half, limit = x.shape[1] // 2, given.get("swiglu_limit", math.inf)
    x = shaped(x, (x.shape[0], 2 * half), "the first projection")
    gate, linear = (ops.narrow(x, 1, at, half, 2) for at in (0, 1)) if fusion == 1 else ops.split(x, 1, [half] * 2)
    gate, linear = ops.minimum(gate, limit), ops.clip(linear, -limit, limit)
    return swish(gate, given.get("activation_alpha", 1.0)) * (linear + given.get("activation_beta", 0.0))


def _mix(
    scope: ops.Scope,
    x: Value,
    logits: Value,
    shares: Value,
    normalised: bool,
    layers: Sequence[_Layer],
    decoders: Sequence[Callable[..., Value]],
    given: _Attributes,
) -> Value:
    """`logits` choose each token's experts, and `shares` weigh them. A decoder gives one expert's matrix."""
    if x.rank < 2:
        raise ModelError(f"{list(x.shape)} does not hold tokens")
    tokens = ops.reshape(ops.widen(floating(x)), (sym.product(x.shape[:-1]), x.shape[-1]))
    count, k = with_rank(logits, 2, "router_probs").shape[1], given.get("k", 1)
    logits, shares = (shaped(floating(table), (tokens.shape[0], count), "router_probs") for table in (logits, shares))
    # Of equal logits, the later expert wins.
    best = ops.lift(count - 1) - ops.sort(flip(logits, [1]), 1, True, k)[1]
    chosen = ops.scatter(ops.full(logits.shape, 0, I32), ops.full(best.shape, 1, I32), lambda token, _: (token, best))
    shares = ops.where(chosen > 0, ops.cast(shares, tokens.dtype), 0)
    shares = shares / ops.reduce("add", shares, [1]) if normalised else shares

    def step(inner: ops.Scope, total: Value, expert: Value, tokens: Value, shares: Value, *rest: Value) -> list[Value]:
        own, share = (ops.take(table, expert, 0) for table in rest), ops.take(shares, expert, 1)
        rows = ops.nonzero(share, inner)
        y = ops.take(tokens, rows, 0)
        for number, (layer, decode) in enumerate(zip(layers, decoders)):
            weights, bias, *others = (None if table is None else next(own) for table in layer)
            y = _activated(y, given) if number else y
            y = ops.matmul(y, ops.transpose(decode(weights, *others), (1, 0)))
            y = plus(y, None if bias is None else ops.widen(bias))
        y, rows = shaped(y, (rows.size, total.shape[1]), "an expert's result"), ops.unsqueeze(rows, [1])
        return [ops.scatter(total, y * ops.take(share, rows, 0), lambda _, feature: (rows, feature), "add")]

    tables = [shaped(t, (count, *t.shape[1:]), "a weight") for layer in layers for t in layer if t is not None]
    active = ops.nonzero(ops.reduce("max", chosen, [0], keepdims=False) > 0, scope)
    zeros = ops.full(tokens.shape, 0, tokens.dtype)
    (total,), _ = ops.scan(scope, ops.Closure(step, (tokens, shares, *tables)), [zeros], [active])
    return ops.reshape(ops.cast(total, x.dtype), x.shape)


@onnx_op("MoE", domain=DOMAIN)
def moe(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None = None,
    fc2_weights: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    scope: ops.Scope,
    **given: Unpack[_Attributes],
) -> Value:
    refuse(fc3_weights=fc3_weights, fc3_bias=fc3_bias)
    layers = [(fc1_weights, fc1_bias), (required(fc2_weights, "fc2_weights"), fc2_bias)]
    shares, normalised = ops.softmax(ops.widen(router_probs), -1), given.get("normalize_routing_weights") == 1
    return _mix(scope, x, router_probs, shares, normalised, layers, [ops.widen] * 2, given)


def _dequantised(packed: Value, scales: Value, zeros: Value | None, bits: int, block_size: int) -> Value:
    rows, depth = with_rank(packed, 2, "an expert's matrix").shape[0], packed.shape[1] * 8 // bits
    blocks = sym.ceildiv(depth, block_size) if block_size > 0 else 1
    if zeros is None:
        zeros = ops.full((rows, blocks), 1 << bits - 1, I32)
    else:
        zeros = fields(zeros, bits, blocks if block_size > 0 else rows)
    codes = ops.reshape(fields(packed, bits, depth), (rows, blocks, depth // blocks))
    scales, zeros = (ops.reshape(table, (rows, blocks, 1)) for table in (ops.cast(floating(scales), F32), zeros))
    return ops.reshape(dequantise(codes, scales, zeros), (rows, depth))


@onnx_op("QMoE", domain=DOMAIN)
def quantised_moe(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value,
    fc1_bias: Value | None = None,
    fc2_weights: Value | None = None,
    fc2_scales: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zeros: Value | None = None,
    fc2_zeros: Value | None = None,
    fc3_zeros: Value | None = None,
    router_weights: Value | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: _Bits = 4,
    fc1_expert_weight_bits: _Bits | None = None,
    fc2_expert_weight_bits: _Bits | None = None,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    scope: ops.Scope,
    **given: Unpack[_Attributes],
) -> Value:
    """Without `router_weights`, the CPU's kernel always normalises the shares."""
    refuse(fc3_weights=fc3_weights, fc3_scales=fc3_scales, fc3_bias=fc3_bias, fc3_zeros=fc3_zeros)
    second = required(fc2_weights, "fc2_weights"), fc2_bias, required(fc2_scales, "fc2_scales"), fc2_zeros
    widths = (bits or expert_weight_bits for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits))
    decoders = [partial(_dequantised, bits=bits, block_size=block_size) for bits in widths]
    shares = ops.softmax(ops.widen(router_probs), -1) if router_weights is None else router_weights
    normalised = router_weights is None or given.get("normalize_routing_weights") == 1
    layers = [(fc1_weights, fc1_bias, fc1_scales, fc1_zeros), second]
    return _mix(scope, x, router_probs, shares, normalised, layers, decoders, given)
