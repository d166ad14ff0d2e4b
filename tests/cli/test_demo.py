from graphkiln import ops


def test_the_demo_runs_convolution_and_attention(cli):
    demo = cli("demo --threads 2 --json").json()
    assert {"conv", "attention"} <= {kernel["kind"].split()[0] for kernel in demo["model"]["kernels"]}
    assert demo["error"] <= 1e-4 and demo["threads"] == 2


def test_the_demo_prints_kernels_arena_and_time(cli):
    outcome = cli("demo")
    assert outcome.status == 0
    assert all(word in outcome.out for word in ("Kernels", "arena", "Time", "matches"))


def test_the_demo_fails_if_the_result_differs(cli, monkeypatch):
    evaluate = ops.evaluate
    monkeypatch.setattr(ops, "evaluate", lambda *arguments: [1.01 * x for x in evaluate(*arguments)])
    assert "differs from its NumPy reference" in cli("demo").error()
