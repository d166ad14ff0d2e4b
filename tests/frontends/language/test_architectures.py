"""Each architecture against transformers, on tiny random models."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_language_models import (
    CONFIGS,
    IDS,
    VOCABULARY,
    assert_close,
    edit_config,
    logits_of,
    randomise,
    reference_logits,
    save_model,
)

import graphkiln as gk

ORIGINAL = {"original_max_position_embeddings": 40}
FACTORS = {"short_factor": [1 + n / 9 for n in range(6)], "long_factor": [1.5 + n for n in range(6)]}
LONGROPE = {"rope_parameters": {"rope_type": "longrope", **FACTORS}, "partial_rotary_factor": 0.75, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
# No width is a multiple of 16.
ODD = {"hidden_size": 40, "intermediate_size": 50, "vocab_size": VOCABULARY + 3}


def greedy(model, prompt, count):
    """Each token from a whole pass, so that no cache of transformers' plays a part."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(reference_logits(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


def ids_of(generator, prompt, count):
    return [token.id for token in generator.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


CASES = [
    *((architecture, {}) for architecture in sorted(CONFIGS)),
    ("gemma3_text", {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9, "attention_bias": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "hidden_act": "gelu"}),
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "dtype": "bfloat16", "shard_bytes": 50_000}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "dtype": "float16", **ODD}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 500.0}}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 17}),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}, "max_position_embeddings": 40}),
    (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    ("phi3", {"sliding_window": 33, **LONGROPE}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False, "n_inner": 72}),
    ("qwen3_moe", {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 20, "num_experts_per_tok": 6}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 21, **ODD}),
    ("qwen3_moe", {"norm_topk_prob": True}),
]


@pytest.mark.parametrize(("architecture", "settings"), CASES)
def test_logits_and_greedy_text_are_those_of_transformers(tmp_path, architecture, settings):
    model = save_model(tmp_path, architecture, **json.loads(json.dumps(settings)))
    with gk.Generator(gk.compile_language_model(tmp_path, "f32"), threads=1) as generator:
        for length in 40, 70:
            assert_close(generator.logits(IDS[:length]), reference_logits(model, IDS[:length]))
        assert ids_of(generator, IDS[:35], 12) == greedy(model, IDS[:35], 12)


@pytest.mark.slow
def test_longrope_keeps_the_pages_of_short_and_long_sequences_apart(tmp_path):
    model = save_model(tmp_path, "phi3", **json.loads(json.dumps(LONGROPE)))
    with gk.Generator(gk.compile_language_model(tmp_path, "f32"), threads=1) as generator:
        prompts = IDS[:33], IDS[:60], IDS[:34], IDS[:39]
        expected = [greedy(model, prompt, 5) for prompt in prompts]
        assert [ids_of(generator, prompt, 5) for prompt in prompts] == expected
        together = [generator.generate(prompt, max_tokens=5, ignore_eos=True) for prompt in prompts]
        assert [[token.id for token in each] for each in together] == expected


GEMMA_4 = {"rope_theta": 3000, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
OLDER = [
    ("llama", {"rope_theta": 300, "rope_scaling": LLAMA3}),
    ("llama", {"rope_scaling": None}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 16}),
    (
        "qwen2",
        {"use_sliding_window": False, "rope_scaling": {"type": "yarn", "factor": 2.0, "beta_fast": 4, **ORIGINAL}},
    ),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 0}),
    ("smollm3", {}),
    ("gemma3_text", {**GEMMA_4, "sliding_window_pattern": 2}),
    ("phi3", {"rope_scaling": {"type": "su", **FACTORS}, "partial_rotary_factor": 0.75, **ORIGINAL}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "settings"), OLDER)
def test_configs_of_transformers_4_and_their_defaults(tmp_path, architecture, settings):
    save_model(tmp_path, architecture)
    left_out = "rope_parameters", "layer_types", "no_rope_layers", "rms_norm_eps", "hidden_act", "tie_word_embeddings"
    edit_config(tmp_path, *left_out, **settings, **({"tie_word_embeddings": True} if architecture == "qwen3" else {}))
    assert_close(logits_of(tmp_path), reference_logits(load(tmp_path), IDS))


@pytest.mark.slow
def test_mistral_has_a_window_unless_it_is_null(tmp_path):
    save_model(tmp_path, "mistral", num_hidden_layers=1, max_position_embeddings=5000)
    edit_config(tmp_path, "sliding_window")
    ids = (IDS * 70)[:4400]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits_of(tmp_path, ids=ids), reference_logits(model, ids), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_model_of_a_multimodal_gemma(tmp_path, original_format):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {**CONFIGS["gemma3_text"], "vocab_size": VOCABULARY, "final_logit_softcapping": 3.0}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    model = randomise(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert_close(logits_of(tmp_path), reference_logits(model, IDS))


def _bare(tensors):
    return {x.removeprefix("transformer."): y for x, y in tensors.items()} | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("gpt2", _bare),
        ("qwen3", lambda t: {x.removeprefix("model."): y for x, y in t.items()}),
        ("qwen3", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}),
        ("qwen3", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].flip(0)}),
        ("qwen3", lambda t: {x.replace("model.embed_tokens", "lm_head"): y for x, y in t.items()}),
    ],
)
def test_other_names_for_the_tensors(tmp_path, architecture, change):
    save_model(tmp_path, architecture)
    edit_tensors(tmp_path, change)
    assert_close(logits_of(tmp_path), reference_logits(load(tmp_path), IDS))


@pytest.mark.slow
def test_experts_that_are_stored_as_one_tensor(tmp_path):
    model = save_model(tmp_path, "qwen3_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_close(logits_of(tmp_path), reference_logits(model, IDS))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt2", "phi3", "qwen2", "qwen3_moe"])
@pytest.mark.parametrize(("weights", "tolerance"), [("int8", 0.03), ("int4", 0.4)])
def test_quantised_weights_of_any_width(tmp_path, architecture, weights, tolerance):
    """A token's logits also have the same bits alone as among others, whichever experts those choose."""
    model = save_model(tmp_path, architecture, **ODD, moe_intermediate_size=21, num_hidden_layers=1)
    with gk.Generator(gk.compile_language_model(tmp_path, weights), threads=2) as generator:
        found, expected = generator.logits(IDS), reference_logits(model, IDS)
        assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < tolerance
        for length in 1, 2, 5, 19:
            np.testing.assert_array_equal(generator.logits(IDS[:length]), found[:length])
