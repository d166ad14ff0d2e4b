import csv
import json
import random
import subprocess
import sys
from collections import namedtuple
from dataclasses import FrozenInstanceError, make_dataclass
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import graphkiln as gk
from graphkiln.cli import main
from graphkiln.tools.buffers import check_buffers

HEADER = "id,lower,upper,size"
CLEAN = f"{HEADER}\na,0,2,1024\nb,1,3,2048\né,2,4,1024\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(["plan", *line.split()])
        return stop.value.code, "".join(capsys.readouterr())

    return run


def saved(content):
    Path("in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "in.csv"


def written(content):
    gk.plan_buffers(saved(content)).write_csv("out.csv")
    return Path("out.csv").read_bytes().decode()


def record(name, lower, upper, size, **more):
    return {"id": name, "lower": lower, "upper": upper, "size": size, **more}


def solver_says(monkeypatch, outcome, offsets=()):
    solution = SimpleNamespace(offsets=offsets, outcome=outcome)
    monkeypatch.setattr("graphkiln.tools.buffers.blocks.solve", lambda *_, **__: solution)


def test_a_plan_is_frozen_and_at_the_bound():
    plan = gk.plan_buffers(saved(CLEAN))
    assert (list(plan.offsets), plan.arena_bytes, plan.lower_bound_bytes) == (["a", "b", "é"], 3072, 3072)
    with pytest.raises(FrozenInstanceError):
        plan.offsets = {}
    with pytest.raises(TypeError):
        plan.offsets["a"] = 1


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1024", "1024,00"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(HEADER, "ID,Lower,UPPER,Size"),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        'Buffers, by "size\n\n' + CLEAN,
        *(CLEAN.replace("1024", x) for x in ("1024.0", "1024.000", "0x400", "1 024", '"1,024.00"', "1.0240e+03")),
    ],
)
def test_files_as_people_save_them(content):
    assert written(content) == written(CLEAN)


def test_the_output_keeps_rows_and_columns():
    text = 'Note;Offset;Size;Buffer ID;Begin;End;hint\n"x, y";;8;007;0;1;-1\n;0;4;7;1;1\n'
    assert written(text) == 'Note,offset,size,buffer_id,begin,end,hint\n"x, y",4,8,007,0,1,-1\n,0,4,7,1,1,\n'


def test_awkward_ids_survive_the_csv_and_the_svg():
    ids = ["007", "1.0", "=1+1", 'a,"b";c', "x\ny", "x\ry", "</text><b>&", "\x01\ufffez", "名前", "id"]
    plan = gk.plan_buffers(record(name, 0, 1, 8) for name in ids)
    plan.write_csv("out.csv")
    plan.write_svg("out.svg")
    assert list(check_buffers("out.csv").offsets.items()) == list(zip(ids, plan.offsets.values()))
    assert "</text><b>&" in ElementTree.parse("out.svg").getroot().itertext()


def test_no_cell_of_the_csv_is_a_formula():
    ids = ["=1+1", "'=1+1", "''=1+1", "'a", "+cmd|x", "-2+3", "-2", "'-2", "@SUM(A1)", "\uff1d1", "a\0\u2028b"]
    gk.plan_buffers(record(name, -3, 1, 8, gaps="-2--1", **{"=note": name}) for name in ids).write_csv("out.csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in cells if cell[0] in "=+-@\uff1d"} == {"-2", "-3", "-2--1"}
    again = check_buffers("out.csv")
    again.write_csv("again.csv")
    assert list(again.offsets) == ids and Path("again.csv").read_bytes() == Path("out.csv").read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        ("id,lower,size\n", "line 1: no column is named 'upper' or 'end'"),
        (f"{HEADER},end\n", "'upper' and 'end' give the same thing"),
        (f"title\n{HEADER}\n\na,0,1,-4\n", "line 4: the size of 'a' is negative"),
        (f'{HEADER}\n"a\nb",0,1,4\nc,2,1,4\n', "line 4: the lifetime of 'c' is reversed"),
        ("id,start,end,size\na,2,1,4\n", "line 2: .* reversed"),
        (f"{HEADER}\na,0,1,4\na,1,2,4\n", "line 3: the id 'a' is already used on line 2"),
        (f"{HEADER}\na,0,1\n", "line 2: the 'size' cell is empty"),
        (f"{HEADER}\na,0,1,1,024\n", "line 2: there are 5 cells"),
        (f'{HEADER}\na,0,1,"1,024"\n', "line 2: .* ambiguous"),
        (f"{HEADER}\na,0,1,1.000\n", "line 2: .* ambiguous"),
        (f"{HEADER}\na,0,1,1.05E+06\n", "line 2: .* rounded"),
        (f"{HEADER}\na,0,1,1.5\n", "line 2: .* not a whole number"),
        (f"{HEADER}\na,0,1,{2**64}\n", "line 2: .* too large"),
        (f'{HEADER},note\na,0,1,4,"open\nb,0,1,4,\n', "line 2: .* quotes"),
        (CLEAN.encode("cp1252"), "line 4: .* UTF-8"),
        (f"{HEADER},pool\na,0,1,4,sram\nb,0,1,4,SRAM\n", "line 3: the pool 'SRAM' looks like 'sram' on line 2"),
        (f"{HEADER},alignment\na,0,1,4,0\n", "line 2: the alignment"),
        (f"{HEADER},offset\na,0,1,4,-1\n", "line 2: the offset"),
        (f"{HEADER},alignment,offset\na,0,1,4,8,4\n", r"\(line 2\) is at offset 4"),
        (f"{HEADER},offset\na,0,2,4,0\nb,0,2,4,\nc,1,3,4,3\n", r"\(line 2\) and 'c' \(line 4\) overlap"),
        *((f"{HEADER},gaps\na,0,9,4,{x}\n", "line 2: .*gap") for x in ("3", "5-3", "3-10", "3-5@0:5", "1-4 3-5")),
    ],
)
def test_bad_files(content, message):
    with pytest.raises(gk.KilnError, match=message):
        gk.plan_buffers(saved(content))


@pytest.mark.parametrize(
    ("content", "arena"),
    [
        (f"{HEADER}\n", 0),
        (f"{HEADER}\na,0,1,0\n", 0),
        (f"{HEADER}\na,0,2,8\nb,1,1,16\n", 16),
        (f"{HEADER}\na,-1,1,8\nb,1,2,8\n", 8),
        ("id,start,end,size\na,0,1,8\nb,1,2,8\n", 16),
        (f"{HEADER},gaps\na,0,9,8,3-5\nb,3,5,8,\n", 8),
        (f"{HEADER},gaps\na,0,9,8,3-5\nb,3,6,8,\n", 16),
        ("id,start,end,size,gaps\na,0,9,8,3-5\nb,3,5,8,\n", 8),
        (f"{HEADER},gaps\na,0,9,8,3-5@0:2\nb,3,5,6,\n", 8),
        (f"{HEADER},alignment\na,0,1,5,8\nb,0,1,5,8\n", 13),
    ],
)
def test_what_the_columns_mean(content, arena):
    assert gk.plan_buffers(saved(content), time_limit=0.2).arena_bytes == arena


def test_notes_name_what_may_be_a_mistake():
    unused, empty, total = gk.plan_buffers(saved(f"{HEADER},align\na,1,1,8,64\nTotal,1,1,8,64\n")).notes
    assert "'align'" in unused and "line 2" in empty and "line 3" in total


def test_kinds_of_record():
    names = HEADER.split(",")
    records = [record(1, 0, 1, 4.0), namedtuple("Row", names)(2, 0, 1, 4), make_dataclass("Row", names)(3, 0, 1, 4)]
    plan = gk.plan_buffers(records)
    assert (list(plan.offsets), plan.arena_bytes) == (["1", "2", "3"], 12)


@pytest.mark.parametrize("source", [5, [("a", 0, 1, 4)], [{"id": "a"}], [record(" a", 0, 1, 4)], "absent.csv"])
def test_bad_sources(source):
    with pytest.raises(gk.KilnError):
        gk.plan_buffers(source)


def test_a_group_whose_alignments_have_too_large_a_multiple_is_refused():
    buffers = [record("a", 0, 1, 8, alignment=2**31 - 1), record("b", 0, 1, 8, alignment=2**40)]
    with pytest.raises(gk.InputError, match="which is the limit"):
        gk.plan_buffers(buffers, groups=[["a", "b"]])


def test_groups():
    buffers = [record("a", 0, 1, 10), record("b", 1, 2, 8, alignment=8), record("c", 0, 2, 3), record("d", 2, 3, 3)]
    at = gk.plan_buffers(buffers, groups=[["a", "b"]], tight_groups=[["d", "c"]], time_limit=0.2).offsets
    assert (at["b"] - at["a"], at["b"] % 8, at["c"] - at["d"]) == (16, 0, 3)
    buffers[1]["offset"] = 64
    assert gk.plan_buffers(buffers, groups=[["a", "b"]], time_limit=0.2).offsets["a"] == 48


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["a", "b"]}, "lists of ids"),
        ({"groups": [["a", "z"]]}, "not a buffer"),
        ({"groups": [["a", "b"]], "tight_groups": [["b"]]}, "twice"),
        ({"groups": [["a", "c"]]}, "different pools"),
        ({"groups": [["a", "d"]]}, "start its group at -10"),
        ({"tight_groups": [["a", "b"]]}, "breaks its alignment"),
        ({"capacity": -1}, "whole number"),
        ({"capacity": {"srm": 8}}, "Did you mean 'sram'"),
        ({"capacity": {"sram": 7}}, "pool 'sram': proved impossible"),
        ({"time_limit": float("nan")}, "time limit"),
    ],
)
def test_bad_options(options, message):
    buffers = [record("a", 0, 1, 10), record("b", 0, 1, 8, alignment=8)]
    buffers += record("c", 0, 1, 8, pool="sram"), record("d", 0, 1, 8, offset=0)
    with pytest.raises(gk.OptionError, match=message):
        gk.plan_buffers(buffers, **options)


def random_rows(rng, count):
    rows = []
    for name in range(count):
        lower, size = rng.randrange(6), rng.randrange(6)
        upper = lower + rng.randrange(5)
        a, b = sorted(rng.choices(range(lower, upper + 1), k=2))
        first, last = sorted(rng.choices(range(size + 1), k=2))
        gaps, kept = rng.choice([("", range(size)), (f"{a}-{b}", ()), (f"{a}-{b}@{first}:{last}", range(first, last))])
        used = {(t, byte) for t in range(lower, upper) for byte in (kept if a <= t < b else range(size))}
        rows.append((record(name, lower, upper, size, gaps=gaps), used))
    return rows


def overlap(rows, offsets):
    cells = [{(t, offset + byte) for t, byte in used} for (_, used), offset in zip(rows, offsets)]
    return any(a & b for a, b in combinations(cells, 2))


def test_the_checker_agrees_with_counting_bytes():
    rng = random.Random(0)
    for _ in range(400):
        rows, offsets = random_rows(rng, 6), rng.choices(range(8), k=6)
        placed = [{**row, "offset": offset} for (row, _), offset in zip(rows, offsets)]
        if overlap(rows, offsets):
            with pytest.raises(gk.InputError, match="overlap"):
                check_buffers(placed)
        else:
            loads = [sum(t == now for _, used in rows for t, _ in used) for now in range(10)]
            assert check_buffers(placed).lower_bound_bytes == max(loads)


def test_random_plans_are_safe():
    rng = random.Random(1)
    for _ in range(30):
        rows = random_rows(rng, 8)
        buffers = [{**row, "alignment": rng.choice([1, 2, 3])} for row, _ in rows]
        plan = gk.plan_buffers(buffers, groups=[rng.sample(range(8), 3)], time_limit=0.02)
        assert not overlap(rows, plan.offsets.values())


@pytest.mark.parametrize("offsets", [(0, 0, 0), (-4096, 0, 2048)])
def test_a_wrong_answer_from_the_solver_is_caught(monkeypatch, offsets):
    solver_says(monkeypatch, "optimal", offsets)
    with pytest.raises(AssertionError, match="unsafe"):
        gk.plan_buffers(saved(CLEAN))


def test_the_command_plans_plots_and_checks(cli):
    saved(f"{HEADER},pool\na,0,2,8,sram\nb,0,2,32,dram\n")
    status, text = cli("in.csv -o out.csv --plot out.svg --capacity sram=8 --capacity dram=40 --json")
    report = json.loads(text)
    assert (status, report["arena_bytes"], report["pools"]["sram"]["capacity_bytes"]) == (0, 40, 8)
    assert [row["offset"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == ["0", "0"]
    assert {"lower bound 32", "capacity 40"} <= set(ElementTree.parse("out.svg").getroot().itertext())
    assert cli("out.csv --check")[0] == 0
    status, text = cli("out.csv --check --capacity 31")
    assert status == 1 and "'b' (line 3) ends at 32" in text


@pytest.mark.parametrize(
    ("options", "outcome", "message"),
    [
        ("--capacity 3071", "", "proved impossible in 3071 bytes: 3072 bytes are in use at time 1, by 'b' (line 3)"),
        ("--capacity 3072", "impossible", "proved impossible"),
        ("--capacity 3072", "not found", "not found in time"),
        ("--capacity 1.5", "", "not a whole number"),
        ("--capacity 1 --capacity 2", "", "once"),
        ("--plot in.csv", "", "would overwrite"),
        ("--plot out.csv", "", "two files"),
        ("--check", "", "Leave out -o"),
    ],
)
def test_a_failure_leaves_the_output_alone(cli, monkeypatch, options, outcome, message):
    solver_says(monkeypatch, outcome)
    Path("out.csv").write_text("old")
    status, text = cli(f"{saved(CLEAN)} -o out.csv {options}")
    assert (status, Path("out.csv").read_text()) == (1, "old")
    assert message in text and ("impossible" in text) == ("impossible" in message)


def test_planning_does_not_import_onnx():
    program = f"import sys, graphkiln.cli; graphkiln.plan_buffers({saved(CLEAN)!r}); assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
