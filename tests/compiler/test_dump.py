import os
import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from small_models import dense, floats, parse

import graphkiln as gk

HOSTILE = 'llvm.x"\n; \\00 é'


def test_every_stage_is_written_down_to_assembly(tmp_path):
    text = """g (float[4, 8] x, bool c) => (float[4, 8] y) {
        [soft] a = Softmax(x)
        y = If(c) <then_branch = t () => (float[4, 8] b) { b = Exp(a) }, else_branch = e () => (float[4, 8] d) { d = Neg(a) }>
    }"""  # noqa: E501
    model = parse(text)
    model.graph.node[1].name = HOSTILE
    gk.compile(model, dump_ir=tmp_path / "new" / "stages", target="x86-64-v3")
    files = {path.name[3:]: path.read_text() for path in sorted((tmp_path / "new" / "stages").iterdir())}
    assert [*files][:3] == ["read.graph", "widen_halves.graph", "simplify.graph"]
    assert [*files][-5:] == ["groups.txt", "plan.txt", "kernels.ll", "optimised.ll", "code.s"]
    assert "softmax(" in files["read.graph"] and "softmax(" not in files["decompose.graph"]
    assert "nodes 'soft'" in files["groups.txt"] and "case 1 of" in files["groups.txt"]
    assert re.search(r"buffer 'soft': 128 bytes in main at \d+, steps", files["plan.txt"])
    for name in ("kernels.ll", "optimised.ll"):
        llvm.parse_assembly(files[name]).verify()
    assert ":soft" in files["code.s"] and "ymm" in files["code.s"]


def test_each_variant_has_a_folder(tmp_path):
    gk.compile(dense(), dump_ir=tmp_path, gears=[{"batch": 2}], target=["x86-64-v3", "aarch64"])
    names = ["aarch64", "aarch64-batch=2", "x86-64-v3", "x86-64-v3-batch=2"]
    assert sorted(path.parent.name for path in tmp_path.glob("*/*code.s")) == names


def test_a_failure_leaves_the_stages_before_it(tmp_path):
    with pytest.raises(gk.OptionError):
        gk.compile(dense(), dump_ir=tmp_path, no_reuse=["no such node"])
    assert sorted(tmp_path.iterdir())[-1].name.endswith("groups.txt")
    with pytest.raises(gk.FileError, match="cannot make the folder"):
        gk.compile(dense(), dump_ir=sorted(tmp_path.iterdir())[0])


def test_kernels_carry_their_names_into_perf_on_request(tmp_path, monkeypatch):
    source, listing = dense(), Path(f"/tmp/perf-{os.getpid()}.map")
    source.graph.node[-1].name = "the/last " + HOSTILE
    gk.compile(source).save(tmp_path / "dense.kiln")
    listing.unlink(missing_ok=True)
    gk.load(tmp_path / "dense.kiln")
    assert not listing.exists()

    monkeypatch.setenv("GRAPHKILN_PERF_MAP", "1")
    try:
        gk.load(tmp_path / "dense.kiln").run([floats(2, 8)])
        rows = [line.split(" ") for line in listing.read_text().splitlines()]
    finally:
        listing.unlink()
    assert any(name.startswith("graphkiln:matmul:the/last") for _, _, name in rows)
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    executable = [[int(n, 16) for n in span.split("-")] for span, rights, *_ in maps if "x" in rights]
    for start, size, _ in rows:
        assert any(low <= int(start, 16) < int(start, 16) + int(size, 16) <= high for low, high in executable)
