"""Every choice that tuning can make gives the right answer, and choices are remembered."""

import json
from dataclasses import asdict

import pytest
from oracle import NARROW, Choosing, check, graph_of, normal, steps

import graphkiln as gk
from graphkiln import ops
from graphkiln.targets.cpu.choices import Choice


def network(x):
    y = ops.conv(x, ops.constant(normal(40, 3, 3, 36)), [ops.Window(3, 1, 1, 1, 1)] * 2)
    return ops.matmul(ops.maximum(y, 0), ops.constant(normal(40, 5)))


X = normal(1, 13, 14, 36)


@pytest.mark.parametrize(
    "choice",
    [
        Choice(vectors=3, winograd=0),
        Choice(winograd=2, rows_outer=False),
        Choice(winograd=4, rows_outer=True),
        Choice(2, 0, False, 16),
    ],
)
def test_each_choice_is_right(choice):
    check(network, X, target=Choosing(NARROW, choice))


def test_choices_are_cached_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_CACHE", str(tmp_path))
    check(network, X, tune=True, checked=False)
    (entry,) = tmp_path.glob("tuning/*.json")
    for side in (0, 4):
        entry.write_text(json.dumps(asdict(Choice(winograd=side))))
        model = gk.compile(graph_of(network, [X]), tune=True)
        assert any("winograd" in step.kind for step in steps(model)) == bool(side)
    entry.write_text('{"vectors": 900')
    check(network, X, tune=True, checked=False)
    assert json.loads(entry.read_text()).keys() == asdict(Choice()).keys()


def test_another_processor_cannot_be_tuned_for():
    with pytest.raises(gk.OptionError, match="cannot run"):
        gk.compile(graph_of(network, [X]), tune=True, target="aarch64")
