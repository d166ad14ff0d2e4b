"""The standard's attention and rotary embedding."""

import math
from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.nn.attention import attend, merge_heads, split_heads
from graphkiln.ops.nn.rotary import rotate
from graphkiln.symbolic import Dim


def by_head(x: Value, heads: int) -> Value:
    """[batch, heads, sequence, features], from that or from [batch, sequence, heads * features]."""
    return x if x.rank == 4 else split_heads(x, heads)


def after_past(k: Value, v: Value, past_key: Value | None, past_value: Value | None) -> tuple[Value, Value]:
    if past_key is not None and past_value is not None:
        return ops.concat([past_key, k], 2), ops.concat([past_value, v], 2)
    if past_key is not None or past_value is not None:
        raise ModelError("`past_key` and `past_value` must be given together")
    return k, v


def per_sequence(x: Value, batch: Dim) -> Value:
    """One number for each sequence of the batch, shaped to broadcast against scores."""
    return ops.reshape(x, (batch, 1, 1, 1))


@onnx_op("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
    output_count: int,
) -> list[Value]:
    if min(left_window_size, right_window_size) < -1:
        raise ModelError(f"a window's size must be -1 or more, not {min(left_window_size, right_window_size)}")
    if nonpad_kv_seqlen is not None and past_key is not None:
        raise ModelError("`nonpad_kv_seqlen` cannot be given with `past_key`")
    queries = by_head(ops.cast(q, F64) if element_type(softmax_precision) is F64 else q, q_num_heads)
    keys, values = after_past(by_head(k, kv_num_heads), by_head(v, kv_num_heads), past_key, past_value)
    (batch, _, length, _), total = queries.shape, keys.shape[2]

    if attn_mask is not None and attn_mask.dtype.is_integer:
        attn_mask = ops.cast(attn_mask, F64)
    masks = [] if attn_mask is None else [_covering(attn_mask, total) if opset >= 24 else attn_mask]
    offset: Value | Dim = 0 if past_key is None else past_key.shape[2]
    if nonpad_kv_seqlen is not None:
        masks.append(ops.iota([total]) < (valid := per_sequence(nonpad_kv_seqlen, batch)))
        offset = valid - length
    # Causality alone leaves every query the first key.
    may_see_none = bool(masks) or left_window_size >= 0
    left, right = (None if n < 0 else n for n in (left_window_size, 0 if is_causal else right_window_size))

    result = attend(
        queries, keys, values, masks, scale, softcap, window=(left, right), offset=offset, zero_if_masked=may_see_none
    )
    y = ops.cast(result.output if q.rank == 4 else merge_heads(result.output), q.dtype)
    return [y, keys, values, *([ops.cast(result.stages[qk_matmul_output_mode], q.dtype)] if output_count > 3 else [])]


def _covering(mask: Value, keys: Dim) -> Value:
    """A mask that stops short of the last key hides those after it."""
    if not mask.rank:
        return mask
    mask = ops.require(mask, sym.at_most(mask.shape[-1], keys), f"the mask {list(mask.shape)} is over {keys} keys long")
    widths = [*[(0, 0)] * (mask.rank - 1), (0, sym.maximum(keys - mask.shape[-1], 0))]
    return ops.pad(mask, widths, fill=False if mask.dtype is BOOL else -math.inf)


@onnx_op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = by_head(x, num_heads)
    cos, sin = (table if position_ids is None else ops.take(table, position_ids, 0) for table in (cos_cache, sin_cache))
    turning = rotary_embedding_dim or heads.shape[3]
    problem = f"the table {list(cos_cache.shape)} must have one angle for each two of {turning} features"
    heads = ops.require(heads, sym.equal(2 * sym.product(cos.shape[-1:]), turning), problem)
    turned = rotate(heads, cos, sin, bool(interleaved))
    return turned if x.rank == 4 else merge_heads(turned)
