"""Time models as ExportedPrograms against their ONNX files, both through graphkiln.

    python benchmarks/exported.py [--zoo DIR] [--threads 2] [NAME ...]

Needs the `bench` dependencies, and the folders that make_zoo.py builds. The two forms take turns in one
process, so drift in the machine's speed reaches both alike.

    ms      median over the rounds of each round's median latency
    ratio   the ExportedProgram's time over the ONNX file's: the median of each round's ratio
    error   largest difference between the two, over the largest value
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from compare import ROUND_SECONDS, ROUNDS, Feed, error
from make_zoo import DEFAULT_OUT, FirstOutput

import graphkiln as gk

MODELS = {
    "resnet50": lambda: tf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
    "bert_base": lambda: tf.AutoModel.from_pretrained("google-bert/bert-base-uncased"),
}


def export(name: str, feed: Feed) -> torch.export.ExportedProgram:
    module = FirstOutput(MODELS[name](), list(feed)).eval()
    return torch.export.export(module, tuple(map(torch.from_numpy, feed.values())))


def one_round(executor: gk.Executor, feed: Feed) -> float:
    executor.run(feed)
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while not times or time.perf_counter() < deadline:
        began = time.perf_counter()
        executor.run(feed)
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def measure(folder: Path, threads: int, rounds: int) -> str:
    feed = dict(np.load(folder / "inputs.npz"))
    models = gk.compile(export(folder.name, feed)), gk.compile(folder / "model.onnx")
    turns = [(gk.Executor(m, threads), dict(zip((port.name for port in m.inputs), feed.values()))) for m in models]
    gap = error(*(list(executor.run(arrays).values()) for executor, arrays in turns))
    ours, theirs = np.array([[one_round(*turn) for turn in turns[:: (-1) ** i]][:: (-1) ** i] for i in range(rounds)]).T
    return (
        f"exported {np.median(ours):8.3f} ms  onnx {np.median(theirs):8.3f} ms  "
        f"ratio {np.median(ours / theirs):.3f}  error {gap:.0e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--zoo", type=Path, default=DEFAULT_OUT)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}: choose from {', '.join(MODELS)}")
    for name in args.names or MODELS:
        print(f"{name:10} {measure(args.zoo / name, args.threads, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
