"""Feed graphkiln damaged files, and report every outcome that is neither a result nor a KilnError.

    PYTHONPATH=tests python -m damaged.campaign onnx=20000 mindir=5000 kiln=2000 --keep faults

A mutant depends only on its format and its number. Each is tried in a child process, with limits on memory and time.
"""

import argparse
import faulthandler
import json
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import numpy as np
from damaged.formats import FORMATS

import graphkiln as gk
from graphkiln.base.errors import UnforeseenError
from graphkiln.kernel.builder import OUT_OF_BOUNDS

_SPARE_BYTES = 3 << 29
_CPU_SECONDS, _WALL_SECONDS = 30, 300


def make_mutant(name, number):
    random = Random(f"{name} {number}")
    with np.errstate(all="ignore"):
        return *FORMATS[name].make(random), random


def try_mutant(name, number, folder, share):
    """The outcome, and the fault or None. This `share` of the models that can be read are compiled and run."""
    data, feed, random = make_mutant(name, number)
    path = folder / f"mutant{FORMATS[name].suffix}"
    path.unlink(missing_ok=True)  # an earlier one may still be mapped
    path.write_bytes(data)
    try:
        return FORMATS[name].use(path, feed, random, random.random() < share), None
    except gk.KilnError as error:
        return "refused", f"{OUT_OF_BOUNDS}: {str(error).partition(' ')[2][:60]}" if OUT_OF_BOUNDS in str(
            error
        ) else None
    except Exception as error:
        return "fault", _describe(error)


def _describe(error):
    """Its class and the last places in graphkiln that it passed, which tell one fault from another, and its text."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if "/graphkiln/" in x.filename]
    places = [f"{x.filename.rpartition('/graphkiln/')[2]}:{x.lineno}" for x in frames]
    operators = [place for place in places[:-1] if "/operators/" in place]
    return f"{type(error).__name__} at {' '.join(operators[-1:] + places[-1:])}\n{str(error)[:200]}"


def _serve(name, numbers, folder, share, report):
    """A child's life. It reports each mutant as it ends, so the first that it has not reported is what killed it."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(last_words := (folder / "last words").open("w"), all_threads=False)
    faulthandler.register(signal.SIGPROF, last_words, all_threads=False, chain=True)
    # The front ends' last resort is a fault too, even where a branch that is never taken swallows it.
    caught, original = [], UnforeseenError.__init__
    UnforeseenError.__init__ = lambda self, *message: caught.append(sys.exc_info()[1]) or original(self, *message)
    for number in numbers:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        signal.alarm(_WALL_SECONDS)
        outcome, fault = try_mutant(name, number, folder, share)
        fault = f"last resort for {_describe(caught[0])}" if caught else fault
        print(json.dumps(["fault" if fault else outcome, fault]), file=report, flush=True)
        caught.clear()


def _in_child(name, numbers, folder, share):
    """The outcome and fault of each mutant, up to one that kills the child."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            _serve(name, numbers, folder, share, os.fdopen(writing, "w"))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as lines:
        yield from map(json.loads, lines)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        cause = (
            "hang" if -code in (signal.SIGPROF, signal.SIGALRM) else signal.Signals(-code).name if code < 0 else "exit"
        )
        places = [
            x.rpartition("/graphkiln/")[2]
            for x in (folder / "last words").read_text().splitlines()
            if "/graphkiln/" in x
        ]
        yield "fault", f"{cause} at {''.join(places[:1])}\n{' < '.join(places[1:9])}"


def run_campaign(name, numbers, share):
    """The count of each outcome, and the numbers and text of each kind of fault."""
    FORMATS[name].prepare()
    outcomes, faults = Counter(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        while (done := outcomes.total()) < len(numbers):
            for at, (outcome, fault) in enumerate(_in_child(name, numbers[done:], Path(folder), share), done):
                outcomes[outcome] += 1
                if fault:
                    kind, _, text = fault.partition("\n")
                    faults[kind].append((numbers[at], text))
    return outcomes, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", nargs="+", metavar="FORMAT=COUNT", help=", ".join(FORMATS))
    parser.add_argument("--first", type=int, default=0, help="the number of the first mutant of each format")
    parser.add_argument("--share", type=float, default=0.2, help="how many of the readable models to compile and run")
    parser.add_argument("--keep", type=Path, help="a folder for the first file with each fault")
    arguments, failed = parser.parse_args(), False
    warnings.simplefilter("ignore")
    for name, count in (text.split("=") for text in arguments.counts):
        outcomes, faults = run_campaign(name, range(arguments.first, arguments.first + int(count)), arguments.share)
        print(f"{name}: {count} files:", ", ".join(f"{n} {outcome}" for outcome, n in sorted(outcomes.items())))
        for kind, ((number, text), *others) in sorted(faults.items()):
            print(f"  {kind} (mutant {number}, and {len(others)} more): {text}")
            if arguments.keep:
                arguments.keep.mkdir(parents=True, exist_ok=True)
                (arguments.keep / f"{number}{FORMATS[name].suffix}").write_bytes(make_mutant(name, number)[0])
        failed |= bool(faults)
        sys.stdout.flush()
    return failed


if __name__ == "__main__":
    sys.exit(main())
