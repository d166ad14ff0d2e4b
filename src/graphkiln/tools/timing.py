"""Timing calls in interleaved rounds, so that drift in the machine's speed reaches all of them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

# The seconds that each call took, round by round.
Rounds: TypeAlias = list[list[float]]

_ROUND_SECONDS, _FEWEST_ROUNDS = 0.1, 3


@dataclass(frozen=True)
class Latency:
    runs: int
    min_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    mean_ms: float
    runs_per_second: float


def time_rounds(calls: Sequence[Callable[[], object]], seconds: float) -> list[Rounds]:
    """Give each call about this many seconds. Their order flips from one round to the next."""
    turns: list[tuple[Callable[[], object], Rounds]] = [(call, []) for call in calls]
    count, spent = 0, 0.0
    while count < _FEWEST_ROUNDS or spent < seconds * len(calls):
        for call, rounds in reversed(turns) if count % 2 else turns:
            if len(calls) > 1:
                _wait_until_idle()
            if len(calls) > 1 or not count:
                call()  # wakes its threads and fills the caches
            began = time.perf_counter()
            rounds.append(_round(call, min(_ROUND_SECONDS, seconds / _FEWEST_ROUNDS)))
            spent += time.perf_counter() - began
        count += 1
    return [rounds for _, rounds in turns]


def latency(rounds: Rounds) -> Latency:
    ms = 1e3 * np.concatenate(rounds)
    least, p50, p90, p99 = np.percentile(ms, [0, 50, 90, 99]).tolist()
    return Latency(len(ms), least, p50, p90, p99, float(ms.mean()), float(1e3 / ms.mean()))


def speed_up(ours: Rounds, theirs: Rounds) -> float:
    """The median over the rounds of their time over ours."""
    return float(np.median([np.median(b) / np.median(a) for a, b in zip(ours, theirs, strict=True)]))


def _round(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - began)
    return times


def _wait_until_idle(step: float = 0.01, most: int = 30) -> None:
    """An engine's threads spin for a while after its last run, and would take cores from the next engine."""
    for _ in range(most):
        before = time.process_time()
        time.sleep(step)
        if time.process_time() - before < step / 4:
            return
