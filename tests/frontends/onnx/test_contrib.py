"""The rest of ONNX Runtime's own operators: against its CPU kernels, or against PyTorch where it has none."""

import os

import numpy as np
import pytest
from contrib_cases import CASES, IMAGE, opset_for
from single_node import Fed, close, compiled, evaluated, model_of, noise

import graphkiln as gk

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")


def expected(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # With more, its quantised LSTM has a scale for each thread's sequences.
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def models(operator):
    return [
        model_of(operator, operands, count, opset_for(operator), given) for operands, count, given in CASES[operator]
    ]


def agrees(run, model, feed):
    got, want = run(model, feed), expected(model, feed)
    assert [y.dtype for y in got] == [y.dtype for y in want]
    close(got, want)
    assert all(np.array_equal(ours, theirs) for ours, theirs in zip(got, want) if theirs.dtype.kind in "iu")


def test_translations_agree_with_onnxruntime():
    for operator in CASES:
        for model, feed in models(operator):
            agrees(evaluated, model, feed)


@pytest.mark.parametrize("operator", CASES)
def test_generated_code_agrees_with_onnxruntime(operator):
    agrees(compiled, *models(operator)[-1])


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["DynamicQuantizeLSTM", "QAttention", "QLinearConv"])
def test_quantised_products_multiply_bytes(operator, tmp_path):
    gk.compile(models(f"com.microsoft.{operator}")[0][0], dump_ir=tmp_path, cache=False)
    (path,) = tmp_path.glob("*select_kernels*")
    products = [line for line in path.read_text().splitlines() if " = matmul(" in line or " = conv(" in line]
    assert products and all("int32[" in line.partition("=")[0] for line in products)


@pytest.mark.slow
def test_a_singular_matrix_has_no_inverse():
    model, feed = model_of("com.microsoft.Inverse", [Fed(np.float32([[[1, 2], [2, 4]], [[0, 2], [4, 0]]]))])
    for run in (evaluated, compiled):
        close(run(model, feed), [np.float32([np.full((2, 2), np.nan), [[0, 0.25], [0.5, 0]]])])


def test_operators_that_only_gpus_run():
    torch = pytest.importorskip("torch")
    f, x, vector = torch.nn.functional, torch.tensor(IMAGE.array), torch.tensor(noise(6))
    other, filters, rows = (torch.tensor(noise(*shape, seed=1)) for shape in (x.shape, (5, 3, 2, 6), (2, 6)))
    total = x + rows[:, None, None] + vector

    def channels_last(function, x, *rest):
        return function(x.movedim(-1, 1), *rest).movedim(1, -1)

    grouped = {"groups": 2, "activation": 1}
    for operator, operands, attributes, want in (
        ("BiasAdd", [vector, other], {}, [x + vector + other]),
        ("BiasSplitGelu", [vector], {}, [(x + vector)[..., :3] * f.gelu((x + vector)[..., 3:])]),
        ("GemmFastGelu", [rows.T, vector[:2]], {}, [f.gelu(x @ rows.T + vector[:2], approximate="tanh")]),
        ("BiasSoftmax", [other[:, :1, :1]], {"axis": 3, "is_inner_broadcast": 1}, [(x + other[:, :1, :1]).softmax(3)]),
        (
            "BiasSoftmax",
            [other[:1]],
            {"axis": 2, "is_inner_broadcast": 0},
            [(x + other[:1]).flatten(2).softmax(2).view_as(x)],
        ),
        (
            "NhwcConv",
            [filters],
            {"strides": [2, 1]},
            [channels_last(f.conv2d, x, filters.movedim(-1, 1), None, (2, 1))],
        ),
        (
            "GroupNorm",
            [vector[:4]] * 2,
            grouped | {"channels_last": 0},
            [f.silu(f.group_norm(x, 2, *[vector[:4]] * 2))],
        ),
        (
            "SkipGroupNorm",
            [*rows, rows, vector],
            grouped,
            [f.silu(channels_last(f.group_norm, total, 2, *rows)), total],
        ),
    ):
        model, feed = model_of(f"com.microsoft.{operator}", [Fed(IMAGE.array), *operands], len(want), **attributes)
        close(evaluated(model, feed), [y.numpy() for y in want])


@pytest.mark.parametrize(
    ("operator", "change", "message"),
    [
        ("FusedConv", {"activation": "Mish"}, "the activation 'Mish' is not supported"),
        ("FusedConv", {"activation_params": [0.5], "activation": "Clip"}, "Clip needs low and high"),
        ("QLinearSoftmax", {"opset": None}, "the attribute 'opset' is missing"),
        ("MoE", {"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ("MatMulBnb4", {"N": 6}, "cannot reshape"),
    ],
)
def test_what_cannot_be_honoured_is_named(operator, change, message):
    operands, count, given = CASES[f"com.microsoft.{operator}"][0]
    with pytest.raises(gk.KilnError, match=message):
        evaluated(*model_of(f"com.microsoft.{operator}", operands, count, 21, given | change))


def test_a_model_laid_out_for_one_processor_is_refused_with_advice():
    model, _ = model_of("com.microsoft.nchwc.ReorderInput", [IMAGE])
    model.opset_import.add(domain="com.microsoft.nchwc", version=1)
    with pytest.raises(gk.UnsupportedError, match=r"nchwc\.ReorderInput .* save it at ORT_ENABLE_EXTENDED"):
        gk.compile(model)
