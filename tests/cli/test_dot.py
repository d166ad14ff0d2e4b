import re
from pathlib import Path

import numpy as np
from oracle import graph_of, normal
from stateful_models import regression

import graphkiln as gk
from graphkiln import ops
from graphkiln.graph import label_new_nodes

STRING = r'"((?:[^"\\\n]|\\.)*)"'


def read(name):
    """The first line of each vertex's label, and the edges as (source, target, label)."""
    text = Path(f"graphs/{name}.dot").read_text()
    titles = {key: label.split("\\n")[0] for key, label in re.findall(rf"(?m)^ *{STRING} \[label={STRING}", text)}
    edges = re.findall(rf"{STRING} -> {STRING} \[label={STRING}", text)
    assert all(source in titles and target in titles for source, target, _ in edges)
    return titles, edges


def reached(edges, start):
    found = {start}
    while more := {target for source, target, _ in edges if source in found} - found:
        found |= more
    return found


def test_the_four_graphs_of_a_step(cli):
    regression(4, 1 << 20).save("step.kiln")
    assert "main.dot" in cli("inspect step.kiln --dot graphs").out
    titles, edges = read("main")
    (collective,) = (key for key, title in titles.items() if title.endswith("allreduce"))
    assert all(collective in reached(edges, f"input {n}") for n in range(3))
    ends = {titles[key] for key in reached(edges, collective) if not key.startswith("step")}
    assert ends == {"y0", "w", "b", "optimizer.momentum.w", "optimizer.momentum.b"}
    assert "float32[4, 6]" in {label for source, _, label in edges if source == "input 0"}

    titles, edges = read("init")
    assert {titles[b] for a, b, _ in edges if titles[a] == "zeros"} == {"optimizer.momentum.w", "optimizer.momentum.b"}
    for name, through in (("checkpoint", "safetensors file"), ("broadcast", "broadcast from rank 0")):
        titles, edges = read(name)
        assert {titles[key] for key in reached(edges, "variable 0")} >= {through, "w", "table", "optimizer.lr"}


def test_loops_branches_and_odd_names(cli):
    def body(i, y):
        return [i < 2, i + 1, *ops.branch(i, [lambda y: [ops.tanh(y)], lambda y: [y * y]], [y])]

    def function(x, i):
        _, y = ops.loop(i < 3, body, [i, x])
        label_new_nodes([joined := ops.concat([ops.matmul(y, y), ops.matmul(x, y)], 0)], 'a"] \\N &lt;\n')
        return joined

    gk.compile(graph_of(function, [normal(8, 8), np.array(0)])).save("loop.kiln")
    assert cli("inspect loop.kiln --dot graphs --json").json()["kernels"]
    titles, edges = read("main")
    text = Path("graphs/main.dot").read_text()
    assert {"while", "branch"} <= set(titles.values()) and text.count("subgraph") == 3 and "dashed" in text
    assert all("output 0" in reached(edges, key) for key, title in titles.items() if title.endswith(("tanh", "mul")))
    assert r"a\"] \\N &amp;lt;\\n" in text
    assert "no variables" in Path("graphs/init.dot").read_text()


def test_a_folder_that_cannot_be_made(cli):
    assert "cannot make the folder x.npz" in cli("inspect dense.kiln --dot x.npz").error()
