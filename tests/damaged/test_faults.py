"""One small case for each kind of fault that damaged models have found."""

import logging

import numpy as np
import pytest
from frontends.mindir.models import build, literal, save
from single_node import Fed, model_of, noise
from small_models import dense

import graphkiln as gk
from graphkiln.base.errors import UnforeseenError
from graphkiln.frontends.mindir.registry import mindir_op


def refusal(source):
    with pytest.raises(gk.ModelError) as caught:
        gk.compile(source)
    assert not isinstance(caught.value, UnforeseenError)
    return str(caught.value)


@pytest.mark.parametrize(
    ("operator", "operands", "words"),
    [
        ("AffineGrid", [noise(2, 2, 3), np.array([2, 3, -5, 6])], "cannot have the shape"),
        ("GRU", [Fed(noise(2, 3, 3)), noise(1)[0], noise(1, 15, 5)], "must have three axes"),
        ("", [Fed(noise(2))], "no op_type"),
    ],
)
def test_an_onnx_node(operator, operands, words):
    assert words in refusal(model_of(operator, operands)[0])


def test_an_opset_beyond_32_bits():
    (model := dense()).opset_import.add(domain="com.microsoft", version=1 << 31)
    assert "not a possible opset" in refusal(model)


def mindir(*lines, **constants):
    """`x` is a matrix, `v` a vector, `s` a scalar, and `i` a vector of indices."""
    inputs = {"x": ("float32", [2, 4]), "v": ("float32", [4]), "s": ("float32", []), "i": ("int32", [2])}
    numbers = {"zero": 0, "one": 1, "nine": 9, "minus": -6, "huge": 1 << 62, "none": None, "no": False}
    return build([f"main x v s i; {'; '.join(lines)}"], inputs, **numbers, **constants)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("y = GLU x nine", "axis 9 is out of range"),
        ("y = GLU x none", "needs an integer, not None"),
        ("y = HShrink x main", "needs a number, not a function"),
        ("y = Add x main", "needs a tensor or a number"),
        ("y = Add i huge", "is not a value of int32"),
        ("y = Round x huge", "cannot round"),
        ("y = TrilExt v", "axis -2 is out of range"),
        ("y = Split x zero zero", "count must be positive"),
        ("t = MakeTuple; y = Concat t zero", "at least one tensor"),
        ("t = MakeTuple zero zero; y = Slice x t one", "`begin` has 2, `sizes` has 1"),
        ("t = MakeTuple one one one one; y = ReflectionPad2D v t", "cannot pad 2 axes"),
        ("y = SequenceAdd x x", "it cannot be a tensor"),
        ("y = InplaceIndexAddExt x none i x", "needs an integer"),
        ("y = ResizeBilinearV2 x one no", "the operator needs 4"),
        ("y = AdaptiveAvgPool2DGrad x minus", "cannot pool"),
        ("y = NLLLossGrad v s i v s one minus", "do not fit the scores"),
        ("y = Adam v v v s", "needs 7 inputs"),
        ("a = Neg y; y = Neg a", "has a cycle through"),
        ("y = Neg a; a = Neg x", "only a later node defines"),
        ("y = Neg x; y = Abs x", "2 values have the name 'y'"),
    ],
)
def test_a_mindir_node(tmp_path, lines, words):
    assert words in refusal(save(mindir(lines), tmp_path))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.functions.append(m.graph), "have the name 'main'"),
        (lambda m: m.primitives.add(name="Neg", op_type="Abs"), "two different primitives have the name 'Neg'"),
        (lambda m: literal(m.graph.node.add(output=["one"], op_type="Constant").attribute.add(), 2), "name 'one'"),
        (lambda m: m.graph.parameter.add(name="w", data_type=1, dims=[3], raw_data=b"12"), "'w': float32[3] needs 12"),
    ],
)
def test_a_mindir_file(tmp_path, change, words):
    change(model := mindir("y = Neg x"))
    assert words in refusal(save(model, tmp_path))


def test_the_last_resort_names_the_node_and_keeps_the_cause(tmp_path, monkeypatch):
    monkeypatch.setitem(mindir_op.adapters, ("Neg", None), lambda x: x.shape[7])
    with pytest.raises(gk.ModelError, match=r"node 'y' \(Neg\).*IndexError.*bug in graphkiln") as caught:
        gk.compile(save(mindir("y = Neg x"), tmp_path))
    assert isinstance(caught.value.__cause__, IndexError)


def test_pytorch_logs_no_traceback_for_a_program_with_bad_arguments(tmp_path, monkeypatch, caplog):
    import torch

    program = torch.export.export(torch.nn.Linear(4, 3), (torch.zeros(2, 4),))
    (node,) = (node for node in program.graph.nodes if node.op == "call_function")
    node.args = (node.args[0], node.args[2], node.args[1])
    torch.export.save(program, tmp_path / "bad.pt2")
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler])
    with pytest.raises(gk.ModelError, match="PyTorch cannot"):
        gk.compile(tmp_path / "bad.pt2")
    assert not [record for record in caplog.records if record.exc_info]
