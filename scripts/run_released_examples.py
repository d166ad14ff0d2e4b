"""Run the examples of a released manual, unchanged, against the graphkiln that is installed.

    python scripts/run_released_examples.py [COMMIT]

The pages, and the test that runs them, come from git's history. The default is the commit of 0.1.0.
"""

import io
import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASE = "3e34c63"
PATHS = ("README.md", "docs", "tests/test_docs.py", "tests/frontends/mindir/fixtures")


def run_examples(commit: str, folder: Path) -> bool:
    command = ["git", "archive", "--format=zip", commit, *PATHS]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    runs = [["-m", "pytest", "-q", "tests/test_docs.py::test_the_examples_run"]]
    # That test skips the examples that would disturb later tests, so each of those gets a process of its own.
    manual = runpy.run_path(str(folder / "tests/test_docs.py"))
    examples = (code for page in manual["PAGES"] for _, code in manual["blocks"](page, "python"))
    runs += [["-c", code] for code in examples if code.startswith(tuple(manual["SKIPPED"]))]
    statuses = [subprocess.run([sys.executable, *arguments], cwd=folder).returncode for arguments in runs]
    return not any(statuses)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        passed = run_examples(sys.argv[1] if sys.argv[1:] else RELEASE, Path(temporary))
    print("Every example runs." if passed else "Some examples fail.")
    sys.exit(not passed)
