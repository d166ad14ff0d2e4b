"""Every real export gives MindSpore's results, and ends with its parameters."""

import numpy as np
import pytest
from frontends.mindir.models import FIXTURES

import graphkiln as gk

CASES = sorted(path.parent.name for path in FIXTURES.glob("*/case.npz"))
# The parameters that are variables, where that is not all of them.
VARIABLES = {
    "assign_in_branch": {"total", "calls"},
    "assign_in_loop": {"total", "calls"},
    "nested_loops": {"total"},
    "resnet_bn": set(),
    "while_loop": set(),
}


def numbered(case, prefix):
    return [case[f"{prefix}{i}"] for i in range(len(case)) if f"{prefix}{i}" in case]


def assert_close(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=5e-4, err_msg=what)


@pytest.mark.parametrize("name", CASES)
def test_an_export_gives_mindspores_results(name):
    (path,) = (FIXTURES / name).glob("*.mindir")
    case = dict(np.load(FIXTURES / name / "case.npz"))
    steps = [f"step{i}_" for i in range(len(case)) if f"step{i}_out0" in case] or [""]
    parameters = {key.removeprefix("param_"): x for key, x in case.items() if key.startswith("param_")}
    with gk.Executor(gk.compile(path), threads=2) as executor:
        for step in steps:
            outputs = executor.run(numbered(case, f"{step}in"))
            for (key, actual), expected in zip(outputs.items(), numbered(case, f"{step}out"), strict=True):
                assert_close(actual, expected, step + key)
        variables = dict(executor.variables)
    for key in parameters.keys() & variables.keys():
        assert_close(variables[key], parameters[key], key)
    if name in VARIABLES:
        assert variables.keys() == VARIABLES[name]
    elif "train" in name or name == "stateful_assign":
        assert parameters
        assert parameters.keys() <= variables.keys()
