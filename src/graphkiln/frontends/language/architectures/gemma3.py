"""Gemma 3: a norm both before and after each half of a layer, and five layers with a window for each one without."""

import re
from functools import partial

from graphkiln import ops
from graphkiln.frontends.language.checkpoint import Settings
from graphkiln.frontends.language.decoder import Decoder, named
from graphkiln.frontends.language.layers import HEAD, TABLE, gated_mlp, head_size, self_attention, windows
from graphkiln.frontends.language.rope import angles, rope_settings
from graphkiln.graph import Value

# Its multimodal checkpoints leave out every setting that has its default.
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def logits(d: Decoder) -> Value:
    s = d.configure(**_DEFAULTS)
    s.require(use_bidirectional_attention=False, attn_logit_softcapping=None)
    width, scale = s.size("hidden_size"), s.positive("query_pre_attn_scalar", 256) ** -0.5
    norm = partial(d.rms_norm, epsilon=s.number("rms_norm_eps", 1e-6), plus_one=True)
    window = windows(d, lambda layer: (layer + 1) % s.size("sliding_window_pattern", 6) > 0)
    far, near = (angles(d, each, head_size(s)) for each in _ropes(s))

    tied_to = d.tie(HEAD, TABLE)
    x = d.embed(TABLE, width) * width**0.5
    for layer in range(d.layers):
        at, rope = f"model.layers.{layer}", near if window[layer] else far
        h = self_attention(d, norm(x, f"{at}.input_layernorm"), layer, rope, window[layer], norm, scale)
        x += norm(h, f"{at}.post_attention_layernorm")
        h = gated_mlp(d, norm(x, f"{at}.pre_feedforward_layernorm"), layer, "hidden_activation")
        x += norm(h, f"{at}.post_feedforward_layernorm")
    x = d.logits(norm(d.wanted(x), "model.norm"), HEAD, tied_to)
    if s.has("final_logit_softcapping"):
        cap = s.positive("final_logit_softcapping")
        x = named(ops.tanh(x / cap) * cap, "softcap")
    return x


def multimodal(d: Decoder) -> Value:
    """The text model alone. As in transformers, its logits then have no cap."""
    outer = {"tie_word_embeddings": d.settings.flag("tie_word_embeddings", True), "final_logit_softcapping": None}
    d.settings = Settings({**d.settings.section("text_config").entries, **outer})
    d.unread = {
        re.sub(r"^language_model\.|(?<=^model\.)language_model\.(model\.)?", "", name): tensor
        for name, tensor in d.unread.items()
        if not re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name)
    }
    return logits(d)


def _ropes(s: Settings) -> tuple[Settings, Settings]:
    """Those of the layers without a window, and of those with one, which `rope_scaling` does not stretch."""
    both = s.section("rope_parameters")
    far = {**both.section("full_attention").entries, **s.section("rope_scaling").entries}
    near = {"rope_theta": s.number("rope_local_base_freq", 1e4), **both.section("sliding_attention").entries}
    return rope_settings(s, Settings(far)), rope_settings(s, Settings(near))
