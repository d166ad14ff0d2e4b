"""The rules for decoding speech, from the files of a Whisper folder."""

from typing import Any

from graphkiln.base.errors import ModelError, UnsupportedError, within
from graphkiln.format.speech import FRAME, HOP, RATE, STRIDE, SpeechModel, language_code
from graphkiln.frontends.language.checkpoint import Checkpoint, Settings
from graphkiln.frontends.language.source import read_json


def read_speech_settings(folder: str, checkpoint: Checkpoint) -> SpeechModel:
    config = checkpoint.settings
    window, vocabulary = STRIDE * config.size("max_source_positions", 1500), config.size("vocab_size")
    with within("preprocessor_config.json"):
        features = Settings(read_json(folder, "preprocessor_config.json"))
        features.require(sampling_rate=RATE, hop_length=HOP, n_fft=FRAME, dither=0, padding_value=0)
        features.require(feature_size=config.size("num_mel_bins", 80), chunk_length=window * HOP / RATE)
    given = read_json(folder, "generation_config.json")

    def token(name: str, value: Any) -> int:
        if type(value) is not int or not 0 <= value < vocabulary:
            raise ModelError(f"the setting {name!r} has {value!r:.80} in the place of a token")
        return value

    def listed(name: str) -> list[Any]:
        if not isinstance(items := given.get(name) or [], list):
            raise ModelError(f"the setting {name!r} must be a list, not {items!r:.80}")
        return items

    with within("generation_config.json"):
        rules = Settings(given)
        rules.require(do_sample=False, repetition_penalty=1, condition_on_prev_tokens=False)
        if others := [rule for rule in checkpoint.sampling.unsupported if "suppress_tokens=" not in rule]:
            raise UnsupportedError(f"the setting {others[0]} is not supported")
        start, end, no_timestamps = (
            token(name, rules.size(name, least=0))
            for name in ("decoder_start_token_id", "eos_token_id", "no_timestamps_token_id")
        )
        if not end < no_timestamps < vocabulary - 1:
            raise ModelError("the vocabulary must have the text, then the special tokens, and then the timestamps")
        languages, tasks = (
            {key.strip("<|>"): token(name, value) for key, value in rules.section(name).entries.items()}
            for name in ("lang_to_id", "task_to_id")
        )
        # The older way to name a language and a task, which counts only if neither is named outright.
        forced = [] if rules.has("language") or rules.has("task") else listed("forced_decoder_ids")
        forced = [pair[-1] for pair in forced if isinstance(pair, list) and pair]
        language, task = (next((x for x in names if names[x] in forced), None) for names in (languages, tasks))
        language, task = given.get("language") or language, given.get("task") or task or "transcribe"
        language = language_code(str(language)) if language else None if languages else "en"
        if language not in (None, *(languages or ["en"])) or task not in [*(tasks or ["transcribe"])]:
            raise ModelError(f"the model has no tokens for its own language and task, {language!r} and {task!r:.80}")
        return SpeechModel(
            window,
            config.size("max_target_positions", 448),
            start,
            end,
            no_timestamps,
            tuple(languages.items()),
            tuple(tasks.items()),
            language,
            task,
            tuple(token("suppress_tokens", x) for x in listed("suppress_tokens")),
            tuple(token("begin_suppress_tokens", x) for x in listed("begin_suppress_tokens")),
            rules.size("max_initial_timestamp_index", vocabulary, least=0),
        )
