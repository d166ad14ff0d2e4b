import onnx
import pytest
from small_models import floats, parse

BYTES = 32 * 32 * 4


@pytest.fixture(autouse=True)
def towers(cli):
    text = """towers (float[n, 32] x) => (float[n, 32] y, float[n, 32] z) {
        [a] a = MatMul(x, u) [b] b = MatMul(a, u) [c] c = MatMul(b, u) y = MatMul(c, u)
        [d] d = MatMul(x, v) z = MatMul(d, v)
    }"""
    onnx.save(parse(text, u=floats(32, 32), v=floats(32, 32, seed=1)), "towers.onnx")


def inspect(cli, options):
    summary = cli(f"inspect towers.onnx --dim n=32 --memory --json {options}").json()
    return summary, {buffer["name"]: buffer for buffer in summary["buffers"]}


def test_streams_and_priority(cli):
    summary, buffers = inspect(cli, "--streams 2")
    assert {kernel["stream"] for kernel in summary["kernels"]} == {0, 1}
    assert buffers["a"]["streams"] != buffers["d"]["streams"]
    assert (summary["memory"]["arena_bytes"], summary["memory"]["without_reuse_bytes"]) == (3 * BYTES, 4 * BYTES)
    assert inspect(cli, "--streams 2 --priority memory")[0]["memory"]["arena_bytes"] == 2 * BYTES


def test_pools_pins_and_private_buffers(cli):
    _, buffers = inspect(cli, "--pool fast=a --pool fast=c --pin b=8192 --no-reuse d")
    assert [buffers[name]["memory"] for name in "abcd"] == ["fast", "main", "fast", "main"]
    assert (buffers["b"]["offset"], buffers["b"]["size"]) == (8192, BYTES)
    assert "not reused" in buffers["d"]["note"]


def test_lent_memory(cli):
    places = {buffer["memory"].split()[0] for buffer in inspect(cli, "--borrow-outputs")[1].values()}
    assert "output" in places and "input" not in places
    assert "donate= names 'y'" in cli("inspect towers.onnx --donate y").error()


def test_buffers_of_a_compiled_file_as_text_and_only_when_asked_for(cli):
    assert cli("compile towers.onnx -o towers.kiln").status == 0
    text = cli("inspect towers.kiln --memory").out
    assert all(part in text for part in ("stream", "without reuse", "Buffers", "at entry", "128", "0 to 1"))
    assert "Buffers" not in cli("inspect towers.kiln").out
    assert "buffers" not in cli("inspect towers.kiln --json").json()
    assert "n" in cli("inspect towers.kiln --memory --json").json()["buffers"][0]["size"]
    assert "no temporary buffers" in cli("inspect pair.kiln --memory").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--memory-limit 100", "Alive at the peak: 'a'"),
        ("--streams 0", "from 1 to 64"),
        ("--priority size", "no priority 'size'"),
        ("--pool fast", "NAME=NODE"),
        ("--pin a=-1", "NODE=OFFSET"),
        ("--pin a=0 --pin a=64", "twice"),
    ],
)
def test_refusals(cli, options, message):
    assert message in cli(f"inspect towers.onnx --dim n=32 {options}").error()
