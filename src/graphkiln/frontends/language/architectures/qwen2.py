"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and perhaps a window in the later layers."""

from functools import partial

from graphkiln.frontends.language.decoder import Decoder
from graphkiln.frontends.language.layers import gated_mlp, head_size, pre_norm_stack, self_attention, windows
from graphkiln.frontends.language.rope import angles, rope_settings
from graphkiln.graph import Value

DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096}


def logits(d: Decoder) -> Value:
    s = d.configure(**DEFAULTS, num_key_value_heads=32, attention_bias=True)
    rope, window = angles(d, rope_settings(s), head_size(s)), later_windows(d)
    return pre_norm_stack(d, lambda x, layer: self_attention(d, x, layer, rope, window[layer]), partial(gated_mlp, d))


def later_windows(d: Decoder) -> list[int | None]:
    s = d.settings
    return windows(d, lambda n: s.flag("use_sliding_window", False) and n >= s.size("max_window_layers", 28, least=0))
