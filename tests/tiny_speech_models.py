"""A tiny Whisper with seeded random weights and a window of one second, saved as the Hugging Face hub has it."""

from pathlib import Path

import numpy as np
from tiny_language_models import VOCABULARY, randomise, tokenizer_json

LANGUAGES = ("en", "de", "fr", "es")
_SPECIAL = ("end", "start", *LANGUAGES, "translate", "transcribe", "lm", "startofprev", "nospeech", "notimestamps")
IDS = {name: VOCABULARY + number for number, name in enumerate(_SPECIAL)}
_POSITIONS = 50
_SIZES = {
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 3,
    "encoder_ffn_dim": 80,
    "decoder_ffn_dim": 64,
    "max_source_positions": _POSITIONS,
    "max_target_positions": 40,
    "vocab_size": VOCABULARY + len(_SPECIAL) + _POSITIONS + 1,
}


def save_whisper(folder, *, rules=None, change=None, **settings):
    """Give it as transformers runs it. `rules` go into its generation config, and `change` may edit its weights."""
    import torch
    import transformers
    from tokenizers import Tokenizer

    transformers.logging.disable_progress_bar()
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["end"])
    ids["decoder_start_token_id"] = IDS["start"]
    config = transformers.WhisperConfig(**(_SIZES | ids | {"begin_suppress_tokens": None} | settings))
    model = randomise(transformers.WhisperForConditionalGeneration(config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Otherwise the words would hardly depend on the sound, or on their position.
            weight *= 0.1 if "conv" in name else 4 if "decoder.embed_positions" in name or "_attn.q" in name else 1
        # As in the real model, a timestamp then seldom wins unless the rules for timestamps apply.
        model.proj_out.weight[IDS["notimestamps"] + 1 :] *= 0.5
        if change:
            change(model)
    model.generation_config = transformers.GenerationConfig(
        **ids,
        **{
            "max_length": config.max_target_positions,
            "is_multilingual": True,
            "lang_to_id": {f"<|{code}|>": IDS[code] for code in LANGUAGES},
            "task_to_id": {task: IDS[task] for task in ("translate", "transcribe")},
            "no_timestamps_token_id": IDS["notimestamps"],
            "prev_sot_token_id": IDS["startofprev"],
            "max_initial_timestamp_index": 5,
            "suppress_tokens": [*range(0, VOCABULARY, 3), *range(IDS["start"], IDS["notimestamps"])],
            "begin_suppress_tokens": [*range(1, VOCABULARY, 3), IDS["end"]],
            "forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]],
        }
        | (rules or {}),
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=1).save_pretrained(folder)
    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _SPECIAL])
    Path(folder, "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    return model


def sound(seconds, rate=16000, seed=0):
    """Tones below 4 kHz that swell and fade. It is the same sound at every rate."""
    random, times = np.random.default_rng(seed), np.arange(round(seconds * rate))[:, None] / rate
    hertz, pulse, phase = random.uniform(80, 4000, 40), random.uniform(0.5, 6, 40), random.uniform(0, 6, 40)
    tones = np.sin(2 * np.pi * hertz * times) * np.sin(pulse * times + phase) ** 8
    return (tones.sum(1) / 20).astype(np.float32)
