"""Folders that are damaged or inconsistent, or that ask for what we do not have."""

import json
import shutil
import subprocess
import sys

import pytest
from tiny_language_models import edit_config, save_model

import graphkiln as gk

REFUSED = {
    "llama": [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported"),
        ({"model_type": None}, "architecture None"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "xielu"}, "hidden_act='xielu'"),
        ({"rope_scaling": {"type": "proportional"}}, "rope_type='proportional'"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "'factor' cannot be 0"),
        ({"rope_parameters": {"full_attention": {}}}, "section 'full_attention'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attention_bias": True}, r"q_proj\.bias' is missing"),
        ({"num_hidden_layers": 1}, r"no use for the tensor 'model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"'model\.layers\.2\.input_layernorm\.weight' is missing"),
        ({"num_hidden_layers": 10**7}, "10,000,000 layers"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"hidden_size": "64"}, "'hidden_size' must be a whole number"),
        ({"hidden_size": 10**12}, "'hidden_size' must be a whole number from 1"),
        ({"hidden_size": 64.5}, "not 64.5"),
        ({"intermediate_size": 95}, r"\[95, 64\], but it has \[96, 64\]"),
        ({"vocab_size": 400}, r"\[400, 64\], but it has \[384, 64\]"),
        ({"rms_norm_eps": float("nan")}, "'rms_norm_eps' cannot be nan"),
    ],
    "qwen2": [
        ({"layer_types": ["full_attention"]}, "must have 2 entries"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ({"sliding_window": None}, "'sliding_window' is missing"),
    ],
    "gemma3_text": [
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
    "phi3": [({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "must have 8 entries")],
    "gpt2": [({"add_cross_attention": True}, "add_cross_attention"), ({"n_head": 5}, "5 heads")],
    "qwen3_moe": [({"num_experts_per_tok": 7}, "more than the 6"), ({"num_local_experts": 10**7}, "10000000, 64")],
}


@pytest.mark.parametrize("architecture", REFUSED)
def test_a_setting_that_is_wrong_or_cannot_be_followed_is_named(tmp_path, architecture):
    save_model(tmp_path, architecture)
    config = (tmp_path / "config.json").read_text()
    for changes, words in REFUSED[architecture]:
        edit_config(tmp_path, **changes)
        with pytest.raises(gk.KilnError, match=words):
            gk.compile_language_model(tmp_path)
        (tmp_path / "config.json").write_text(config)


def test_a_damaged_file_is_named(tmp_path):
    save_model(whole := tmp_path / "whole", shard_bytes=200_000)
    first, second, *_ = sorted(path.name for path in whole.glob("*.safetensors"))
    escaping = json.dumps({"weight_map": {"x": f"../whole/{first}"}}).encode()
    for name, data, words in [
        ("config.json", None, r"has no config\.json"),
        ("config.json", b"{", "is not JSON"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("tokenizer.json", b"", r"tokenizer\.json is not JSON"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id"),
        ("model.safetensors.index.json", None, "Pickled weights are never loaded"),
        ("model.safetensors.index.json", escaping, "lacks the shard"),
        (first, None, f"lacks the shard '{first}'"),
        (first, b"", "damaged"),
        (first, (whole / first).read_bytes()[:-1], "damaged"),
        (first, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (first, (whole / second).read_bytes(), "is in two shards"),
    ]:
        folder = shutil.copytree(whole, tmp_path / "damaged", dirs_exist_ok=True)
        (folder / name).unlink() if data is None else (folder / name).write_bytes(data)
        with pytest.raises(gk.KilnError, match=words):
            gk.compile_language_model(folder)
    with pytest.raises(gk.KilnError, match="give the model's folder"):
        gk.compile_language_model(whole / first)


@pytest.mark.slow
def test_compiling_needs_no_pytorch(tmp_path):
    save_model(tmp_path)
    program = "import sys, graphkiln as gk; gk.compile_language_model(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
