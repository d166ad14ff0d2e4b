"""A short campaign, with fixed seeds. campaign.py says how to run a long one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

COUNTS = {"onnx": 700, "mindir": 700, "kiln": 200, "checkpoint": 100, "csv": 100, "schedule": 30, "aipp": 200}
COUNTS |= {"npy": 100, "npz": 100}


@pytest.mark.slow
def test_every_outcome_is_a_result_or_our_error():
    arguments = ["-m", "damaged.campaign", "--share", "0.06", *(f"{name}={count}" for name, count in COUNTS.items())]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    # A mutator that ruined every file, or harmed none, would prove nothing.
    for name, count in COUNTS.items():
        assert re.search(rf"^{name}: {count} files: .*\d+ (ran|read), \d+ refused$", done.stdout, re.MULTILINE)
