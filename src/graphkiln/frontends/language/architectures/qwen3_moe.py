"""Qwen3-MoE: Qwen3 in which a router sends each token to a few of many gated MLPs, and mixes their results."""

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.language.architectures.qwen2 import DEFAULTS
from graphkiln.frontends.language.architectures.qwen3 import normed_attention
from graphkiln.frontends.language.decoder import ACTIVATIONS, Decoder, named
from graphkiln.frontends.language.layers import gated_mlp, pre_norm_stack
from graphkiln.graph import Value
from graphkiln.ops.nn.block_formats import stacked
from graphkiln.ops.nn.block_scaled import grouped_linear


def logits(d: Decoder) -> Value:
    s = d.configure(**DEFAULTS, num_key_value_heads=4)
    experts = s.size("num_local_experts" if s.has("num_local_experts") else "num_experts", 128, least=0)
    window = s.size("sliding_window") if s.flag("use_sliding_window", False) and s.has("sliding_window") else None
    dense, step = s.items("mlp_only_layers", int, None, []), s.size("decoder_sparse_step", 1)

    def feed_forward(x: Value, layer: int) -> Value:
        if layer in dense or not experts or (layer + 1) % step:
            return gated_mlp(d, x, layer)
        return named(_mixture(d, x, f"model.layers.{layer}.mlp", experts), f"model.layers.{layer}.mlp")

    return pre_norm_stack(d, normed_attention(d, [window] * d.layers), feed_forward)


def _mixture(d: Decoder, x: Value, at: str, experts: int) -> Value:
    s, (tokens, width) = d.settings, x.shape
    if (count := s.size("num_experts_per_tok", 8)) > experts:
        raise ModelError(f"num_experts_per_tok={count} is more than the {experts} experts")
    shares, chosen = ops.sort(ops.softmax(d.linear(x, f"{at}.gate", experts, "router"), 1), 1, True, count)
    if s.flag("norm_topk_prob", False):
        shares /= ops.reduce("add", shares, [1])

    # Each choice is a row. Sorted by expert, they read each chosen expert's weights once, and no others.
    owners, order = ops.sort(ops.reshape(chosen, (tokens * count,)), 0)
    ends = ops.reduce("add", ops.cast(owners <= ops.unsqueeze(ops.iota([experts]), [1]), I64), [1], keepdims=False)

    def project(rows: Value, name: str, columns: int) -> Value:
        names = (f"{at}.experts.{expert}.{name}_proj.weight" for expert in range(experts))
        each = [d.matrix(d.read(name, columns, sym.nominal(rows.shape[1]))) for name in names]
        if not (matrices := stacked(each, whole_panels=True)):
            raise ModelError(f"the experts of {at!r} are stored in different types")
        return named(grouped_linear(rows, matrices, columns, ends, d.rounds), f"{at}.experts.{name}_proj")

    inner, rows = s.size("moe_intermediate_size", 768), ops.take(x, order / count, 0)
    # transformers 5 can also store a layer's experts as it keeps them in memory.
    d.unstack(f"{at}.experts.gate_up_proj", f"{at}.experts.{{}}.gate_proj.weight", f"{at}.experts.{{}}.up_proj.weight")
    d.unstack(f"{at}.experts.down_proj", f"{at}.experts.{{}}.down_proj.weight")
    hidden = s.choice("hidden_act", ACTIVATIONS, "silu")(project(rows, "gate", inner)) * project(rows, "up", inner)
    results = ops.take(project(hidden, "down", sym.nominal(width)), ops.sort(order, 0)[1], 0)
    weighted = ops.reshape(results, (tokens, count, width)) * ops.unsqueeze(shares, [2])
    return ops.reduce("add", weighted, [1], keepdims=False)
