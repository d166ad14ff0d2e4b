"""Time speech to text in graphkiln and in faster-whisper, and compare the words of both with transformers'.

    pip install '.[llm,bench]' faster-whisper
    python benchmarks/transcribe.py [--model openai/whisper-base] [--threads 2] AUDIO ...

All three get the same samples and language, decode greedily with timestamps, and give no window the text of the one
before it. The engines take turns, and each time is the least of its rounds. It includes the spectrogram.
"""

import argparse
import difflib
import os
import re
import tempfile
import time
from collections.abc import Callable

import numpy as np
import transformers
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

import graphkiln as gk
from graphkiln.generation.audio import read_audio

# graphkiln's `weights`, and faster-whisper's `compute_type`. The default computes exactly what "f32" does.
PRECISIONS = {"f32": "float32", "default": "float32", "int8": "int8"}
Transcribe = Callable[[np.ndarray], str]


def reference(name: str, language: str) -> Transcribe:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained(name)

    def transcribe(samples: np.ndarray) -> str:
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
        features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
        ids = model.generate(features, language=language, return_timestamps=True)
        return processor.decode(ids[0], skip_special_tokens=True)

    return transcribe


def engines(name: str, converted: str, weights: str, language: str, threads: int) -> list[Transcribe]:
    ours = gk.Transcriber(gk.compile_language_model(name, None if weights == "default" else weights), threads)
    theirs = WhisperModel(converted, "cpu", compute_type=PRECISIONS[weights], cpu_threads=threads)
    greedy = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
    return [
        lambda samples: "".join(x.text for x in ours.transcribe(samples, language=language)),
        lambda samples: "".join(x.text for x in theirs.transcribe(samples, language=language, **greedy)[0]),
    ]


def differing_words(text: str, expected: str) -> int:
    edits = difflib.SequenceMatcher(None, *(re.findall(r"\w+", x.lower()) for x in (text, expected)), autojunk=False)
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits.get_opcodes() if kind != "equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", nargs="+")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--language", default="en")
    parser.add_argument("--weights", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    given = parser.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    recordings = [read_audio(path) for path in given.audio]
    expected = list(map(reference(given.model, given.language), recordings))
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(given.model, copy_files=["tokenizer.json"]).convert(folder, force=True)
        print("| Audio | Weights | graphkiln | faster-whisper | Ratio | Words unlike transformers' |")
        print("|---|---|---|---|---|---|")
        for weights in given.weights:
            pair = engines(given.model, folder, weights, given.language, given.threads)
            for path, samples, wanted in zip(given.audio, recordings, expected):
                times, texts = [np.inf, np.inf], ["", ""]
                for number in [0, 1] * given.rounds:
                    time.sleep(0.3)  # until the other's threads have stopped spinning
                    start = clock()
                    texts[number] = pair[number](samples)
                    times[number] = min(times[number], clock() - start)
                words = " and ".join(str(differing_words(text, wanted)) for text in texts)
                cells = (
                    f"{os.path.basename(path)}, {len(samples) / 16000:.0f} s",
                    weights,
                    *(f"{x:.2f} s" for x in times),
                )
                print(
                    f"| {' | '.join(cells)} | {times[1] / times[0]:.2f} | {words} of {len(wanted.split())} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
