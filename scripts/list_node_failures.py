"""Run every node case of the standard, and rewrite the refusals in tests/frontends/node_failures.txt.

A case that gives wrong values stays listed only if the list already says why its expected values cannot be met.
Any other wrong value or crash is printed, and the exit status is then 1.
"""

import argparse
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from node_cases import BY_CHANCE, FAILURES, REFUSED, UNMET, load_cases, read_failures, run_case, summary

import graphkiln as gk

HEADER = f"""\
# The standard's node cases that do not pass: a name, then a reason. This list may only shrink.
# scripts/list_node_failures.py rewrites the "{REFUSED}" lines, and keeps the "{UNMET}" ones that still fail.
"""


def outcome(number: int) -> str:
    try:
        run_case(load_cases()[number])
    except gk.KilnError as error:
        return f"{REFUSED} {summary(error)}"
    except Exception as error:
        return f"{type(error).__name__}: {summary(error)[:300]}"
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose names match")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    arguments = parser.parse_args()
    chosen = {number: case.name for number, case in enumerate(load_cases()) if re.search(arguments.pattern, case.name)}
    listed, passed, faults = read_failures(), 0, 0
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for name, result in zip(chosen.values(), pool.map(outcome, chosen, chunksize=8)):
            if not result and listed.get(name, "").endswith(BY_CHANCE):
                continue
            if not result:
                listed.pop(name, None)
                passed += 1
            elif result.startswith(REFUSED):
                listed[name] = result
            elif not (result.startswith("AssertionError") and listed.get(name, "").startswith(UNMET)):
                print(name, result, flush=True)
                faults += 1
    FAILURES.write_text(HEADER + "".join(f"{name} {reason}\n" for name, reason in sorted(listed.items())))
    print(f"{passed} of {len(chosen)} passed, {len(listed)} are listed, and {faults} are unexplained")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
