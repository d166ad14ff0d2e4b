"""Phi-3, and Phi-4 too: Llama with its projections joined, LongRoPE, and perhaps a window."""

from graphkiln import ops
from graphkiln.frontends.language.checkpoint import Settings
from graphkiln.frontends.language.decoder import ACTIVATIONS, Decoder
from graphkiln.frontends.language.layers import head_size, pre_norm_stack, qkv_widths
from graphkiln.frontends.language.rope import angles, rope_settings
from graphkiln.graph import Value
from graphkiln.ops.nn.paged_attention import PagedAttention


def logits(d: Decoder) -> Value:
    s = d.configure(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    width, inner, features, widths = s.size("hidden_size"), s.size("intermediate_size"), head_size(s), qkv_widths(s)
    window, stretch = s.size("sliding_window") if s.has("sliding_window") else None, rope_settings(s)
    if stretch.entries["rope_type"] in ("su", "yarn"):  # what the first checkpoints called it
        stretch = Settings({**stretch.entries, "rope_type": "longrope"})
    rope = angles(d, stretch, features, may_be_partial=True)

    def attend(x: Value, layer: int) -> Value:
        at = f"model.layers.{layer}.self_attn"
        q, k, v = (d.heads(y, features) for y in ops.split(d.linear(x, f"{at}.qkv_proj", sum(widths)), 1, widths))
        y = d.attention(d.rotated(q, rope), d.rotated(k, rope), v, PagedAttention(layer, features**-0.5, window))
        return d.linear(y, f"{at}.o_proj", width)

    def feed_forward(x: Value, layer: int) -> Value:
        at = f"model.layers.{layer}.mlp"
        gate, up = ops.split(d.linear(x, f"{at}.gate_up_proj", 2 * inner), 1, [inner, inner])
        return d.linear(s.choice("hidden_act", ACTIVATIONS, "silu")(gate) * up, f"{at}.down_proj", width)

    return pre_norm_stack(d, attend, feed_forward)
