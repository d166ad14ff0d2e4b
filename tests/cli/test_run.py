from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import dense_reference, floats, packages_imported_by, pair


@pytest.mark.parametrize(
    "arguments",
    [
        "dense.kiln --input x.npz",
        "dense.onnx --input x.npz --dim batch=3 --threads 1",
        "renamed.bin --input x=x.npy",
        "dense.kiln -i x.npy",
        "dense.kiln -i seed=0.npz",
    ],
)
def test_run_writes_the_outputs(cli, arguments):
    x = floats(3, 8)
    np.save("x.npy", x)
    np.savez_compressed("seed=0.npz", x=x)
    Path("renamed.bin").write_bytes(Path("dense.kiln").read_bytes())
    assert cli(f"run {arguments} -o out.npz").status == 0
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], dense_reference(x), atol=1e-5)


def test_one_output_may_go_to_an_npy_file(cli):
    assert cli("run dense.kiln -i x.npz -o y.npy").status == 0
    assert np.load("y.npy").shape == (3, 300)


def test_without_an_output_file_it_prints_the_shapes(cli):
    assert "[3, 300]" in cli("run dense.kiln -i x.npz").out
    assert cli("run dense.kiln -i x.npz --json").json()["outputs"] == [
        {"name": "y", "dtype": "float32", "shape": [3, 300]}
    ]


@pytest.mark.parametrize("names", [("file", "allow_pickle"), ("/head/Add_output_0", "../gap:0")])
def test_awkward_output_names_survive(cli, names):
    model = pair()
    for node, output, name in zip(model.graph.node, model.graph.output, names):
        node.output[0] = output.name = name
    onnx.save(model, "named.onnx")
    np.savez("a.npz", a=np.float32([5]))
    np.save("b.npy", np.float32([2]))
    assert cli("run named.onnx -i a.npz -i b=b.npy -o out.npz").status == 0
    with np.load("out.npz") as outputs:
        assert [(name, x.item()) for name, x in outputs.items()] == list(zip(names, (7, 3)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dense.kiln", "missing input: 'x'"),
        ("dense.kiln -i absent.npz", "cannot read absent.npz"),
        ("dense.kiln -i empty.npz", "cannot read empty.npz"),
        ("dense.kiln -i cut.npz", "cannot read cut.npz"),
        ("dense.kiln -i x=cut.npy", "cannot read cut.npy"),
        ("dense.kiln -i x=x.npz", "x.npz is not an .npy file but an .npz file"),
        ("dense.kiln -i objects.npz", "pickled objects"),
        ("dense.kiln -i x=objects.npy", "pickled objects"),
        ("dense.kiln -i x=doubles.npy", "must be float32, not float64"),
        ("dense.kiln -i z=doubles.npy", "no input 'z'"),
        ("dense.kiln -i x.npz -i x=doubles.npy", "'x' is given twice"),
        ("pair.kiln -i doubles.npy -i x.npz", "NAME=doubles.npy"),
        ("dense.kiln -i x.npz --threads 0", "threads must be"),
        ("dense.kiln -i x.npz --no-fuse", "already compiled"),
        ("cut.kiln -i x.npz", "cut short"),
    ],
)
def test_a_failed_run_names_the_cause_and_leaves_the_output(cli, arguments, message):
    np.save("doubles.npy", np.zeros((3, 8)))
    np.save("objects.npy", np.array([{}]))
    np.savez("objects.npz", x=np.array([{}]))
    Path("empty.npz").touch()
    for whole in map(Path, ("x.npz", "doubles.npy", "dense.kiln")):
        whole.with_stem("cut").write_bytes(whole.read_bytes()[:-30])
    Path("out.npz").write_text("old")
    assert message in cli(f"run {arguments} -o out.npz").error()
    assert Path("out.npz").read_text() == "old"


@pytest.mark.parametrize("output", ["dense.kiln", "x.npz"])
def test_the_output_may_not_replace_what_is_read(cli, output):
    assert "would overwrite" in cli(f"run dense.kiln -i x.npz -o {output}").error()


def test_two_outputs_do_not_fit_an_npy_file(cli):
    np.savez("ab.npz", a=floats(2), b=floats(2))
    assert "Name an .npz file" in cli("run pair.kiln -i ab.npz -o out.npy").error()


def test_running_a_kiln_file_leaves_the_compiler_unloaded(cli):
    program = "from graphkiln.cli import main\ntry: main()\nexcept SystemExit as stop: assert not stop.code"
    folders, outside = packages_imported_by(program, "run", "dense.kiln", "-i", "x.npz", "-o", "out.npz")
    assert folders == {"base", "symbolic", "format", "runtime", "tools", "cli"}
    assert not outside & {"onnx", "llvmlite"}
