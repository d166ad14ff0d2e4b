"""A GGUF file as a `Checkpoint`, with what llama.cpp's converter did to the tensors and their names undone."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphkiln.base.dtypes import BF16, F16, F32, Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.format.language import Sampling
from graphkiln.frontends.language.checkpoint import Checkpoint, Settings, Stored
from graphkiln.frontends.language.gguf.blocks import KINDS, repack
from graphkiln.frontends.language.gguf.container import read_parts
from graphkiln.frontends.language.gguf.settings import MODEL_TYPES, config_of
from graphkiln.frontends.language.gguf.tokenizer import read_vocabulary
from graphkiln.frontends.language.hub_folder import sampling_of
from graphkiln.runtime.platform.memory import drop_pages

_FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
# transformers' name for each of GGUF's. "blk" stands for a layer, and "{}" for the number of an expert.
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_NAMES = {
    "phi3": _LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma3": _LLAMA
    | {"ffn_norm": "pre_feedforward_layernorm", "post_attention_norm": "post_attention_layernorm"}
    | {"post_ffw_norm": "post_feedforward_layernorm"},
    "gpt2": {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
        "blk": "transformer.h",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def read_gguf(paths: Sequence[str]) -> Checkpoint:
    metadata, stored = read_parts(paths)
    if (
        not isinstance(architecture := metadata.entries.get("general.architecture"), str)
        or architecture not in MODEL_TYPES
    ):
        raise UnsupportedError(
            f"the architecture {architecture!r:.80} is not supported. In GGUF, these are: {', '.join(MODEL_TYPES)}."
        )
    metadata.require(**{"general.type": "model"})
    for name, tensor in stored.items():
        if (kind := tensor.tensor_type.name) not in (known := _FLOATS | KINDS):
            raise UnsupportedError(
                f"the tensor {name!r} is {kind}, which is not supported. These are: {', '.join(known)}."
            )
        if not tensor.n_elements or (kind in KINDS and len(tensor.shape) < 2):
            raise ModelError(f"the tensor {name!r} cannot be {kind} of the shape {tensor.shape[::-1].tolist()}")
    stretching = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
    factors = {name: _floats(stored.pop(name)) for name in stretching if name in stored}
    config = config_of(metadata, architecture, factors) | {
        "tie_word_embeddings": "output.weight" not in stored,
        "attention_bias": "blk.0.attn_q.bias" in stored,
        "mlp_bias": "blk.0.ffn_up.bias" in stored,
    }
    vocabulary, template = read_vocabulary(metadata, architecture), metadata.entries.get("tokenizer.chat_template")
    return Checkpoint(
        Settings(config),
        dict(pair for tensor in stored.values() for pair in _renamed(tensor, architecture, config)),
        vocabulary.tokenizer,
        vocabulary.end_ids,
        _sampling(metadata),
        template if isinstance(template, str) else None,
        vocabulary.special_tokens,
        any(tensor.tensor_type.name in KINDS for tensor in stored.values()),
    )


def _sampling(metadata: Settings) -> Sampling:
    """The converter copies these from generation_config.json, but not `do_sample`."""
    given = {
        key.removeprefix("general.sampling."): float(f"{x:.6g}") if isinstance(x, float) else x
        for key, x in metadata.entries.items()
        if key.startswith("general.sampling.")
    }
    rules = {name: given[key] for key, name in _SAMPLING.items() if key in given}
    rules |= {"top_k": 0} if rules.get("top_k") == -1 else {}
    return sampling_of(
        Settings({**given, **rules, "do_sample": bool(rules), "repetition_penalty": given.get("penalty_repeat")})
    )


def _floats(tensor: Any) -> Array:
    if tensor.tensor_type.name not in _FLOATS:
        raise ModelError(f"the tensor {tensor.name!r} cannot be {tensor.tensor_type.name}")
    return np.asarray(tensor.data).view(_FLOATS[tensor.tensor_type.name].numpy)


def _renamed(tensor: Any, architecture: str, config: dict[str, Any]) -> Iterator[tuple[str, Callable[[], Stored]]]:
    """A name that we do not know stays as it is, for the importer to refuse."""
    names, kind = _NAMES.get(architecture, _LLAMA), tensor.tensor_type.name
    name = ".".join(names.get(word, word) for word in tensor.name.split("."))
    data = np.asarray(tensor.data) if kind in KINDS else _floats(tensor)

    def read(data: Array) -> Stored:
        if architecture in ("llama", "smollm3") and re.search(r"\.attn_[qk]\.", tensor.name):
            data = _in_halves(data, config["head_dim"])
        if kind in KINDS:
            if data.ndim != 2:
                raise ModelError(f"{tensor.shape[::-1].tolist()} is not the shape of a matrix")
            return repack(kind, data, int(tensor.shape[0]))
        if architecture == "gemma3" and name.endswith("norm.weight"):
            return data.astype(np.float32) - 1
        return data.T if architecture == "gpt2" and tensor.name.startswith("blk.") else data

    if "{}" not in name:
        yield name, partial(read, data)
    elif data.ndim == 3 and len(data) == config.get("num_experts") and len(data) < 1 << 16:
        yield from ((name.replace("{}", str(expert)), partial(read, own)) for expert, own in enumerate(data))
    else:
        raise ModelError(f"the tensor {tensor.name!r} does not have a matrix for each expert")


def _in_halves(rows: Array, features: int) -> Array:
    """In these files RoPE turns neighbouring rows of a head, and in transformers one row from each half."""
    if features % 2 or len(rows) % features:
        raise ModelError(f"its {len(rows)} rows are not heads of {features} features")
    result = rows[np.arange(len(rows)).reshape(-1, features // 2, 2).swapaxes(1, 2).ravel()]
    drop_pages(rows)
    return result
