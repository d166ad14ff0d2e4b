"""From the metadata of a GGUF file to the settings of a config.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.language.checkpoint import Settings

# transformers' name for each architecture. A Mistral is a "llama" here.
MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gpt2": "gpt2",
    "llama": "llama",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# The starts of keys that some converters write, and that change no logit of these architectures.
_IDLE = (
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "use_parallel_residual",
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "vision.",
    "mm.",
)


class _Keys:
    """An architecture's keys. Each is taken once, so that those which are left over can be refused."""

    def __init__(self, metadata: Settings, architecture: str) -> None:
        self._metadata, self._start = metadata, f"{architecture}."
        self._left = {x: y for x, y in metadata.entries.items() if x.startswith(self._start)}

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(self._start + key, default)

    def size(self, key: str, default: int | None = None) -> int:
        self.take(key)
        return self._metadata.size(self._start + key, default)

    def number(self, key: str, default: float | None = None) -> float:
        self.take(key)
        return self._metadata.number(self._start + key, default)

    def require(self, key: str, value: object) -> None:
        self.take(key)
        self._metadata.require(**{self._start + key: value})

    def finish(self) -> None:
        """Converters write 0 for what a model does not have."""
        idle = tuple(self._start + key for key in _IDLE)
        Settings(self._left).require(**{key: 0 for key in self._left if not key.startswith(idle)})


def config_of(metadata: Settings, architecture: str, factors: Mapping[str, Array]) -> dict[str, Any]:
    """`factors` are the tensors that stretch RoPE, by their names."""
    keys = _Keys(metadata, architecture)
    config: dict[str, Any] = {name: keys.size(key) for key, name in _SIZES.items()}
    layers, width, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
    features = keys.size("attention.key_length", width // heads)
    keys.require("attention.value_length", features)
    keys.require("attention.causal", True)
    config |= {"model_type": MODEL_TYPES[architecture], "head_dim": features}
    config["num_key_value_heads"] = keys.size("attention.head_count_kv", heads)
    if architecture == "gpt2":
        config["layer_norm_epsilon"] = keys.number("attention.layer_norm_epsilon")
        config["n_inner"] = config["intermediate_size"]
    else:
        config["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon")
        config |= _rope(keys, features, config["max_position_embeddings"], factors)
    if architecture in ("gemma3", "llama", "phi3"):
        config["sliding_window"] = keys.take("attention.sliding_window") or None
    if architecture == "llama" and config["sliding_window"]:
        config["model_type"] = "mistral"
    if architecture == "smollm3":
        config["no_rope_layers"] = keys.take("attention.rope_pattern")
    if architecture == "qwen3moe":  # No key says that the shares are normalised, as they are in every such model.
        config |= {name: keys.size(key) for key, name in _EXPERTS.items()} | {"norm_topk_prob": True}
    if architecture == "gemma3":
        config["rope_local_base_freq"] = keys.number("rope.freq_base_swa", 1e4)
        config["final_logit_softcapping"] = keys.number("final_logit_softcapping", 0) or None
        # No key has this. It is the size of a head, except in the model of 27B parameters, which has 62 layers.
        config["query_pre_attn_scalar"] = width // heads if layers == 62 else features
        if isinstance(pattern := keys.take("attention.sliding_window_pattern"), list):
            config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        else:
            config["sliding_window_pattern"] = pattern
    keys.finish()
    return config


def _rope(keys: _Keys, features: int, context: int, factors: Mapping[str, Array]) -> dict[str, Any]:
    # Half a feature more, so that rounding the product down gives the count again.
    turning = keys.size("rope.dimension_count", features)
    share = 1 if turning == features else (turning + 0.5) / features
    kind, factor = keys.take("rope.scaling.type", "linear"), keys.number("rope.scale_linear", 0)
    factor = keys.number("rope.scaling.factor", factor) or 1
    scaling: dict[str, Any] = {"rope_type": "default" if kind == "none" else kind, "factor": factor}
    if kind == "linear" and factor == 1:
        scaling = {"rope_type": "default"}
    if kind == "yarn":
        scaling |= {x: keys.take(f"rope.scaling.yarn_{x}") for x in ("beta_fast", "beta_slow", "truncate")}
    if factors:
        if scaling["rope_type"] not in ("default", "longrope"):
            raise UnsupportedError(f"RoPE cannot have both the tensor {next(iter(factors))!r} and {kind!r} scaling")
        # Llama 3's scaling comes as a factor for each wave, which is LongRoPE with the same factors for all lengths.
        scaling = {"rope_type": "longrope", "attention_factor": keys.number("rope.scaling.attn_factor", 1)}
        for length in "short", "long":
            if (found := factors.get("rope_freqs.weight", factors.get(f"rope_factors_{length}.weight"))) is None:
                raise ModelError(f"the tensor 'rope_factors_{length}.weight' is missing")
            scaling[f"{length}_factor"] = found.astype(np.float32).tolist()
    keys.require("rope.scaling.attn_factor", scaling.get("attention_factor", 1))
    return {
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "partial_rotary_factor": share,
        "original_max_position_embeddings": keys.size("rope.scaling.original_context_length", context),
        "rope_scaling": scaling,
    }
