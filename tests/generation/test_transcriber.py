"""A tiny random Whisper, beside transformers."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from tiny_language_models import tokenizer_json
from tiny_speech_models import IDS, save_whisper, sound
from tokenizers import Tokenizer

import graphkiln as gk

FIRST_TIME = IDS["notimestamps"] + 1
TOKENIZER = Tokenizer.from_str(tokenizer_json())


def features(model, samples):
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=1)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 16000 else {}
    return extractor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features


def expected_segments(model, samples, **options):
    """Those that have text, without the timestamp that opens a segment which the window then cuts short."""
    found = model.generate(features(model, samples), return_timestamps=True, return_segments=True, **options)
    segments = []
    for segment in found["segments"][0]:
        ids = segment["tokens"].tolist()
        ids = ids[:-1] if len(ids) > 2 and min(ids[-2:]) >= FIRST_TIME else ids
        if (text := TOKENIZER.decode([x for x in ids if x < IDS["end"]])).strip():
            times = (pytest.approx(min(float(segment[x]), len(samples) / 16000)) for x in ("start", "end"))
            segments.append((*times, text, tuple(ids)))
    return segments


def listed(transcription):
    return [(x.start, x.end, x.text, x.ids) for x in transcription]


def opened(folder, weights=None, **settings):
    model = save_whisper(folder, **settings)
    return model, gk.Transcriber(gk.compile_language_model(folder, weights))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("whisper")


@pytest.fixture(scope="module")
def pair(folder):
    return opened(folder)


@pytest.mark.parametrize("seconds", [0.3, 0.02, 0.77, 1])
def test_short_audio_gives_the_tokens_of_transformers(pair, seconds):
    (model, transcriber), samples = pair, sound(seconds, seed=round(100 * seconds))
    (segment,) = found = transcriber.transcribe(samples, timestamps=False, language="de")
    assert list(segment.ids) == model.generate(features(model, samples), language="de")[0].tolist()
    assert (segment.start, found.duration, found.language, found.text) == (0, seconds, "de", segment.text)


@pytest.mark.parametrize(
    ("seconds", "options"),
    [(3.456, {}), (1, {"language": "French"}), (1.011, {}), (2, {"language": "es", "task": "translate"})],
)
def test_windows_and_timestamps_are_those_of_transformers(pair, seconds, options):
    (model, transcriber), samples = pair, sound(seconds) * np.geomspace(1, 1e-2, round(16000 * seconds), dtype="f4")
    expected = expected_segments(model, samples, **options)
    assert listed(transcriber.transcribe(samples, guards=False, **options)) == expected != []
    if seconds > 1:
        assert listed(transcriber.transcribe(samples, guards=False, timestamps=False, **options)) == expected


def test_a_prompt_goes_before_every_window(pair):
    (model, transcriber), samples = pair, sound(2)
    prompt = torch.tensor([IDS["startofprev"], *TOKENIZER.encode(" the sky").ids])
    found = listed(transcriber.transcribe(samples, prompt="the sky", guards=False))
    assert found == expected_segments(model, samples, prompt_ids=prompt)
    assert found != listed(transcriber.transcribe(samples, guards=False))


def test_the_language_is_detected_as_transformers_does(pair):
    model, transcriber = pair
    recordings = [sound(1, seed=seed) * 10.0**-seed for seed in range(4)] + [np.zeros(16000, np.float32)]
    found = [IDS[transcriber.transcribe(samples).language] for samples in recordings]
    assert found == [int(model.detect_language(features(model, samples))) for samples in recordings]
    assert len(set(found)) > 1


def test_recordings_may_take_turns_and_threads_may_share_a_transcriber(pair):
    transcriber, recordings = pair[1], [sound(2.5, seed=seed) for seed in range(3)]
    alone = [list(transcriber.transcribe(samples)) for samples in recordings]
    assert alone[0] != alone[1]
    assert list(zip(*map(transcriber.transcribe, recordings))) == list(zip(*alone))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda samples: list(transcriber.transcribe(samples)), recordings)) == alone


def test_silence_has_no_words(pair):
    transcriber, silence = pair[1], np.zeros(32000, np.float32)
    assert [list(transcriber.transcribe(silence[:n])) for n in (0, 1, 8000, 32000)] == [[]] * 4
    assert list(transcriber.transcribe(silence, guards=False))
    late = transcriber.transcribe(np.concatenate([silence, silence[:1000], sound(1)]))
    assert next(late).start >= 2


def favour(token):
    """Make one token far the likeliest, whatever is heard."""

    def change(model):
        model.proj_out.weight[token] = 1
        model.model.decoder.layer_norm.weight.copy_(torch.ones(48))
        model.model.decoder.layer_norm.bias.copy_(torch.ones(48))

    return change


@pytest.mark.slow
def test_a_window_in_which_the_model_hears_no_speech_is_left_out(tmp_path):
    _, transcriber = opened(tmp_path, change=favour(IDS["nospeech"]))
    assert list(transcriber.transcribe(sound(2), guards=False))
    assert list(transcriber.transcribe(sound(2))) == []


@pytest.mark.slow
def test_a_loop_is_cut_to_one_round(tmp_path):
    _, transcriber = opened(tmp_path, change=favour(101), max_target_positions=200)
    assert next(transcriber.transcribe(sound(1), timestamps=False, guards=False)).ids == (101,) * 196
    assert next(transcriber.transcribe(sound(1), timestamps=False)).ids == (101,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "language"),
    [
        ({"num_mel_bins": 128, "tie_word_embeddings": False, "rules": {"language": "german"}}, "de"),
        ({"rules": {"forced_decoder_ids": [[1, IDS["fr"]], [2, IDS["translate"]]]}}, "fr"),
    ],
)
def test_a_folders_own_settings_are_followed(tmp_path, settings, language):
    model, transcriber = opened(tmp_path, **settings)
    found = transcriber.transcribe(sound(2), guards=False)
    assert (found.language, listed(found)) == (language, expected_segments(model, sound(2)))


@pytest.mark.slow
def test_a_model_of_english_alone(tmp_path):
    model = save_whisper(tmp_path, rules={"is_multilingual": False, "forced_decoder_ids": None})
    del model.generation_config.lang_to_id, model.generation_config.task_to_id
    model.generation_config.save_pretrained(tmp_path)
    with gk.Transcriber(gk.compile_language_model(tmp_path)) as transcriber:
        assert listed(transcriber.transcribe(sound(2), language="en")) == expected_segments(model, sound(2))
        for wrong in ({"language": "de"}, {"task": "translate"}):
            with pytest.raises(gk.OptionError, match="this model"):
                transcriber.transcribe(sound(1), **wrong)


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "slack"), [("int8", 0.15), ("bf16", 0.1), ("int4", 1.5)])
def test_rounded_weights_choose_tokens_that_transformers_finds_nearly_best(pair, folder, weights, slack):
    model, start = pair[0], [IDS[name] for name in ("start", "en", "transcribe", "notimestamps")]
    with gk.Transcriber(gk.compile_language_model(folder, weights)) as transcriber:
        ids = list(next(transcriber.transcribe(sound(1), language="en", timestamps=False)).ids)
    with torch.no_grad():
        logits = model(features(model, sound(1)), decoder_input_ids=torch.tensor([start + ids])).logits[0, 4:-1]
    logits[:, model.generation_config.suppress_tokens] = -torch.inf
    assert len(ids) > 10 and (logits.max(1).values - logits[range(len(ids) - 1), ids[1:]]).max() < slack


@pytest.mark.slow
def test_float16_values_that_were_saved_as_float32_take_half_the_room(tmp_path):
    model = save_whisper(tmp_path, change=lambda model: model.half().float())
    default, wide = (gk.compile_language_model(tmp_path, weights) for weights in (None, "f32"))
    matrices = [x for name, x in model.named_parameters() if x.ndim == 2 and "positions" not in name]
    assert wide.memory.weight_bytes - default.memory.weight_bytes >= 2 * sum(x.numel() for x in matrices)
    assert listed(gk.Transcriber(default).transcribe(sound(2), guards=False)) == expected_segments(model, sound(2))


@pytest.mark.slow
def test_a_saved_model_needs_no_compiler(pair, folder, tmp_path):
    gk.compile_language_model(folder).save(tmp_path / "tiny.kiln")
    np.save(tmp_path / "sound.npy", sound(1))
    program = (
        "import sys, json, numpy, graphkiln as gk; t = gk.Transcriber(gk.load('tiny.kiln'))\n"
        "print(json.dumps([x.text for x in t.transcribe(numpy.load('sound.npy'))]))\n"
        "assert not {'llvmlite', 'torch', 'onnx', 'graphkiln.ops'} & sys.modules.keys()"
    )
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(output) == [x.text for x in pair[1].transcribe(sound(1))]


def test_wrong_options_are_named(pair, folder):
    for options, problem in [
        ({"language": "germen"}, "language 'germen'.*german"),
        ({"language": 3}, "language 3"),
        ({"task": "translat"}, "task=.*translate"),
        ({"prompt": b"sky"}, "prompt="),
        ({"prompt": "\ud800"}, "prompt="),
        ({"prompt": "sky " * 50}, "a prompt may have 19 tokens"),
        ({"prompt": "<|start|>"}, "none of them special"),
        ({"langauge": "de"}, "language"),
    ]:
        with pytest.raises(gk.KilnError, match=problem):
            pair[1].transcribe(sound(0.1), **options)
    with pytest.raises(gk.OptionError, match="needs a Whisper model"):
        gk.Transcriber(str(folder))


@pytest.mark.slow
def test_a_closed_transcriber_says_so(pair, folder):
    with gk.Transcriber(model := gk.compile_language_model(folder)) as transcriber:
        unread = transcriber.transcribe(sound(1))
    for use in (lambda: next(unread), lambda: transcriber.transcribe(sound(1))):
        with pytest.raises(gk.RunError, match="this transcriber is closed"):
            use()
    with pytest.raises(gk.OptionError, match="Transcriber"):
        gk.Generator(model)


@pytest.mark.parametrize(
    ("file", "changes", "problem"),
    [
        ("preprocessor_config.json", {"hop_length": 80}, "hop_length=80"),
        ("config.json", {"scale_embedding": True}, "scale_embedding"),
        ("config.json", {"decoder_attention_heads": 5}, "heads"),
        ("config.json", {"d_model": 96}, "conv1.weight"),
        ("generation_config.json", {"no_timestamps_token_id": None}, "no_timestamps_token_id"),
        ("generation_config.json", {"num_beams": 4}, "num_beams"),
        ("generation_config.json", {"language": "klingon"}, "klingon"),
        ("generation_config.json", {"suppress_tokens": [9999]}, "suppress_tokens"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(pair, folder, tmp_path, file, changes, problem):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    with pytest.raises((gk.ModelError, gk.UnsupportedError), match=problem):
        gk.compile_language_model(tmp_path)
