"""GPT-2: learned positions, and a layer norm before each layer's attention and its MLP."""

from functools import partial

from graphkiln import ops
from graphkiln.base.errors import ModelError
from graphkiln.frontends.language.decoder import ACTIVATIONS, Decoder
from graphkiln.graph import Value
from graphkiln.ops.nn.paged_attention import PagedAttention

# Each of these settings has two names.
_ALIASES = {
    "hidden_size": ("n_embd", 768),
    "max_position_embeddings": ("n_positions", 1024),
    "num_attention_heads": ("n_head", 12),
    "num_hidden_layers": ("n_layer", 12),
}


def logits(d: Decoder) -> Value:
    sizes = {name: d.settings.size(*alias) for name, alias in _ALIASES.items()}
    s = d.configure("transformer", **sizes, tie_word_embeddings=True)
    s.require(add_cross_attention=False)
    width, heads = s.size("hidden_size"), s.size("num_attention_heads")
    if width % heads:
        raise ModelError(f"{heads} heads cannot share a width of {width}")
    scale = (width // heads) ** -0.5 if s.flag("scale_attn_weights", True) else 1.0
    activation = s.choice("activation_function", ACTIVATIONS, "gelu_new")
    norm = partial(d.layer_norm, epsilon=s.number("layer_norm_epsilon", 1e-5))

    def linear(x: Value, name: str, columns: int) -> Value:
        d.transpose(f"{name}.weight")  # transformers' Conv1D has a row for each input
        return d.linear(x, name, columns)

    tied_to = d.tie("lm_head", "transformer.wte")
    x = d.embed("transformer.wte", width) + d.embed("transformer.wpe", width, d.positions, d.context)
    for layer in range(d.layers):
        at, damping = f"transformer.h.{layer}", layer + 1 if s.flag("scale_attn_by_inverse_layer_idx", False) else 1
        h = linear(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn", 3 * width)
        q, k, v = (d.heads(y, width // heads) for y in ops.split(h, 1, [width] * 3))
        x += linear(d.attention(q, k, v, PagedAttention(layer, scale / damping)), f"{at}.attn.c_proj", width)
        h = linear(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc", s.size("n_inner", 4 * width))
        x += linear(activation(h), f"{at}.mlp.c_proj", width)
    return d.logits(norm(d.wanted(x), "transformer.ln_f"), "lm_head", tied_to)
