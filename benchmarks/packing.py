"""Time whole `graphkiln plan` commands on public instances, and on large generated ones.

    python benchmarks/packing.py FOLDER

FOLDER holds minimalloc/ (named NAME.CAPACITY.csv), somas/, iopddl/ and iree/. Each instance runs as it is, with its
rows shuffled, and with time reversed. The exit status is 1 if a placement is invalid or misses its target.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from pathlib import Path
from typing import NamedTuple

# The targets: fit the capacity within the first limit, or else come this near the bound within the second.
FIT_SECONDS, NEAR_SECONDS, NEAR = 20, 10, 0.01


class Buffer(NamedTuple):
    id: str
    lower: int
    upper: int
    size: int


class Run(NamedTuple):
    height: int
    bound: int
    seconds: float
    mebibytes: float

    @property
    def excess(self) -> float:
        return self.height / self.bound - 1


def read(path: Path) -> list[Buffer]:
    included = path.parent.name == "iree"  # Its upper ends are part of the lifetime, and its offsets are stale.
    with path.open(newline="") as file:
        return [
            Buffer(row["id"], int(row["lower"]), int(row["upper"]) + included, int(row["size"]))
            for row in csv.DictReader(file)
        ]


def variants(buffers: list[Buffer]) -> dict[str, list[Buffer]]:
    end = max(b.upper for b in buffers)
    return {
        "as is": buffers,
        "shuffled": random.Random(0).sample(buffers, len(buffers)),
        "reversed": [b._replace(lower=end - b.upper, upper=end - b.lower) for b in buffers],
    }


def generate(count: int) -> list[Buffer]:
    """Like a training step: most buffers die young, and one in ten from the first half waits for the second."""
    rng, buffers = random.Random(count), []
    for i in range(count):
        saved = i < count // 2 and rng.random() < 0.1
        upper = (count - i if saved else i) + 1 + int(rng.expovariate(1 / 20))
        buffers.append(Buffer(str(i), i, upper, 64 * int(2 ** rng.uniform(0, 16))))
    return buffers


def check(buffers: list[Buffer], offsets: dict[str, int]) -> tuple[int, int]:
    """The height and the largest live total. Exits if two live buffers overlap."""
    used = [b for b in buffers if b.size and b.lower < b.upper]
    live: list[tuple[int, int]] = []
    total = bound = 0
    for _, starts, b in sorted([(b.upper, False, b) for b in used] + [(b.lower, True, b) for b in used]):
        start, stop = offsets[b.id], offsets[b.id] + b.size
        at = bisect_left(live, (start, stop))
        if not starts:
            del live[at]
        elif start < (live[at - 1][1] if at else 0) or (at < len(live) and live[at][0] < stop):
            sys.exit(f"buffer {b.id} overlaps another")
        else:
            live.insert(at, (start, stop))
        total += b.size if starts else -b.size
        bound = max(bound, total)
    return max(offsets[b.id] + b.size for b in buffers), bound


def plan(buffers: list[Buffer], capacity: int | None = None) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "in.csv"), Path(folder, "out.csv")
        with source.open("w", newline="") as file:
            csv.writer(file).writerows([Buffer._fields, *buffers])
        command = [sys.executable, "-m", "graphkiln", "plan", str(source), "-o", str(result), "--json"]
        if capacity is not None:
            command += ["--capacity", str(capacity), "--time-limit", str(FIT_SECONDS)]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        if not result.exists():
            sys.exit("the command wrote no placement")
        with result.open(newline="") as file:
            offsets = {row["id"]: int(row["offset"]) for row in csv.DictReader(file)}
    return Run(*check(buffers, offsets), seconds, usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="run only the instances whose path contains this")
    options = parser.parse_args()
    paths = [path for path in sorted(options.folder.glob("*/*.csv")) if options.only in str(path)]
    if not paths:
        parser.error(f"no instances in {options.folder}")

    # These go first, since a child's peak memory counts this process's size when it started.
    print("| Generated buffers | Over the bound | Time | Peak memory |\n" + "|---" * 4 + "|")
    for count in (10_000, 100_000):
        run = plan(generate(count))
        print(f"| {count:,} | {run.excess:.3%} | {run.seconds:.1f} s | {run.mebibytes:.0f} MiB |", flush=True)

    missed = 0
    print("\n| Instance | Buffers | Over the bound | As is | Shuffled | Reversed | Target |\n" + "|---" * 7 + "|")
    for path in paths:
        buffers, capacity = read(path), int(path.suffixes[-2][1:]) if path.parent.name == "minimalloc" else None
        runs = [plan(variant, capacity) for variant in variants(buffers).values()]
        met = all(
            run.height <= capacity if capacity else run.excess <= NEAR and run.seconds <= NEAR_SECONDS for run in runs
        )
        missed += not met
        cells = [f"{len(buffers):,}", f"{max(run.excess for run in runs):.3%}", *(f"{r.seconds:.1f} s" for r in runs)]
        print("|", " | ".join([path.stem, *cells, "met" if met else "MISSED"]), "|", flush=True)

    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
