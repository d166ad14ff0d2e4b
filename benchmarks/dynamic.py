"""Compile models once, with their sizes left symbolic, and compare them with ONNX Runtime at several sizes.

    python benchmarks/dynamic.py FOLDER ...            each inputs*.npz of each folder
    python benchmarks/dynamic.py --sentences FOLDER    the zoo's minilm, from 1 x 1 to 8 x 64 and 1 x 511

It fails if an error is above its limit. The engines take turns in one process, and ONNX Runtime's threads get time
to stop spinning before graphkiln's turn. Errors are against ONNX Runtime with its optimiser off, as in compare.py.
Kokoro's phase is ill-conditioned, so its spectra are compared, and the error is a multiple of how far ONNX Runtime's
own spectra move when the voice changes by a few roundings.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from compare import error

import graphkiln as gk

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Feed = dict[str, np.ndarray]
SENTENCES = [(1, 1), (1, 7), (1, 16), (1, 32), (2, 50), (1, 128), (4, 33), (8, 16), (8, 64), (1, 511)]
ROUNDS, ROUND_SECONDS, SPIN_SECONDS = 9, 0.05, 0.07


def sentence_feeds() -> Iterator[Feed]:
    for shape in SENTENCES:
        ids, mask = np.random.default_rng(shape).integers(1000, 20000, shape), np.ones(shape, np.int64)
        mask[:, shape[1] - shape[1] // 8 :] = 0
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def latency(call: Callable[[Feed], object], feed: Feed) -> float:
    time.sleep(SPIN_SECONDS)
    call(feed)
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while not times or time.perf_counter() < deadline:
        began = time.perf_counter()
        call(feed)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def spectral_error(ours: np.ndarray, reference: Any, feed: Feed) -> float:
    def spectrum(sound: np.ndarray) -> np.ndarray:
        """Averaged over time, since a duration that rounds the other way changes the length."""
        frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 1024)[::256]
        return np.log((np.abs(np.fft.rfft(frames * np.hanning(1024))) ** 2).mean(0))

    feeds = (feed | {"style": feed["style"] * np.float32(1 + n * 1e-5)} for n in range(8))
    theirs = np.stack([spectrum(reference.run(None, each)[0]) for each in feeds])
    centre = theirs.mean(0)
    return float(np.linalg.norm(spectrum(ours) - centre) / np.linalg.norm(theirs - centre, axis=1).max())


def compare(folder: Path, sentences: bool, threads: int) -> bool:
    import onnxruntime as ort

    sessions = []
    for level in (ort.GraphOptimizationLevel.ORT_DISABLE_ALL, ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.graph_optimization_level = threads, 3, level
        sessions.append(ort.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"]))
    reference, peer = sessions
    began, dims = time.perf_counter(), {"batch_size": (1, 8), "sequence_length": (1, 512)} if sentences else {}
    executor = gk.Executor(gk.compile(folder / "model.onnx", dims=dims, cache=False), threads)
    print(f"{folder.name}: compiled in {time.perf_counter() - began:.1f} s", flush=True)
    limit, errors, gains = 1e-4 if sentences else 0.1 if "int8" in folder.name else 2e-3, [], []
    limit = 2 if (by_spectra := "kokoro" in folder.name) else limit
    for feed in sentence_feeds() if sentences else (dict(np.load(path)) for path in sorted(folder.glob("inputs*.npz"))):
        outputs = list(executor.run(feed).values())
        errors.append(
            spectral_error(outputs[0], reference, feed) if by_spectra else error(outputs, reference.run(None, feed))
        )
        rounds = [(latency(executor.run, feed), latency(lambda f: peer.run(None, f), feed)) for _ in range(ROUNDS)]
        gains.append(statistics.median(theirs / ours for ours, theirs in rounds))
        shapes = f"{next(iter(feed.values())).shape} -> {outputs[0].shape}"
        ms = 1e3 * statistics.median(ours for ours, _ in rounds)
        print(f"  {shapes:42} {ms:9.3f} ms  error {errors[-1]:.0e}  speed-up {gains[-1]:.2f}", flush=True)
    print(f"  geometric mean {statistics.geometric_mean(gains):.2f}, largest error {max(errors):.0e} (limit {limit:g})")
    return max(errors) <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--sentences", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if failed := [folder.name for folder in args.folders if not compare(folder, args.sentences, args.threads)]:
        raise SystemExit(f"above the limit: {', '.join(failed)}")


if __name__ == "__main__":
    main()
