"""Names from a model stay text in the files that we write. The page, the CSV and the SVG have tests of their own."""

import json
import re

from hostile_names import NAMES, hostile_graph
from oracle import normal

import graphkiln as gk
from graphkiln.tools.dot import write_dot


def test_graphs_traces_tables_and_dumps(tmp_path):
    model, profiler = gk.compile(hostile_graph()), gk.Profiler()
    with gk.Executor(model, subscribers=[profiler, gk.TensorDumper(tmp_path / "a" / "dump")]) as executor:
        executor.run([normal(4, 16)])

    profiler.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert {node for event in events for node in event.get("args", {}).get("nodes", ())} == set(NAMES)

    lines = profiler.table().split("\n")
    assert len(lines) == 1 + len(NAMES) and all(line.isprintable() for line in lines)

    run = tmp_path / "a" / "dump" / "run-0000"
    index = [json.loads(line) for line in (run / "index.jsonl").read_text().splitlines()]
    assert set(tmp_path.rglob("*.npy")) == {run / entry["file"] for entry in index}
    assert all(re.fullmatch(r"[\w-]{1,100}\.npy", entry["file"], re.ASCII) for entry in index)
    assert {node for entry in index for node in entry.get("nodes", ())} == set(NAMES)

    text = write_dot(model, tmp_path)[0].read_text(encoding="utf-8")
    outside_strings = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", text)
    assert re.fullmatch(r"[\w\s=\[\]{}>-]*", outside_strings, re.ASCII) and "hacked" not in outside_strings
    assert all(line.isprintable() for line in text.split("\n")) and len(text) < 10_000
