"""What a service feels: growth of memory, processor time while idle, and the cost of a call.

    python benchmarks/serving.py FOLDER [FIGURE ...]    FOLDER is the zoo's minilm

Models are compiled here, and each figure is taken in a fresh process that only loads them.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import graphkiln as gk

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Feed = dict[str, np.ndarray]
THREADS, ROUNDS, CALLS, IDLE_SECONDS = 2, 21, 2000, 0.2
BATCH, LENGTH = 8, 128
SMALL = {
    "add": "(float[8] x, float[8] z) => (float[8] y) { y = Add(x, z) }",
    "dense": "(float[n, 256] x) => (float[n, 256] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }",
}


def prepare(minilm: Path, folder: Path) -> None:
    import onnx

    for name, text in SMALL.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {name} {text}')
        if name == "dense":
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(256, dtype=np.float32), "w"))
        onnx.save(model, folder / f"{name}.onnx")
        gk.compile(model).save(folder / f"{name}.kiln")
    (folder / "minilm.onnx").symlink_to((minilm / "model.onnx").resolve())
    gk.compile(minilm / "model.onnx").save(folder / "minilm.kiln")


def ours(name: str) -> Callable[[Feed], object]:
    return gk.Executor(gk.load(f"{name}.kiln"), THREADS).run


def theirs(name: str) -> Callable[[Feed], object]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return partial(ort.InferenceSession(f"{name}.onnx", options, providers=["CPUExecutionProvider"]).run, None)


def sentences(batch: int, length: int) -> Feed:
    ids = np.random.default_rng(0).integers(1000, 20000, (BATCH, LENGTH))[:batch, :length].copy()
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def resident_mib() -> float:
    gc.collect()
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("Rss:")) / 1024


def growth(call: Callable[[], object], warm_up: int, calls: int) -> str:
    """By quarters, so that a cache that fills can be told from a leak."""
    for _ in range(warm_up):
        call()
    start, marks = resident_mib(), []
    for _ in range(4):
        for _ in range(calls // 4):
            call()
        marks.append(f"{resident_mib() - start:+.2f}")
    return f"{start:.1f} MiB resident, then {', '.join(marks)} MiB by each quarter of {calls:,}"


def mixed(share: float) -> str:
    """The warm-up has the largest size, which sets the arena's, and reads every word's embedding that is used."""
    run, random = ours("minilm"), np.random.default_rng(0)
    run(sentences(BATCH, LENGTH))
    return growth(
        lambda: run(sentences(random.integers(BATCH) + 1, random.integers(LENGTH) + 1)), 50, int(1000 * share)
    )


def steady(share: float) -> str:
    return growth(partial(ours("dense"), {"x": np.ones((4, 256), np.float32)}), 1000, int(100_000 * share))


def cycles(share: float) -> str:
    def cycle() -> None:
        with gk.Executor(gk.load("dense.kiln"), THREADS) as executor:
            executor.run([np.ones((200, 256), np.float32)])

    return growth(cycle, 50, int(1000 * share))


def processor_seconds(threads: list[int]) -> float:
    """By Linux's clock for each thread. The process's own lags by up to a tick for the threads that are running."""
    return sum(time.clock_gettime(~thread << 3 | 6) for thread in threads)


def idle(share: float) -> str:
    feed, figures = sentences(1, 32), []
    for engine in (ours, theirs):
        run, used = engine("minilm"), []
        for _ in range(max(int(ROUNDS * share), 3)):
            run(feed)
            threads = [int(name) for name in os.listdir("/proc/self/task")]
            run(feed)
            began = processor_seconds(threads)
            time.sleep(IDLE_SECONDS)
            used.append(processor_seconds(threads) - began)
        figures.append(1e3 * statistics.median(used))
    return "{:.2f} ms of processor time in the 200 ms after a call; ONNX Runtime {:.2f} ms".format(*figures)


def overhead(share: float) -> str:
    def microseconds(run: Callable[[Feed], object]) -> float:
        began = time.perf_counter()
        for _ in range(CALLS):
            run(feed)
        return (time.perf_counter() - began) / CALLS * 1e6

    feed, engines = {name: np.ones(8, np.float32) for name in "xz"}, (ours("add"), theirs("add"))
    rounds = [[microseconds(run) for run in engines] for _ in range(max(int(ROUNDS * share), 3))]
    own, peer = map(statistics.median, zip(*rounds))
    return f"{own:.2f} us a call; ONNX Runtime {peer:.2f} us; ratio {statistics.median(a / b for a, b in rounds):.2f}"


FIGURES = {figure.__name__: figure for figure in (mixed, steady, cycles, idle, overhead)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=", ".join(FIGURES))
    parser.add_argument("--share", type=float, default=1, help="do this share of the calls, for a quick look")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.figures) - set(FIGURES):
        parser.error(f"no such figure: {', '.join(unknown)}")
    if args.child:
        os.chdir(args.folder)
        print(f"{args.figures[0]:9} {FIGURES[args.figures[0]](args.share)}")
        return
    with tempfile.TemporaryDirectory() as folder:
        prepare(args.folder, Path(folder))
        for name in args.figures or FIGURES:
            subprocess.run([sys.executable, __file__, folder, name, "--child", f"--share={args.share}"], check=True)


if __name__ == "__main__":
    main()
