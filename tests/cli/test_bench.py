import json
import os
from importlib.util import find_spec

import onnx
import pytest
from small_models import lookup, pair

BRIEFLY = "--seconds 0.005"


def test_bench_gives_percentiles_throughput_and_memory(cli):
    report = cli(f"bench dense.kiln -i x.npz --threads 2 --json {BRIEFLY}").json()
    latency, memory = report["latency"], report["memory"]
    assert 0 < latency["min_ms"] <= latency["p50_ms"] <= latency["p90_ms"] <= latency["p99_ms"]
    assert latency["runs_per_second"] == pytest.approx(1000 / latency["mean_ms"])
    assert 0 < memory["weight_bytes"] < memory["peak_resident_bytes"]
    assert (report["threads"], report["inputs"][0]["shape"]) == (2, [3, 8])


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ("dense.kiln", [1, 8]),
        ("dense.kiln --dim batch=6", [6, 8]),
        ("dense.kiln --shape x=7,8", [7, 8]),
        ("dense.onnx --dim batch=2:5", [5, 8]),
        ("lookup.onnx --shape ids=9", [9]),
    ],
)
def test_inputs_are_made_up_when_none_are_given(cli, arguments, shape):
    onnx.save(lookup(), "lookup.onnx")
    assert cli(f"bench {arguments} --json {BRIEFLY}").json()["inputs"][0]["shape"] == shape


def test_the_profile_covers_every_kernel(cli):
    profile = cli(f"bench dense.kiln --profile --json {BRIEFLY}").json()["profile"]
    kernels = cli("inspect dense.kiln --json").json()["kernels"]
    assert [(k["kind"], k["nodes"]) for k in profile] == [(k["kind"], k["nodes"]) for k in kernels]
    assert sum(kernel["share"] for kernel in profile) == pytest.approx(1)


def test_the_roofline_holds_each_kernel_against_the_limits(cli):
    found = cli(f"bench dense.kiln --roofline --json {BRIEFLY}").json()
    roofline = found["roofline"]
    for kernel, limit in zip(found["profile"], roofline["kernels"], strict=True):
        for share, peak, rate in (
            (limit["of_peak"], roofline["peaks"]["float32"], kernel["gflops_per_second"]),
            (limit["of_bandwidth"], roofline["gigabytes_per_second"], kernel["gigabytes_per_second"]),
        ):
            assert share == (pytest.approx(rate / peak) if peak else None)  # a busy machine has no limits to show
        assert 0 <= limit["waiting_ms"] <= kernel["ms"]
    assert "of bandwidth" in " ".join(cli(f"bench dense.kiln --roofline {BRIEFLY}").out.split())


def test_bench_as_text(cli):
    text = cli(f"bench dense.kiln --profile {BRIEFLY}").out
    assert all(part in text for part in ("p50", "p99", "runs/s", "arena", "Time by kind", "Time by kernel"))


@pytest.mark.skipif(find_spec("onnxruntime") is None, reason="onnxruntime is not installed")
@pytest.mark.parametrize("arguments", ["dense.onnx --dim batch=4", "pair.onnx --constant b=[1,2]"])
def test_against_onnxruntime(cli, monkeypatch, arguments):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    onnx.save(pair(), "pair.onnx")
    line = f"bench {arguments} --against onnxruntime --threads 1 {BRIEFLY}"
    against = cli(f"{line} --json").json()["against"]
    assert against["error"] < 1e-5 and against["speed_up"] > 0
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert "Speed-up over onnxruntime" in cli(line).out


def test_against_an_engine_that_is_not_installed(cli, monkeypatch):
    monkeypatch.setattr("graphkiln.tools.peers.find_spec", lambda name: None)
    assert "pip install onnxruntime" in cli("bench dense.onnx --against onnxruntime").error()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dense.onnx --against onnxrunner", "Did you mean 'onnxruntime'"),
        ("dense.kiln --against onnxruntime", "Give the .onnx file"),
        ("dense.kiln --seconds 0", "positive number of seconds"),
        ("dense.kiln --seconds nan", "positive number of seconds"),
        ("dense.kiln --dim rows=2", "no free size 'rows'"),
        ("dense.kiln --shape z=2,8", "no input 'z'"),
        ("dense.kiln --shape x=2,9", "cannot be [2, 9]"),
        ("dense.kiln --checked", "already compiled"),
        ("dense.kiln -i x.npz --dim batch=2", "already compiled"),
        ("pair.kiln -i x.npz", "no input 'x'"),
    ],
)
def test_a_bad_request_is_refused(cli, arguments, message):
    assert message in cli(f"bench {arguments}").error()


def test_bench_writes_a_trace(cli):
    cli(f"bench dense.kiln --trace trace.json {BRIEFLY}")
    with open("trace.json") as file:
        traced = {event["args"]["step"] for event in json.load(file)["traceEvents"] if event.get("cat") == "kernel"}
    assert traced == set(range(len(cli("inspect dense.kiln --json").json()["kernels"])))
