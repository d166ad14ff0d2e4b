"""The parts that Llama's descendants share, under transformers' names for their settings and weights."""

from collections.abc import Callable
from typing import TypeAlias

from graphkiln.base.errors import ModelError
from graphkiln.frontends.language.checkpoint import Settings
from graphkiln.frontends.language.decoder import ACTIVATIONS, Angles, Decoder
from graphkiln.graph import Value
from graphkiln.ops.nn.paged_attention import PagedAttention

# Half of a layer. It takes the normalised rows and the layer's number, and gives what is to be added to the rows.
Sublayer: TypeAlias = Callable[[Value, int], Value]
TABLE, HEAD = "model.embed_tokens", "lm_head"
_SLIDES = {"full_attention": False, "sliding_attention": True}


def pre_norm_stack(d: Decoder, attend: Sublayer, feed_forward: Sublayer) -> Value:
    """From the tokens to their logits, with an RMS norm before each half of each layer."""
    epsilon, tied_to = d.settings.number("rms_norm_eps"), d.tie(HEAD, TABLE)
    x = d.embed(TABLE, d.settings.size("hidden_size"))
    for layer in range(d.layers):
        x += attend(d.rms_norm(x, f"model.layers.{layer}.input_layernorm", epsilon), layer)
        x += feed_forward(d.rms_norm(x, f"model.layers.{layer}.post_attention_layernorm", epsilon), layer)
    return d.logits(d.rms_norm(d.wanted(x), "model.norm", epsilon), HEAD, tied_to)


def head_size(s: Settings) -> int:
    return s.size("head_dim", s.size("hidden_size") // s.size("num_attention_heads"))


def qkv_widths(s: Settings) -> list[int]:
    heads = s.size("num_attention_heads")
    if heads % (shared := s.size("num_key_value_heads", heads)):
        raise ModelError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={shared}")
    return [count * head_size(s) for count in (heads, shared, shared)]


def windows(d: Decoder, slides: Callable[[int], bool]) -> list[int | None]:
    """For each layer. `slides` says which have one, unless the settings list the layers' types."""
    s = d.settings
    if s.has("layer_types"):
        kinds = s.items("layer_types", str, d.layers)
        sliding = [Settings({"layer_types": kind}).choice("layer_types", _SLIDES) for kind in kinds]
    else:
        sliding = [s.has("sliding_window") and slides(layer) for layer in range(d.layers)]
    return [s.size("sliding_window") if each else None for each in sliding]


def self_attention(
    d: Decoder,
    x: Value,
    layer: int,
    rope: Angles | None,
    window: int | None = None,
    norm: Callable[[Value, str], Value] | None = None,
    scale: float | None = None,
) -> Value:
    """Grouped-query attention. `norm` is for each head of the queries and the keys, before RoPE."""
    s, at = d.settings, f"model.layers.{layer}.self_attn"
    _check_bias(d, f"{at}.q_proj", "attention_bias")
    projections = d.linears(x, {f"{at}.{name}_proj": width for name, width in zip("qkv", qkv_widths(s))})
    q, k, v = (d.heads(y, head_size(s)) for y in projections)
    if norm:
        q, k = norm(q, f"{at}.q_norm"), norm(k, f"{at}.k_norm")
    if rope:
        q, k = d.rotated(q, rope), d.rotated(k, rope)
    y = d.attention(q, k, v, PagedAttention(layer, scale or head_size(s) ** -0.5, window))
    return d.linear(y, f"{at}.o_proj", s.size("hidden_size"))


def gated_mlp(d: Decoder, x: Value, layer: int, activation: str = "hidden_act") -> Value:
    """`activation` is the name of the setting that chooses it."""
    s, at = d.settings, f"model.layers.{layer}.mlp"
    _check_bias(d, f"{at}.up_proj", "mlp_bias")
    gate, up = (d.linear(x, f"{at}.{name}_proj", s.size("intermediate_size")) for name in ("gate", "up"))
    return d.linear(s.choice(activation, ACTIVATIONS, "silu")(gate) * up, f"{at}.down_proj", s.size("hidden_size"))


def _check_bias(d: Decoder, name: str, setting: str) -> None:
    if d.has(f"{name}.weight") and d.has(f"{name}.bias") != (wanted := d.settings.flag(setting, False)):
        raise ModelError(f"{setting} is {wanted}, but the tensor '{name}.bias' is {'missing' if wanted else 'there'}")
