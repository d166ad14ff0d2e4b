"""GGUF files of the tiny language models, written as llama.cpp's converter writes them."""

import json
import re

import gguf
import numpy as np
from tiny_language_models import SPECIAL_TOKENS, TEMPLATE, tokenizer_json

Kind = gguf.GGMLQuantizationType
ARCHITECTURES = {"gemma3_text": "gemma3", "qwen3_moe": "qwen3moe", "mistral": "llama"}


def bpe_metadata():
    model = json.loads(tokenizer_json())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def convert(model):
    """The architecture, the metadata and the tensors of a transformers model."""
    c = model.config
    architecture, heads = ARCHITECTURES.get(c.model_type, c.model_type), c.num_attention_heads
    features = getattr(c, "head_dim", None) or c.hidden_size // heads
    keys = {
        "block_count": c.num_hidden_layers,
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "feed_forward_length": getattr(c, "intermediate_size", 4 * c.hidden_size),
        "attention.head_count": heads,
    }
    if architecture == "gpt2":
        keys["attention.layer_norm_epsilon"] = c.layer_norm_epsilon
    else:
        keys["attention.layer_norm_rms_epsilon"], keys["attention.head_count_kv"] = (
            c.rms_norm_eps,
            c.num_key_value_heads,
        )
        keys["attention.key_length"] = keys["attention.value_length"] = features
        keys["rope.freq_base"] = float(c.rope_parameters.get("full_attention", c.rope_parameters)["rope_theta"])
    if architecture == "qwen3moe":
        keys |= {"expert_count": c.num_experts, "expert_used_count": c.num_experts_per_tok}
        keys["expert_feed_forward_length"] = c.moe_intermediate_size

    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors = gguf.get_tensor_name_map(numbers[architecture], c.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if architecture in ("llama", "smollm3") and re.search(r"[qk]_proj", name):
            weight = weight.reshape(-1, 2, features // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            weight = weight + 1
        if architecture == "gpt2" and ".h." in name:
            weight = weight.T
        parts = {name: weight}
        if ".experts." in name:
            stem, _, last = name.rpartition(".")
            words = last.split("_")[:-1]
            parts = {f"{stem}.{x}_proj.weight": y for x, y in zip(words, np.split(weight, len(words), 1))}
        tensors |= {names.get_name(x, (".weight", ".bias")): np.ascontiguousarray(y) for x, y in parts.items()}
    return architecture, {f"{architecture}.{key}": value for key, value in keys.items()} | bpe_metadata(), tensors


def write(path, architecture, metadata, tensors, **options):
    """A tensor is an array of floats, or a pair of its bytes and its kind. Keys whose value is None are left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
