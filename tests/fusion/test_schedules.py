"""Schedules that a user reads, changes and hands back."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest
from oracle import check, graph_of, normal, steps

import graphkiln as gk
from graphkiln import ops

ARRAYS = normal(5, 19, 11), normal(5, 1, 11)


def scaled(x, y):
    return x * ops.exp(y)


def summed(x, y):
    return ops.reduce("add", x * y, [1])


def test_every_order_and_tile_gives_the_same_result():
    (default,) = check(scaled, *ARRAYS).schedules
    for order in itertools.permutations(default.order):
        for tile in order[-2:]:
            schedule = gk.Schedule(default.group, order, tile)
            assert check(scaled, *ARRAYS, schedules=[schedule]).schedules == (schedule,)


def test_the_order_decides_which_way_a_reduction_runs():
    model = check(summed, *ARRAYS)
    moved = check(summed, *ARRAYS, schedules={model.schedules[0].group: ["a0", "a2", "r1"]})
    assert "columns" in steps(model)[0].strategy
    assert "rows" in steps(moved)[0].strategy


def test_each_term_shows_when_it_runs():
    (step,) = steps(check(scaled, *ARRAYS))
    assert [line.split("  ")[-1] for line in step.loops if "exp" in line or "mul" in line] == [
        "[once for each a0, a2]",
        "[every iteration]",
    ]


def test_round_trips(tmp_path):
    model = check(summed, *ARRAYS)
    model.save(tmp_path / "model.kiln")
    (schedule,) = gk.load(tmp_path / "model.kiln").schedules
    assert gk.Schedule.from_json(schedule.to_json()) == schedule == model.schedules[0]
    assert str(schedule).endswith("a0 > r1 > a2 (tiled)")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": ["a0", "a2"]}, "exactly once"),
        ({"order": ["a0", "a2", "r2"]}, "no axis 'r2'"),
        ({"order": ["r1", "a0", "a2"]}, "only one kept axis"),
        ({"tile": "r1"}, "cut at a2"),
        ({"group": "other"}, "not a group"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_reason(change, message):
    graph = graph_of(summed, ARRAYS)
    with pytest.raises(gk.OptionError, match=message):
        gk.compile(graph, schedules=[replace(gk.compile(graph).schedules[0], **change)])


def test_a_kept_axis_cannot_lie_between_reduced_ones():
    graph = graph_of(lambda x, y: ops.reduce("add", x, [0, 2]), ARRAYS)
    (default,) = gk.compile(graph).schedules
    with pytest.raises(gk.OptionError, match="between reduced ones"):
        gk.compile(graph, schedules={default.group: ["r1", "a0", "r2"]})


@pytest.mark.parametrize(
    "text", ["", "{", "3", '[{"group": "a"}]', '[{"group": "a", "order": "a0"}]', '{"version": 9, "schedules": []}']
)
def test_a_bad_file_is_refused(tmp_path, text):
    (tmp_path / "s.json").write_text(text or " ")
    with pytest.raises(gk.OptionError):
        gk.compile(graph_of(scaled, ARRAYS), schedules=tmp_path / "s.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("// mine\n[]", "line 1 .* at '// mine'"),
        ("[", "at the end"),
        ('[{"group": "a", "order": ["a1", "a0"], "order": ["a0", "a1"]}]', "'order' twice"),
    ],
)
def test_a_slip_in_an_edited_file_is_named(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(gk.OptionError, match=message):
        gk.compile(graph_of(scaled, ARRAYS), schedules=tmp_path / "s.json")


@pytest.mark.slow
def test_the_command_line_saves_schedules_and_takes_them_back(tmp_path):
    text = '<ir_version:8,opset_import:["":17]>g(float[9,20] x,float[20] b)=>(float[9,20] y){y=Add(x,b)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")

    def inspect(*arguments):
        command = [sys.executable, "-m", "graphkiln", "inspect", "m.onnx", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert "a0 (tiled) > a1" in inspect("--save-schedules", "s.json")
    saved = json.loads((tmp_path / "s.json").read_text())
    saved["schedules"][0]["order"].reverse()
    (tmp_path / "s.json").write_text(json.dumps(saved, indent=1), "utf-8-sig", newline="\r\n")
    assert "a1 > a0 (tiled)" in inspect("--schedules", "s.json", "--loops")
