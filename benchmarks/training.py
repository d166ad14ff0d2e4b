"""Time a training step against PyTorch, eager and under torch.compile (which needs a C++ compiler).

    python benchmarks/training.py [--engines graphkiln,eager,inductor] [--threads 2] [CASE ...]

The method is compare.py's: a process for each engine, and interleaved rounds. graphkiln's peak memory is given twice:
for the process that imports PyTorch, compiles and trains, and for one that loads the .kiln file and trains.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from compare import Call, Feed, Job, Worker

ROUNDS = 10
# The shapes of the input and the target.
CASES = {
    "resnet18": ((16, 3, 224, 224), (16,)),
    "resnet18_32x32": ((64, 3, 32, 32), (64,)),
    "gpt": ((8, 128), (8, 128)),
}


def open_graphkiln(job: Job, feed: Feed) -> Call:
    import graphkiln as gk

    if (path := job.scratch / "step.kiln").exists():
        model = gk.load(path)
    else:
        from training_models import build, loss

        module, optimizer, batch = build(job.folder.name, feed)
        (model := gk.compile_training(module, loss, optimizer, batch, cache=False)).save(path)
    executor = gk.Executor(model, threads=job.threads)
    return lambda: [executor.run(feed)["loss"]]


def open_eager(job: Job, feed: Feed, compiled: bool = False) -> Call:
    import torch
    from training_models import build, loss

    torch.set_num_threads(job.threads)
    module, optimizer, (x, target) = build(job.folder.name, feed)
    wrap = torch.compile if compiled else lambda function: function
    forward, update = wrap(lambda: loss(module(x), target)), wrap(optimizer.step)

    def step() -> list[np.ndarray]:
        optimizer.zero_grad()
        (value := forward()).backward()
        update()
        return [value.detach().numpy()]

    return step


def open_inductor(job: Job, feed: Feed) -> Call:
    return open_eager(job, feed, compiled=True)


ENGINES = {"graphkiln": open_graphkiln, "eager": open_eager, "inductor": open_inductor}


def measure(case: str, engines: list[str], threads: int, scratch: Path) -> None:
    random, (shape, target) = np.random.default_rng(0), CASES[case]
    x = random.integers(4096, size=shape) if len(shape) == 2 else random.standard_normal(shape, np.float32)
    (folder := scratch / case).mkdir()
    np.savez(folder / "inputs.npz", input=x, target=random.integers(10, size=target))
    job, workers = Job(folder, threads, folder, "f32"), {}
    try:
        for engine in engines:
            workers[engine] = Worker(ENGINES[engine], job)
        if "graphkiln" in workers:
            (loaded := Worker(open_graphkiln, job)).round()
            print(f"{case:16}{'from its file':14}{'':25}start {loaded.start:5.1f} s  {loaded.peak_mib():5.0f} MiB")
            loaded.close()
        rounds = [{engine: worker.round() for engine, worker in workers.items()} for _ in range(ROUNDS)]
        for engine, worker in workers.items():
            ms = 1e3 * statistics.median(times[engine] for times in rounds)
            ratio = statistics.median(times[engine] / times[engines[0]] for times in rounds)
            print(
                f"{case:16}{engine:14}{ms:7.1f} ms  x {ratio:4.2f}  prepare {worker.start:5.1f} s  "
                f"{worker.peak_mib():5.0f} MiB  first loss {float(worker.outputs[0]):.5f}",
                flush=True,
            )
    finally:
        for worker in workers.values():
            worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case in arguments.cases:
            measure(case, arguments.engines.split(","), arguments.threads, Path(scratch))


if __name__ == "__main__":
    main()
