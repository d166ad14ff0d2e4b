"""graphkiln.ort beside the module that it stands in for. Most tests run the same program on both."""

import inspect
import json
import os
import pty
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from beside_ort import assert_same, parse

import graphkiln as gk
from graphkiln import ort

X = np.arange(6, dtype=np.float32).reshape(3, 2)
DENSE = """(float[batch, 2] x, float[2] b) => (float[batch, 2] y, int64[2] shape)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {10, 20}> { p = MatMul(x, w) y = Add(p, b) shape = Shape(y) }"""
ENDLESS = """(int64 n) => (float y) <bool go = {1}, float z = {0}> {
    y = Loop(n, go, z) <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c) w = Cos(v) }> }"""


def session(module, text=DENSE, options=None):
    (options := options or module.SessionOptions()).log_severity_level = 4
    return module.InferenceSession(parse(text).SerializeToString(), options)


def on_both(program):
    ours = program(ort)
    assert_same(ours, program(onnxruntime))
    return ours


def error_of(module, program):
    with pytest.raises(Exception) as raised:
        program(module)
    return type(raised.value).__name__


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=120, **options).stdout


def test_what_it_has_is_spelt_as_in_onnx_runtime():
    assert set(ort.__all__) - {"install"} <= {*dir(onnxruntime), *dir(onnxruntime.capi.onnxruntime_pybind11_state)}
    for name in ("InferenceSession", "IOBinding", "OrtValue"):
        for member, ours in inspect.getmembers(
            getattr(ort, name), lambda x: inspect.isfunction(x) or inspect.ismethod(x)
        ):
            if not member.startswith("_"):
                theirs = inspect.signature(getattr(getattr(onnxruntime, name), member)).parameters
                keywords = [
                    p.name for p in inspect.signature(ours).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
                ]
                assert keywords == [name for name in theirs if name in keywords], f"{name}.{member}"
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
        for member in (x for x in dir(theirs) if x[0] != "_" and not callable(getattr(theirs, x))):
            assert getattr(theirs, member) == getattr(ours, member) or int(getattr(theirs, member)) == getattr(
                ours, member
            )
        with pytest.raises(AttributeError):
            ours.intra_op_threads = 1


def test_it_describes_a_model_in_the_same_words():
    model = parse("""(float[batch, ?, 3] x, seq(int64[n]) s, map(string, float) m, optional(double[2]) o, string[] t,
        bool[1] u = {1}) => (y, seq(int64[n]) s, z) { y = Neg(x) r = Reshape(x, k)
        z = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2, 3]>(r) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, 3]), "k"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["batch", None, 3]))
    scores = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[2].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    model.producer_name, model.doc_string, model.graph.doc_string, model.model_version = "me", "é", "inner", 3
    model.metadata_props.add(key="character", value="a\nb")

    def described(module):
        made = module.InferenceSession(model.SerializeToString(), providers=[("CPUExecutionProvider", {})])
        arguments = *made.get_inputs(), *made.get_outputs(), *made.get_overridable_initializers()
        meta = {name: getattr(made.get_modelmeta(), name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"}
        return [(x.name, x.type, x.shape) for x in arguments], meta, made.get_providers(), made.get_provider_options()

    assert described(ort) == described(ort) == described(onnxruntime)


def test_feeds_and_fetches():
    def program(module):
        made, value = session(module), module.OrtValue.ortvalue_from_numpy(X)
        feeds = {"x": X}, {"x": X.tolist()}, {"x": X.T.copy().T}, {"x": value}, {"x": X[:0]}, {"x": X, "b": X[0]}
        results = [made.run(None, feed) for feed in feeds]
        values = made.run_with_ort_values(["y"], {"x": value})
        assert [(x.data_type(), x.shape(), x.element_type()) for x in values] == [("tensor(float)", [3, 2], 1)]
        return [*results, made.run(["shape", "y"], {"x": X}), made.run([], {"x": X}), values[0].numpy()]

    on_both(program)


@pytest.mark.parametrize(
    "program",
    [
        lambda module: session(module).run(None, {}),
        lambda module: session(module).run(None, {"x": X, "z": X}),
        lambda module: session(module).run(None, {"x": X.astype(float)}),
        lambda module: session(module).run(None, {"x": X.T}),
        lambda module: session(module).run(None, {"x": X[0]}),
        lambda module: session(module).run(["z"], {"x": X}),
        lambda module: session(module, "(float[n] x, int64 i) => (y) { y = Gather(x, i) }").run(
            None, {"x": X[0], "i": np.array(2)}
        ),
        lambda module: session(module, "(float[a, b] x) => (y) { y = MatMul(x, x) }").run(None, {"x": X}),
        lambda module: session(module, "(bool[2] x) => (y) { y = Cos(x) }"),
        lambda module: module.InferenceSession("no such file.onnx"),
        lambda module: module.InferenceSession(b"\x08\x07\xff\xff not a model"),
        lambda module: module.InferenceSession(3),
        lambda module: module.SessionOptions().get_session_config_entry("unset"),
    ],
)
def test_errors_have_the_same_classes(program):
    assert error_of(ort, program) == error_of(onnxruntime, program)


def test_options_that_change_results_are_honoured():
    def program(module):
        options, weight = module.SessionOptions(), module.OrtValue.ortvalue_from_numpy(X[:2])
        options.add_initializer("w", weight)
        options.add_free_dimension_override_by_name("batch", 3)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        made = session(module, options=options)
        assert made.get_inputs()[0].shape == made.get_outputs()[0].shape == [3, 2]
        assert error_of(module, lambda _: made.run(None, {"x": X[:1]})) == "InvalidArgument"
        return made.run(None, {"x": X})

    on_both(program)


def test_what_cannot_be_honoured_is_refused():
    options = ort.SessionOptions()
    for setting in (
        lambda: options.add_session_config_entry("session.set_denormal_as_zero", "1"),
        lambda: options.register_custom_ops_library("libops.so"),
        lambda: ort.OrtValue.ortvalue_from_numpy(X, "cuda"),
    ):
        with pytest.raises(gk.KilnError, match="not supported"):
            setting()
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session(ort).set_providers(["CUDAExecutionProvider", "CPUExecutionProvider"])


def test_a_seed_repeats_random_numbers(monkeypatch):
    def draws(seed):
        monkeypatch.setattr(ort.session, "_seed", None)
        ort.set_seed(seed)
        return session(ort, "(float[8] x) => (y) { y = RandomNormalLike(x) }").run(None, {"x": np.zeros(8, "f")})[0]

    assert draws(1).tolist() == draws(1).tolist() != draws(2).tolist()


def test_the_files_that_options_ask_for_are_written(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "times")
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    made = session(ort, options=options)
    assert_same(made.run(None, {"x": X}), onnxruntime.InferenceSession(tmp_path / "again.onnx").run(None, {"x": X}))
    with open(made.end_profiling()) as file:
        assert any(event.get("cat") == "kernel" for event in json.load(file)["traceEvents"])


def test_binding():
    def program(module):
        made, x, y, results = session(module), X.copy(), np.zeros_like(X), []
        binding = made.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("shape")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        for _ in range(2):
            made.run_with_iobinding(binding)
            results += [y.copy(), binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy().copy()]
            x += 1
        state = module.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
        binding.clear_binding_outputs()
        binding.bind_cpu_input("x", X)
        binding.bind_ortvalue_output("y", state)
        made.run_with_iobinding(binding)
        binding.bind_cpu_input("x", X[:1])
        assert error_of(module, lambda _: made.run_with_iobinding(binding)) == "RuntimeError"
        return results

    on_both(program)


def test_an_output_may_be_bound_to_an_input():
    made, state = session(ort), ort.OrtValue.ortvalue_from_numpy(X.copy())
    binding = made.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    made.run_with_iobinding(binding)
    assert_same(state.numpy(), made.run(["y"], {"x": X})[0])


def test_runs_overlap_and_can_be_terminated():
    made, options, ended, reports = session(ort, ENDLESS), ort.RunOptions(), threading.Event(), []
    made.run_async(
        None, {"n": np.array(1 << 60)}, lambda *report: (reports.append(report), ended.set()), "long", options
    )
    while not options._running:
        ended.wait(0.001)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: made.run(None, {"n": np.array(n % 2)})[0].item(), range(40)))
    assert results == [0, 1] * 20 and not ended.is_set()
    options.terminate = True
    assert ended.wait(60) and reports[0][:2] == ([], "long") and "terminate" in reports[0][2]
    with pytest.raises(ort.Fail, match="terminate"):
        made.run(None, {"n": np.array(1)}, options)
    options.terminate = False
    ended.clear()
    made.run_async(["y"], {"n": np.array(1)}, lambda *report: (reports.append(report), ended.set()), None, options)
    assert ended.wait(60) and reports[1] == ([1], None, "")


@pytest.mark.parametrize("declared", ["float[n, 2]", "float[]"])
def test_a_session_outlives_its_file(tmp_path, declared):
    onnx.save(parse(f"({declared} a, {declared} b) => (y) {{ y = Concat<axis=0>(a, b) }}"), path := tmp_path / "m.onnx")
    made = ort.InferenceSession(path)
    path.unlink()
    onnx.save(parse(DENSE), path)
    assert made.run(None, {"a": X, "b": X[:1]})[0].shape == (4, 2)


def test_a_second_start_needs_no_compiler_and_only_the_first_shows_progress(tmp_path):
    onnx.save(parse("(float[n, 2] x, int64 axis) => (y) { y = CumSum(x, axis) }"), tmp_path / "m.onnx")
    script = """if 1:
        import sys, graphkiln.ort
        graphkiln.ort.install()
        import onnxruntime
        from importlib.util import find_spec
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert InvalidArgument is graphkiln.ort.InvalidArgument and find_spec("onnxruntime")
        print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {"x": [[1, 2]], "axis": 1})[0].tolist())
        print([name for name in ("llvmlite", "google.protobuf", "graphkiln.ops") if name in sys.modules])
        print("ended", file=sys.stderr)
    """
    printed, shown = [], []
    for _ in range(2):
        screen, terminal = pty.openpty()
        printed.append(python(script, tmp_path / "m.onnx", stderr=terminal).splitlines())
        shown.append(os.read(screen, 1 << 16).decode())
        os.close(screen), os.close(terminal)
    assert printed[0][0] == printed[1][0] == "[[1.0, 3.0]]" and printed[1][1] == "[]"
    assert "compiling 'm.onnx'" in shown[0] and shown[1].strip() == "ended"
