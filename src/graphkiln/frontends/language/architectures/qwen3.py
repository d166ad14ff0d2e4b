"""Qwen3: Qwen2 without its biases, and with an RMS norm on each head of the queries and keys."""

from collections.abc import Sequence
from functools import partial

from graphkiln.frontends.language.architectures.qwen2 import DEFAULTS, later_windows
from graphkiln.frontends.language.decoder import Decoder
from graphkiln.frontends.language.layers import Sublayer, gated_mlp, head_size, pre_norm_stack, self_attention
from graphkiln.frontends.language.rope import angles, rope_settings
from graphkiln.graph import Value


def logits(d: Decoder) -> Value:
    d.configure(**DEFAULTS, num_key_value_heads=32, head_dim=128)
    return pre_norm_stack(d, normed_attention(d, later_windows(d)), partial(gated_mlp, d))


def normed_attention(d: Decoder, window: Sequence[int | None]) -> Sublayer:
    s = d.settings
    rope, norm = angles(d, rope_settings(s), head_size(s)), partial(d.rms_norm, epsilon=s.number("rms_norm_eps"))
    return lambda x, layer: self_attention(d, x, layer, rope, window[layer], norm)
