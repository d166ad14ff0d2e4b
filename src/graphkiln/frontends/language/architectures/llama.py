"""Llama, which Mistral and SmolLM are too: grouped attention with RoPE, a gated MLP, and an RMS norm before each."""

from graphkiln.frontends.language.decoder import ACTIVATIONS, Decoder
from graphkiln.frontends.language.rope import angles, rope_settings
from graphkiln.graph import Value
from graphkiln.ops.nn.paged_attention import PagedAttention


def logits(d: Decoder) -> Value:
    s = d.settings
    s.require(rope_interleaved=False)
    width, heads, epsilon = s.size("hidden_size"), s.size("num_attention_heads"), s.number("rms_norm_eps", 1e-6)
    shared, features = s.size("num_key_value_heads", heads), s.size("head_dim", width // heads)
    d.layers, d.context = s.size("num_hidden_layers"), s.size("max_position_embeddings", 2048)
    window = s.size("sliding_window") if s.entries["model_type"] == "mistral" and s.has("sliding_window") else None
    activation, rope = s.choice("hidden_act", ACTIVATIONS, "silu"), angles(d, rope_settings(s), features)

    x = d.embed("model.embed_tokens", width)
    for layer in range(d.layers):
        at = f"model.layers.{layer}"
        h = d.rms_norm(x, f"{at}.input_layernorm", epsilon)
        widths = {f"{at}.self_attn.{name}_proj": n * features for name, n in zip("qkv", (heads, shared, shared))}
        q, k, v = (d.heads(y, features) for y in d.linears(h, widths))
        h = d.attention(d.rotated(q, rope), d.rotated(k, rope), v, PagedAttention(layer, features**-0.5, window))
        x += d.linear(h, f"{at}.self_attn.o_proj", width)

        h = d.rms_norm(x, f"{at}.post_attention_layernorm", epsilon)
        h = activation(d.linear(h, f"{at}.mlp.gate_proj")) * d.linear(h, f"{at}.mlp.up_proj")
        x += d.linear(h, f"{at}.mlp.down_proj", width)
    x = d.rms_norm(d.wanted(x), "model.norm", epsilon)
    return d.logits(x, "lm_head", "model.embed_tokens" if s.flag("tie_word_embeddings", False) else None)
