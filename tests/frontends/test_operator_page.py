"""docs/operators.md is generated, and must not go stale."""

import runpy
from pathlib import Path


def test_the_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "list_operators.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/list_operators.py"
    assert script["INPUT_TYPES"].read_text() == script["input_types"](), "run scripts/list_operators.py"
