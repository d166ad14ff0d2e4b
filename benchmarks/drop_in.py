"""Published libraries that use ONNX Runtime, run on it and on `graphkiln.ort.install()`, each in a new process.

    pip install rapidocr-onnxruntime==1.4.4 magika==1.0.3 silero-vad==6.3 openwakeword==0.4.0 piper-tts==1.8.0
    python benchmarks/drop_in.py [--silero FILE ...] [PROGRAM ...]

For each it prints how far the results differ, and the seconds that the whole program takes on ONNX Runtime, on
graphkiln with an empty cache, and on graphkiln again. Piper speaks the audio for the others, with its noise off.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np

SENTENCES = "Hey Jarvis. The kiln is hot, and the pots are nearly done. Alexa."


def piper(audio: np.ndarray, extra: list[str]) -> list[object]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    paths = [hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json")]
    chunks = PiperVoice.load(*paths).synthesize(SENTENCES, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return [chunk.audio_float_array for chunk in chunks]


def rapidocr(audio: np.ndarray, extra: list[str]) -> list[object]:
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    reader, found = RapidOCR(), []
    for size, turn in [((640, 480), 0), ((900, 300), 180)]:
        page = Image.new("RGB", size, "white")
        ImageDraw.Draw(page).text((30, 30), "Invoice 114\nTotal due: 481.20\nThank you", "black", font_size=48)
        found += [x for box, text, score in reader(np.asarray(page.rotate(turn)))[0] for x in (box, text, score)]
    return found


def magika(audio: np.ndarray, extra: list[str]) -> list[object]:
    from magika import Magika

    paths = sorted(path for path in Path(np.__file__).parent.glob("*/*") if path.is_file() and path.suffix != ".pyc")
    return [x for result in Magika().identify_paths(paths[::4]) for x in (str(result.output.label), result.score)]


def silero(audio: np.ndarray, extra: list[str]) -> list[object]:
    import torch
    from silero_vad import SileroVADSequence, get_speech_timestamps
    from silero_vad.utils_vad import OnnxWrapper

    found, sound = [], torch.from_numpy(audio)
    for path in [*sorted(str(x) for x in files("silero_vad.data").iterdir() if x.name.endswith(".onnx")), *extra]:
        if "sequence" in path:
            found.append(SileroVADSequence(path).audio_forward(audio))
        elif "half" in path:  # It has no input for the rate, which the package's own wrapper always gives.
            session, state = OnnxWrapper(path).session, np.zeros((2, 1, 128), np.float32)
            for start in range(0, len(audio) - 576, 512):
                speech, state = session.run(None, {"input": audio[None, start : start + 576], "state": state})
                found.append(speech)
        else:
            model = OnnxWrapper(path)
            found += [model.audio_forward(sound.repeat(2, 1), rate).numpy() for rate in model.sample_rates]
            found.append(str(get_speech_timestamps(sound, model)))
    return found


def openwakeword(audio: np.ndarray, extra: list[str]) -> list[object]:
    from openwakeword import Model

    np.random.seed(0)
    scores = Model(vad_threshold=0.3).predict_clip((audio * 32767).astype(np.int16))
    return [[frame[name] for frame in scores] for name in sorted(scores[0])]


PROGRAMS = {program.__name__: program for program in (piper, rapidocr, magika, silero, openwakeword)}


def difference(ours: list[object], theirs: list[object]) -> float:
    """The largest. Texts must be the same."""

    def between(a: object, b: object) -> float:
        if isinstance(a, str) or np.shape(a) != np.shape(b):
            return 0 if isinstance(a, str) and a == b else np.inf
        return float(np.max(np.abs(np.subtract(a, b)), initial=0))

    return max(map(between, ours, theirs)) if len(ours) == len(theirs) else np.inf


def in_new_process(name: str, engine: str, folder: Path, extra: list[str]) -> tuple[list[object], float]:
    settings = {**os.environ, "GRAPHKILN_CACHE": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    start, command = time.perf_counter(), [sys.executable, __file__, name, "--child", engine, str(folder)]
    subprocess.run([*command, "--silero", *extra], env=settings, check=True)
    return pickle.loads((folder / "results").read_bytes()), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--silero", nargs="*", default=[], help="further models, from other releases of silero-vad")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        engine, folder = arguments.child[0], Path(arguments.child[1])
        if engine == "graphkiln":
            import graphkiln.ort

            graphkiln.ort.install()
        results = PROGRAMS[arguments.programs[0]](np.load(folder / "audio.npy"), arguments.silero)
        (folder / "results").write_bytes(pickle.dumps(results))
        return
    with tempfile.TemporaryDirectory() as temporary:
        np.save((folder := Path(temporary)) / "audio.npy", np.zeros(0))
        speech = np.concatenate([np.pad(x, 11025) for x in in_new_process("piper", "ort", folder, [])[0]])
        times = np.arange(0, len(speech), 22050 / 16000)
        np.save(folder / "audio.npy", np.interp(times, np.arange(len(speech)), speech).astype(np.float32))
        print("| Program | Results | Largest difference | ONNX Runtime | First run | Later runs |")
        for name in arguments.programs:
            runs = [in_new_process(name, engine, folder, arguments.silero) for engine in ("ort", *["graphkiln"] * 2)]
            error = max(difference(results, runs[0][0]) for results, _ in runs[1:])
            seconds = " | ".join(f"{seconds:.2f} s" for _, seconds in runs)
            print(f"| {name} | {len(runs[0][0])} | {error:.0e} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()
