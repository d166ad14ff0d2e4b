"""The source's names and operators survive compiling, with what became of each node."""

from pathlib import Path

import numpy as np
import torch
from oracle import normal, steps
from small_models import parse

import graphkiln as gk


def sources(model):
    return {source.name: source for source in model._variants[0].sources}


def fates(model):
    return {name: (source.operator, source.fate) for name, source in sources(model).items()}


def test_every_fate_of_an_onnx_node_survives_a_file(tmp_path):
    text = """g (float[n, 16] x, float[1] idle) => (float[n, 8] y) {
        [turn] wt = Transpose(w) [product] p = MatMul(x, wt) [clip] hidden = Relu(p) [again] twin = Relu(p)
        [same] s = Mul(twin, one) [both] b = Add(hidden, s) [size] shape = Shape(b) [look] r = Reshape(b, shape)
        [other] e = Exp(r) [pick] chosen = Where(yes, r, e) [last] y = MatMul(chosen, v)
        [unused] u = Neg(x) [glance] t = Transpose(x)
    }"""
    weights = {"w": normal(16, 16), "v": normal(16, 8), "one": np.float32(1), "yes": np.array(True), "spare": normal(2)}
    gk.compile(parse(text, **weights)).save(tmp_path / "model.kiln")
    model = gk.load(tmp_path / "model.kiln")
    assert fates(model) == {
        **dict.fromkeys(["w", "v", "one", "yes"], ("weight", "given")),
        "x": ("input", "given"),
        "idle": ("input", "given"),
        "spare": ("weight", "dead"),
        "turn": ("Transpose", "folded"),
        "product": ("MatMul", "computed"),
        "clip": ("Relu", "computed"),
        "again": ("Relu", "merged"),
        "same": ("Mul", "removed"),
        "both": ("Add", "computed"),
        "size": ("Shape", "folded"),
        "look": ("Reshape", "view"),
        "other": ("Exp", "removed"),
        "pick": ("Where", "removed"),
        "last": ("MatMul", "computed"),
        "unused": ("Neg", "dead"),
        "glance": ("Transpose", "dead"),
    }
    found = sources(model)
    assert [found[name].steps for name in ("turn", "again", "look", "v", "unused")] == [(0,), (0,), (1,), (1,), ()]
    (buffer,) = model._variants[0].buffers
    assert [found[name].tensors for name in ("clip", "both", "look")] == [
        (("hidden", None),),
        (("b", buffer.name),),
        (("r", buffer.name),),
    ]


def test_nodes_in_subgraphs():
    text = """g (float[4] x, bool c) => (float[4] y) {
        [choice] y = If(c) <
            then_branch = a () => (float[4] e) { [up] e = Exp(x) [idle] n = Neg(x) },
            else_branch = b () => (float[4] t) { [down] t = Tanh(x) }>
    }"""
    found = sources(model := gk.compile(parse(text)))
    assert found["choice/idle"].fate == "dead" and found["choice"].steps[-2:] == tuple(
        sorted(found["choice/up"].steps + found["choice/down"].steps)
    )
    assert [steps(model)[n].kind for n in found["choice/up"].steps] == ["exp"]


def test_a_shared_mask_is_credited_to_no_layer_and_buffers_differ_in_name():
    layer = """[scores{0}] s{0} = MatMul(x{0}, k) [masked{0}] m{0} = Add(s{0}, mask)
        [soft{0}] p{0} = Softmax(m{0}) [mix{0}] x{1} = MatMul(p{0}, v)"""
    text = f"""g (float[2, 96, 16] x0, float[2, 16, 96] k, float[2, 96, 16] v, float[96] hide) => (float[2, 96, 16] x2)
        {{ [scale] mask = Mul(hide, low) {layer.format(0, 1)} {layer.format(1, 2)} }}"""
    model = gk.compile(parse(text, low=np.float32(-3e38)))
    named = [{*step.nodes, *step.absorbed} for step in steps(model)]
    assert named[-2:] == [{f"{name}{n}" for name in ("scores", "masked", "soft", "mix")} for n in range(2)]
    assert set().union(*named[:-2]) == {"scale"}
    names = [buffer.name for buffer in model._variants[0].buffers]
    assert len(set(names)) == len(names) >= 3
    assert {x.name for step in steps(model)[:-1] for x in step.outputs} == set(names)


def test_a_padded_copy_does_not_pass_for_the_result():
    text = "g (float[1, 8, 5, 5] x) => (float[1, 8, 5, 5] y) { [c] a = Conv<pads=[1, 1, 1, 1]>(x, w) [r] y = Relu(a) }"
    found = sources(gk.compile(parse(text, w=normal(8, 8, 3, 3))))
    assert len(found["c"].steps) > 1 and found["c"].tensors == (("a", None),) and found["r"].tensors == (("y", "r"),)


def test_pytorch():
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8)

        def forward(self, x):
            return torch.nn.functional.hardtanh(self.norm(self.conv(x))).flatten(1).softmax(1)

    found = sources(gk.compile(torch.export.export(Module().eval(), (torch.ones(1, 8, 4, 4),))))
    assert (found["hardtanh"].operator, found["hardtanh"].fate) == ("aten.hardtanh.default", "computed")
    assert [name for name, _ in found["conv.weight"].tensors] == ["conv.weight", "p_conv_weight"]
    (conv,), (view,) = ([x for x in found.values() if word in x.operator] for word in ("conv", "view"))
    assert conv.steps == found["conv.weight"].steps and found["hardtanh"].steps[0] in conv.steps
    assert view.fate == "view" and found["x"].operator == "input"


def test_mindir():
    model = gk.compile(Path(__file__).parents[1] / "frontends/mindir/fixtures/lenet/model.mindir")
    convolutions = [x for x in sources(model).values() if x.operator == "Conv2D"]
    assert len(convolutions) == 2 and all(x.fate == "computed" and x.tensors for x in convolutions)
    assert all("conv" in steps(model)[x.steps[-1]].kind for x in convolutions)
    assert all(x.fate == "given" and x.steps for x in sources(model).values() if x.operator == "weight")


def test_a_loop_is_credited_to_its_call_and_not_to_the_nodes_near_it():
    model = gk.compile(Path(__file__).parents[1] / "frontends/mindir/fixtures/while_loop/model.mindir")
    working = [x for x in sources(model).values() if x.fate == "computed"]
    assert {x.operator for x in working} == {"call", "Less", "Switch", "Add", "MatMul", "BiasAdd", "Tanh"}


def test_the_builder():
    g = gk.Graph()
    x = g.input("x", "float32", (4, 8))
    np.exp(x)
    g.output("y", np.tanh(x.T) * np.sqrt(g.constant(np.float32(2))))
    assert dict(fates(gk.compile(g)).values()) == {
        "input": "given",
        "exp": "dead",
        "transpose": "view",
        "tanh": "computed",
        "constant": "folded",
        "sqrt": "folded",
        "multiply": "computed",
    }
