import subprocess
import sys
from importlib.metadata import version

import pytest


def test_version(cli):
    assert cli("--version").out == f"graphkiln {version('graphkiln')}\n"


def test_help_lists_the_commands(cli):
    outcome = cli("--help")
    assert outcome.status == 0
    assert all(command in outcome.out for command in ("demo", "compile", "run", "bench", "inspect"))


@pytest.mark.parametrize("line", ["frobnicate", "compile dense.onnx", "run", "run dense.kiln --threads many"])
def test_arguments_that_cannot_be_read_exit_with_2(cli, line):
    assert cli(line).status == 2


def test_as_a_module_an_error_is_one_line_and_a_status(tmp_path):
    command = [sys.executable, "-m", "graphkiln", "inspect", "absent.kiln"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "error: cannot read absent.kiln: No such file or directory\n"


def test_an_interrupt_while_numpy_loads_prints_no_traceback():
    program = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, found: event == "import" and found[0] == "numpy" and signal.raise_signal(signal.SIGINT))
runpy.run_module("graphkiln", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
