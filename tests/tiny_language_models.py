"""Tiny language models with seeded random weights, saved as the Hugging Face hub has them."""

import json
from functools import cache
from pathlib import Path

import numpy as np

import graphkiln as gk

VOCABULARY = 384
IDS = np.random.default_rng(0).integers(3, VOCABULARY, 70).tolist()
# Their ids are 0, 1 and 2. The last ends an answer.
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "The sky is blue because the air scatters short waves of light more than long ones. At sunset the light crosses "
    "more air, and what is left of it is red. The user asks, and the assistant answers: it's 12345 times as far!\n\n"
    "Größe, café, naïve, 日本語のテキスト and 🙂 take several bytes each.\n    def main():\n        return 2024\n"
)
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_GATED = {**_SMALL, "num_key_value_heads": 2, "intermediate_size": 96}
# By transformers' `model_type`.
CONFIGS = {
    "llama": _GATED,
    "mistral": {**_GATED, "sliding_window": 20},
    "smollm3": {**_GATED, "no_rope_layer_interval": 2},
    "qwen2": {**_GATED, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {**_GATED, "head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {**_GATED, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2},
    "gemma3_text": {**_GATED, "head_dim": 32, "sliding_window": 20, "sliding_window_pattern": 2},
    "phi3": {**_GATED, "original_max_position_embeddings": 256},
    "gpt2": _SMALL,
}


@cache
def tokenizer_json():
    """Byte-level BPE, as GPT-2 has it, with exactly `VOCABULARY` tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return tokenizer.to_str()


def save_tokenizer(folder):
    Path(folder, "tokenizer.json").write_text(tokenizer_json(), "utf-8")
    words = {"bos_token": SPECIAL_TOKENS[0], "eos_token": SPECIAL_TOKENS[2], "chat_template": TEMPLATE}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(words))


def randomise(model, seed=0):
    """transformers' own first weights are so small that a wrong angle or window would hardly change the logits."""
    import torch

    generator = np.random.default_rng(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = generator.standard_normal(tuple(weight.shape))
            if weight.ndim > 1:
                weight.copy_(torch.tensor(noise * 1.5 / np.sqrt(weight.shape[-1])))
            else:  # Gains stay about where they were, at 1 or 0.
                weight.add_(torch.tensor(noise * (0.3 if name.endswith("bias") else 0.2)))
    return model.eval()


def save_model(folder, architecture="llama", *, seed=0, dtype="float32", shard_bytes=1 << 30, **settings):
    """Write a model and its tokenizer. Give it as transformers runs it in float32, with the weights as stored."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(architecture, **(ids | CONFIGS[architecture] | settings))
    plainly = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = randomise(transformers.AutoModelForCausalLM.from_config(config, **plainly), seed)
    for kind in getattr(torch, dtype), torch.float32:
        for weight in model.parameters():  # not `to`, which would round RoPE's frequencies too
            weight.data = weight.data.to(kind)
        if kind is getattr(torch, dtype):
            model.save_pretrained(folder, max_shard_size=shard_bytes)
    save_tokenizer(folder)
    return model


def reference_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([[int(x) for x in ids]]), use_cache=False).logits[0].numpy()


def assert_close(found, expected, tolerance=1e-4):
    assert np.abs(found - expected).max() <= tolerance * np.abs(expected).max()


def logits_of(folder, weights="f32", ids=IDS):
    with gk.Generator(gk.compile_language_model(folder, weights), threads=1) as generator:
        return generator.logits(ids)


def edit_config(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({x: y for x, y in config.items() if x not in dropped} | changes))
