import json
import re
from pathlib import Path

import numpy as np
import pytest
from oracle import graph_of, normal
from small_models import dense, parse

import graphkiln as gk
from graphkiln import ops
from graphkiln.graph import label_new_nodes
from graphkiln.runtime.core.executor import workspace_of


def contents(path="out.html"):
    return json.loads(re.search(r'application/json">(.*?)</script>', Path(path).read_text(encoding="utf-8"))[1])


def live_by_counting(pool, steps):
    used = np.zeros((steps, pool["arena"]), bool)
    for buffer in pool["buffers"]:
        for start, end in buffer["spans"]:
            used[start:end, buffer["offset"] : buffer["offset"] + buffer["size"]] = True
    return used.sum(1).tolist()


def live_as_drawn(pool, steps):
    return [next((n for start, n in reversed(pool["live"]) if start <= step), 0) for step in range(steps)]


def test_a_source_model_is_profiled_on_given_inputs(cli):
    found = cli("report dense.onnx -o out.html --input x.npz --threads 1 --dim batch=1:8 --json").json()
    assert found == {
        "output": "out.html",
        "file_bytes": Path("out.html").stat().st_size,
        "kernels": 1,
        "no_profile": None,
    }
    page = contents()
    (kernel,) = page["kernels"]
    assert (page["sizes"], page["profile"]["threads"], page["madeUp"]) == ([["batch", 3]], 1, False)
    assert kernel["ms"] > 0 and kernel["outputs"][0][1] == "float32[3, 300]" and len(kernel["nodes"]) == 3


def test_the_memory_of_free_sizes_pools_and_branches(cli):
    def function(x, i):
        label_new_nodes([a := ops.matmul(x, ops.constant(normal(16, 16)))], "apart")
        b = ops.matmul(a, ops.constant(normal(16, 16, seed=1)))
        (c,) = ops.branch(i, [lambda a, b: [ops.softmax(a, 1)], lambda a, b: [ops.softmax(b, 0) + 1]], [a, b])
        return ops.matmul(ops.matmul(c, ops.constant(normal(16, 32))), ops.constant(normal(32, 4)))

    graph = graph_of(function, [normal(5, 16), np.array(0)], [("n", 16), ()])
    model = gk.compile(graph, pools={"fast": ["apart"]})
    model.save("free.kiln")
    assert cli("report free.kiln -o out.html --dim n=48 --no-profile").out == "Wrote out.html. Open it in a browser.\n"
    page, executor = contents(), gk.Executor(model)
    executor.run([normal(48, 16), np.array(0)])
    assert [(pool["name"], pool["arena"]) for pool in page["pools"]] == [
        (name, arena.size) for name, arena in zip(("main", "fast"), workspace_of(executor).arenas(), strict=True)
    ]
    for pool in page["pools"]:
        live = live_by_counting(pool, len(page["kernels"]))
        assert live_as_drawn(pool, len(live)) == live and pool["bound"] == max(live)
        for buffer in pool["buffers"]:
            assert all(any(a <= n < b for a, b in buffer["spans"]) for n in buffer["writers"] + buffer["readers"])
    assert any(len(buffer["spans"]) == 2 for buffer in page["pools"][0]["buffers"])
    assert page["graph"]["blocks"] == ["arm 0", "arm 1"] and page["profile"] is None


def test_the_page_shows_the_gear_of_its_sizes(cli):
    gk.compile(dense(), gears=[{"batch": 4}]).save("gears.kiln")
    for batch, gears in ((4, [["batch", 4]]), (5, [])):
        assert cli(f"report gears.kiln -o out.html --no-profile --dim batch={batch}").status == 0
        assert contents()["gears"] == gears


def test_a_model_that_cannot_run_still_gets_a_page(cli):
    gk.compile(dense(), target="aarch64").save("arm.kiln")
    assert "compiled for aarch64" in cli("report arm.kiln -o out.html -i x.npz").out
    assert "compiled for aarch64" in contents()["noProfile"] and contents()["kernels"][0]["flops"] > 0

    text = "g (int64[4] a) => (int64[4] y) { d = Sub(a, one) [divide] y = Div(a, d) }"
    gk.compile(parse(text, one=np.array(1))).save("zero.kiln")
    why = cli("report zero.kiln -o out.html --json").json()["no_profile"]
    assert "divide" in why and "--input" in why and contents()["noProfile"] == why
    np.save("a.npy", np.ones(4, np.int64))
    assert "divide" in cli("report zero.kiln -o out.html -i a.npy").error()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dense.kiln -o dense.kiln", "would overwrite"),
        ("dense.kiln -o no/out.html", "no folder"),
        ("dense.kiln -o out.html --dim bach=2", "Did you mean 'batch'"),
        ("dense.kiln -o out.html --streams 2", "already compiled"),
        ("dense.kiln -o out.html --threads 0", "threads"),
        ("pair.kiln -o out.html -i x.npz --no-profile", "'x'"),
    ],
)
def test_a_mistake_leaves_the_old_page(cli, line, message):
    Path("out.html").write_text("old")
    assert message in cli(f"report {line}").error()
    assert Path("out.html").read_text() == "old"
