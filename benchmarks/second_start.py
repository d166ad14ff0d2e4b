"""The time from the import to the first result, in a new process, of graphkiln.ort from its cache and of ONNX Runtime.

    python benchmarks/second_start.py [--rounds N] FOLDER ...

Each folder has model.onnx and inputs.npz, as those of make_zoo.py do. The figures are medians, in milliseconds.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

PROGRAM = """
import sys, time, importlib
import numpy as np
feed = dict(np.load(sys.argv[2] + "/inputs.npz"))
start = time.perf_counter()
engine = importlib.import_module(sys.argv[1])
engine.set_default_logger_severity(4)
engine.InferenceSession(sys.argv[2] + "/model.onnx").run(None, feed)
print(1e3 * (time.perf_counter() - start))
"""
ENGINES = ("graphkiln.ort", "onnxruntime")


def start(engine: str, folder: Path, cache: str) -> float:
    settings = {**os.environ, "GRAPHKILN_CACHE": cache, "ORT_DISABLE_TELEMETRY": "1"}
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM, engine, folder], env=settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print("| Model | First start | Later starts | ONNX Runtime | Ratio |")
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as cache:
            first = start(ENGINES[0], folder, cache)
            rounds = [[start(engine, folder, cache) for engine in ENGINES] for _ in range(arguments.rounds)]
        ours, theirs = map(median, zip(*rounds))
        print(f"| {folder.name} | {first:,.0f} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
