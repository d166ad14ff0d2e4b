"""ONNX Runtime's attention operators and its rotary embedding.

Its CPU kernels take only 1 for a set flag.
"""

from typing import Literal, Required, TypedDict, Unpack

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators import attention as standard
from graphkiln.frontends.onnx.operators.attention import after_past, by_head, per_sequence
from graphkiln.frontends.onnx.operators.microsoft.operands import (
    DOMAIN,
    floating,
    plus,
    refuse,
    required,
    shaped,
    with_rank,
)
from graphkiln.frontends.onnx.operators.microsoft.quantised import matmul_integer_to_float
from graphkiln.frontends.onnx.operators.norms import rms_norm
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import stack
from graphkiln.ops.nn.attention import CAUSAL, UNLIMITED, Attended, attend, band, merge_heads, split_heads
from graphkiln.ops.nn.rotary import rotate
from graphkiln.ops.primitives.movement import within
from graphkiln.symbolic import Dim, Shape


def _kept(mask: Value, batch: Dim, length: Dim, total: Dim) -> Value:
    """Which keys count, from any of the forms that a mask takes."""
    if mask.rank == 1:
        # A vector holds each sequence's end and, if it is twice as long as the batch, then each one's start.
        forms = (sym.equal(mask.size, size) for size in (batch, 2 * batch, 3 * batch + 2))
        problem = f"{mask.size} lengths cannot mask {batch} sequences"
        mask = ops.require(ops.cast(mask, I64), sym.one_of(*forms), problem)
        # 1 if the size is twice the batch, and otherwise 0.
        has_starts = 1 - sym.minimum(sym.maximum(mask.size - 2 * batch, 2 * batch - mask.size), 1)
        ends, starts = (per_sequence(ops.narrow(mask, 0, first, batch), batch) for first in (0, has_starts * batch))
        keys = ops.iota([total])
        return (keys >= starts * ops.lift(has_starts)) & (keys < ends)
    if mask.rank == 4:
        return ops.slice(ops.slice(mask, 2, total - length, total), 3, 0, total) > 0
    return ops.unsqueeze(mask, range(1, 5 - mask.rank)) > 0


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    fill: float,
    scale: float,
    causal_from: Dim | None,
) -> Attended:
    (batch, _, length, _), total = q.shape, k.shape[2]
    masks = [] if bias is None else [bias]
    if mask is not None:
        masks.append(ops.where(_kept(mask, batch, length, total), 0, ops.lift(fill, ops.widen(q).dtype)))
    if causal_from is None:
        return attend(q, k, v, masks, scale or None)
    if causal_from + length == total:
        return attend(q, k, v, masks, scale or None, window=CAUSAL, offset=causal_from)
    # The last query sees every key, even if there are more new keys than queries.
    seen = band(length, total, causal_from, *CAUSAL) | (ops.iota((length, 1), lambda i, _: i) >= length - 1)
    return attend(q, k, v, [*masks, seen], scale or None)


class _SelfAttention(TypedDict, total=False):
    do_rotary: int
    mask_filter_value: float
    num_heads: Required[int]
    past_present_share_buffer: int
    qkv_hidden_sizes: Ints
    rotary_embedding_dim: int
    scale: float
    unidirectional: int


def _self_attention(
    projected: Value, mask: Value | None, past: Value | None, bias: Value | None, outputs: int, given: _SelfAttention
) -> list[Value]:
    refuse(do_rotary=given.get("do_rotary"), past_present_share_buffer=given.get("past_present_share_buffer"))
    if len(sizes := given.get("qkv_hidden_sizes", ())) not in (0, 3):
        raise ModelError(f"`qkv_hidden_sizes` must be three sizes, not {list(sizes)}")
    parts = ops.split(with_rank(projected, 3, "input"), 2, sizes or [projected.shape[-1] // 3] * 3)
    q, k, v = (split_heads(part, given["num_heads"]) for part in parts)
    if past is not None:
        k, v = after_past(k, v, *(ops.squeeze(half, [0]) for half in ops.split(past, 0, [1, 1])))
    causal_from = k.shape[2] - q.shape[2] if given.get("unidirectional") == 1 else None
    result = _attend(
        q, k, v, mask, bias, given.get("mask_filter_value", -10000.0), given.get("scale", 0.0), causal_from
    )
    y = ops.cast(merge_heads(result.output), projected.dtype)
    return [y] if outputs < 2 else [y, stack([k, v], 0)]


@onnx_op("Attention", domain=DOMAIN)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    output_count: int,
    **given: Unpack[_SelfAttention],
) -> list[Value]:
    return _self_attention(plus(ops.matmul(x, weights), bias), mask_index, past, attention_bias, output_count, given)


@onnx_op("QAttention", domain=DOMAIN)
def quantised_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    output_count: int,
    **given: Unpack[_SelfAttention],
) -> list[Value]:
    projected = matmul_integer_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _self_attention(projected, mask_index, past, None, output_count, given)


@onnx_op("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    output_count: int,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:
        q, k, v = _unpacked(query, 3)
    else:
        q = split_heads(query, num_heads)
        k, v = _unpacked(key, 2) if value is None else (by_head(key, num_heads), by_head(value, num_heads))
    if bias is not None:
        shifts = ops.split(bias, 0, [x.shape[1] * x.shape[3] for x in (q, k, v)])
        q, *shifted = (plus(x, ops.reshape(b, (x.shape[1], 1, x.shape[3]))) for x, b in zip((q, k, v), shifts))
        # Keys that come divided into heads are an earlier call's, and have their bias already.
        k, v = (k, v) if key is not None and key.rank == 4 else shifted
    k, v = after_past(k, v, past_key, past_value)
    causal_from = None if unidirectional != 1 else 0 if past_key is None else past_key.shape[2]
    result = _attend(q, k, v, key_padding_mask, attention_bias, mask_filter_value, scale, causal_from)
    y = ops.cast(merge_heads(result.output), query.dtype)
    return [y, k, v, *([ops.cast(result.stages.masked, query.dtype)] if output_count > 3 else [])]


def _unpacked(x: Value, count: int) -> list[Value]:
    if x.rank != 5:
        raise ModelError(f"{list(x.shape)} is not packed as [batch, sequence, heads, {count}, features]")
    return [ops.move_axis(ops.squeeze(part, [3]), 2, 1) for part in ops.split(x, 3, [1] * count)]


@onnx_op("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Shape = (),
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[0, 1] = 1,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
) -> list[Value]:
    refuse(k_quant_type=k_quant_type.upper() != "NONE", v_quant_type=v_quant_type.upper() != "NONE")
    refuse(k_scale=k_scale, v_scale=v_scale, kv_cache_bit_width=kv_cache_bit_width)
    refuse(query_seqlens=query_seqlens, qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    if len(total_sequence_length) != 1:
        raise ModelError("`total_sequence_length` must be one number")
    if key is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = ops.split(split_heads(query, sum(counts)), 1, counts)
    else:
        q = split_heads(query, num_heads)
        k, v = (split_heads(x, kv_num_heads) for x in (key, required(value, "value")))
    q, k = (
        x if gain is None else rms_norm(x, gain, epsilon=epsilon or qk_norm_epsilon)
        for x, gain, epsilon in ((q, q_norm_weight, q_norm_epsilon), (k, k_norm_weight, k_norm_epsilon))
    )
    (batch, _, length, _), fresh, (total,) = q.shape, k.shape[2], total_sequence_length
    # A layer that shares another's cache brings no keys of its own: the past holds them all.
    problem = f"{length} queries must come with as many keys or with none, not {fresh}"
    k = ops.require(k, sym.one_of(sym.equal(fresh, length), sym.equal(fresh, 0)), problem)
    # Each sequence has its own length. A short prompt is padded on the right, and has no past.
    valid = per_sequence(within(required(seqlens_k, "seqlens_k"), total) + 1, batch)
    before = ops.maximum(valid - length, 0)
    if do_rotary == 1:
        positions = ops.reshape(before, (batch, 1)) + ops.iota([length])
        if position_ids is not None:
            given = _leading(position_ids, (batch, length), "position_ids")
            # A first prompt counts on from the first position given, in every sequence.
            counted = _leading(position_ids, (1, 1), "position_ids") + ops.iota([length])
            positions = ops.where(ops.equal(ops.lift(total), length), counted, given)
        tables = required(cos_cache, "cos_cache"), required(sin_cache, "sin_cache")
        cos, sin = (ops.take(table, positions, 0) for table in tables)
        q = rotate(q, cos, sin, rotary_interleaved == 1)
        k = rotate(k, ops.narrow(cos, 1, 0, fresh), ops.narrow(sin, 1, 0, fresh), rotary_interleaved == 1)
    cached = ops.maximum(valid - fresh, 0)
    k, v = (_appended(past, new, cached, total) for past, new in ((past_key, k), (past_value, v)))

    masks = [ops.iota([total]) < valid, *([] if attention_bias is None else [attention_bias])]
    windowed = causal and local_window_size >= 0
    window = (local_window_size - 1, 0) if windowed else CAUSAL if causal else UNLIMITED
    sinks = ops.full([num_heads], 0, q.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    keys, values = (ops.narrow(x, 2, 0, total) for x in (k, v))
    y = attend(q, keys, values, masks, scale or None, softcap, sinks, window, offset=before).output
    if windowed:
        # A query gives zeros if its window is empty, or lies wholly in the padding.
        padding = ops.maximum(ops.iota((length, 1), lambda i, _: i + 1) - valid, 0)
        y = ops.where(padding < local_window_size, y, 0)
    return [ops.cast(merge_heads(y), query.dtype), k, v]


def _leading(x: Value, shape: Shape, name: str) -> Value:
    """The first elements of `x` in row-major order. So the kernels read a table that is wider than they need."""
    count = sym.product(shape)
    x = ops.require(x, sym.at_most(count, x.size), f"`{name}` is {list(x.shape)}, which is less than {list(shape)}")
    return ops.reshape(ops.narrow(ops.reshape(x, (x.size,)), 0, 0, count), shape)


def _appended(past: Value | None, new: Value, before: Value, total: Dim) -> Value:
    """A cache of at least `total` rows: each sequence's first `before` of the past, then the new ones, then zeros."""
    batch, heads, length, features = new.shape
    past = ops.narrow(new, 2, 0, 0) if past is None else past
    if past.rank != 4 or past.dtype is not new.dtype:
        raise ModelError(f"{past.type} cannot be the past of {new.type}")
    held = past.shape[2]
    past = ops.with_shape(past, (batch, heads, held, features), f"{past.type} cannot be the past of {new.type}")
    shape = (batch, heads, sym.maximum(total, held), features)
    at, before = ops.iota((shape[2], 1), lambda i, _: i), within(before, held + 1)
    # The past keeps its places, so that it is copied only once.
    rows, source = ops.pad(new, [(0, 0), (0, 0), (0, 1)]), ops.clip(at - before, 0, length)
    later = ops.gather(rows, shape, lambda b, h, _, f: (b, h, source, f))
    return ops.where(at < before, ops.pad(past, [(0, 0), (0, 0), (0, shape[2] - held)]), later)


@onnx_op("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """No kernel of ONNX Runtime uses `scale`."""
    if x.rank not in (3, 4) or cos_cache.rank != 2 or cos_cache.shape[1] == 0:
        raise ModelError(f"cannot rotate {list(x.shape)} by the table {list(cos_cache.shape)}")
    if position_ids.rank < 2:  # the position of the first token
        position_ids = ops.cast(ops.reshape(position_ids, (1, 1)), I64) + ops.iota([x.shape[-2]])
    if x.rank == 3 and not num_heads:
        if not isinstance(count := x.shape[2] // (2 * cos_cache.shape[1]), int):
            raise UnsupportedError("without `num_heads`, the number of features must be fixed")
        num_heads = count
    turning = rotary_embedding_dim or by_head(x, num_heads).shape[3]
    # A table may be as wide as half a head even if fewer features turn.
    cos, sin = (
        _leading(table, (table.shape[0], turning // 2), name)
        for table, name in ((cos_cache, "cos_cache"), (sin_cache, "sin_cache"))
    )
    return standard.rotary_embedding(
        x,
        cos,
        sin,
        position_ids,
        interleaved=interleaved == 1,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@onnx_op("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: Literal[0, 1] = 0,
    mrope_section: Ints,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A token has a position in time, in height and in width, and each pair of features turns by one of them."""
    pairs, width = sum(mrope_section), with_rank(cos_cache, 2, "cos_cache").shape[1]
    if len(mrope_section) != 3 or min(mrope_section) < 0 or pairs != width or not pairs:
        raise ModelError(f"`mrope_section` must divide {width} angles in three, not as {list(mrope_section)}")
    pair, (time, height, _) = ops.iota([pairs]), mrope_section
    if mrope_layout:
        turn = ops.remainder(pair, 3)
        stream = ops.where(pair < 3 * ops.take(ops.constant(mrope_section, I64), turn, 0), turn, 0)
    else:
        stream = ops.cast(pair >= time, I64) + ops.cast(pair >= time + height, I64)
    positions = ops.take(ops.move_axis(with_rank(position_ids, 3, "position_ids"), 0, 2), stream, 2)
    at, tables = within(positions, cos_cache.shape[0]), (cos_cache, shaped(sin_cache, cos_cache.shape, "sin_cache"))
    cos, sin = (ops.gather(floating(table), at.shape, lambda *i: (at, i[2])) * scale for table in tables)
    return standard.rotary_embedding(
        x,
        cos,
        sin,
        interleaved=interleaved == 1,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
