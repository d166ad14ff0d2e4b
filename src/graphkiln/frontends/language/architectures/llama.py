"""Llama, which SmolLM and SmolLM2 are too: grouped attention with RoPE, a gated MLP, and an RMS norm before each."""

from functools import partial

from graphkiln.frontends.language.decoder import Decoder
from graphkiln.frontends.language.layers import gated_mlp, head_size, pre_norm_stack, self_attention, windows
from graphkiln.frontends.language.rope import angles, rope_settings
from graphkiln.graph import Value


def logits(d: Decoder) -> Value:
    s = d.configure(max_position_embeddings=2048, rms_norm_eps=1e-6)
    s.require(rope_interleaved=False)
    rope = angles(d, rope_settings(s), head_size(s))
    return pre_norm_stack(d, lambda x, layer: self_attention(d, x, layer, rope), partial(gated_mlp, d))


def mistral(d: Decoder) -> Value:
    """Llama with a sliding window."""
    s = d.configure(max_position_embeddings=131072, rms_norm_eps=1e-6, num_key_value_heads=8, sliding_window=4096)
    rope, window = angles(d, rope_settings(s), head_size(s)), windows(d, lambda layer: True)
    return pre_norm_stack(d, lambda x, layer: self_attention(d, x, layer, rope, window[layer]), partial(gated_mlp, d))


def smollm3(d: Decoder) -> Value:
    """Llama with no RoPE in some layers."""
    s = d.configure(
        max_position_embeddings=32768,
        rms_norm_eps=1e-6,
        num_key_value_heads=4,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    # Despite its name, the list has 1 for a layer with RoPE.
    usual = [(layer + 1) % s.size("no_rope_layer_interval", 4) for layer in range(d.layers)]
    turns, rope = s.items("no_rope_layers", int, d.layers, usual), angles(d, rope_settings(s), head_size(s))
    window = windows(d, lambda layer: s.flag("use_sliding_window", False) and not turns[layer])

    def attend(x: Value, layer: int) -> Value:
        return self_attention(d, x, layer, rope if turns[layer] else None, window[layer])

    return pre_norm_stack(d, attend, partial(gated_mlp, d))
