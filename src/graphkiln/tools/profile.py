"""Where the time of a run goes, kernel by kernel."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.runtime.executor import Executor

_FEWEST_RUNS, _MOST_RUNS = 3, 1000


@dataclass(frozen=True)
class KernelTime:
    """A step's median time in one run, summed over its launches if it lies in a loop."""

    step: int
    kind: str
    strategy: str
    nodes: tuple[str, ...]
    ms: float
    share: float
    gflops_per_second: float
    gigabytes_per_second: float


def profile(executor: Executor, feed: Mapping[str, Array], seconds: float) -> tuple[KernelTime, ...]:
    """Time each step, in the model's order. The hook is Python, which adds about a microsecond to each."""
    executor.run(feed)
    geometry = executor._workspace.geometry
    assert geometry is not None
    steps = geometry.loaded.variant.steps
    # Sizes that come from data count as zero.
    sizes = {symbol.name: 0 for symbol in geometry.loaded.variant.measured} | geometry.sizes
    runs: list[list[float]] = []
    began, launches = [0.0] * len(steps), [0] * len(steps)

    def hook(step: int, after: int) -> None:
        if after:
            runs[-1][step] += time.perf_counter() - began[step]
        else:
            launches[step] += 1
            began[step] = time.perf_counter()

    executor._observe(hook)
    try:
        deadline = time.perf_counter() + seconds
        while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < deadline):
            runs.append([0.0] * len(steps))
            executor.run(feed)
    finally:
        executor._observe(None)

    medians: list[float] = np.median(runs, axis=0).tolist()
    total, found = sum(medians), []
    for number, (step, median) in enumerate(zip(steps, medians)):
        rate = launches[number] / len(runs) / median / 1e9 if median else 0.0
        flops, moved = (rate * sym.evaluate(amount, sizes) for amount in (step.flops, step.bytes_moved))
        share = median / total if total else 0.0
        found.append(KernelTime(number, step.kind, step.strategy, step.nodes, 1e3 * median, share, flops, moved))
    return tuple(found)
