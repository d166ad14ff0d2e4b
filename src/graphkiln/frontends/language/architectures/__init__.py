"""One file for each architecture, with a function `logits(decoder)`. The table is by transformers' `model_type`."""

from collections.abc import Callable

from graphkiln.frontends.language.architectures import gemma3, gpt2, llama, phi3, qwen2, qwen3, qwen3_moe
from graphkiln.frontends.language.decoder import Decoder
from graphkiln.graph import Value

ARCHITECTURES: dict[str, Callable[[Decoder], Value]] = {
    "gemma3": gemma3.multimodal,
    "gemma3_text": gemma3.logits,
    "gpt2": gpt2.logits,
    "llama": llama.logits,
    "ministral": llama.mistral,
    "mistral": llama.mistral,
    "phi3": phi3.logits,
    "qwen2": qwen2.logits,
    "qwen3": qwen3.logits,
    "qwen3_moe": qwen3_moe.logits,
    "smollm3": llama.smollm3,
}
