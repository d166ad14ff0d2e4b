"""A seeded slice of the sweep over PyTorch's own samples."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "sweep_opinfo.py"
OPERATORS = (
    "addmm as_strided bernoulli cov index_put linalg.solve masked.median nanmedian nn.functional.embedding_bag "
    "nonzero sort svd unsafe_split _foreach_addcdiv _foreach_maximum _foreach_norm"
).split()


@pytest.mark.slow
def test_no_sample_is_wrong_or_fails(tmp_path):
    command = [sys.executable, SCRIPT, tmp_path / "results.jsonl", "--samples=3", f"--only=^({'|'.join(OPERATORS)})$"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"samples of {len(OPERATORS)} operators" in done.stdout
