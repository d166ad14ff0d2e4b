"""gk.check of MindIR files. Its oracle is the import that `compile` makes."""

import shutil

import numpy as np
import pytest
from frontends.mindir.models import FIXTURES, build, save

import graphkiln as gk
from graphkiln.compiler.sources import read_source
from graphkiln.frontends.common.signature import Signature


@pytest.mark.parametrize("name", ["lenet", "while_loop", "assign_in_branch", "train_mlp_momentum", "recursion"])
def test_the_verdict_agrees_with_the_import(name):
    verdict = gk.check(path := FIXTURES / name / "model.mindir")
    if name == "recursion":
        with pytest.raises(gk.UnsupportedError) as caught:
            read_source(path, Signature())
        assert verdict.problems[0].what in str(caught.value)
    else:
        assert verdict.supported and not verdict.untried and read_source(path, Signature()).outputs


def test_translation_goes_on_past_failures(tmp_path):
    text = "main x axis; a = Odd x; b = Odd a; c = Cast b kind; y = ReLU c"
    model = build([text], {"x": ("float32", [2]), "axis": ("int64", [])}, kind=1)
    for node in model.graph.node[:4]:
        node.attribute.add(name="shape", type=19).tensors.add(data_type=1, dims=[2])
    model.graph.node[-1].attribute[0].type = 22
    assert {x.what: x.names for x in gk.check(save(model, tmp_path)).problems}["Odd"] == ("a", "b")
    assert "a dictionary is not supported" in gk.check(save(model, tmp_path)).problems[1].what


def test_types_and_operators_are_listed_together(tmp_path):
    model = build(["main x; y = Odd x w"], {"x": ("float32", [2])}, {"w": np.ones(2)})
    model.graph.parameter[0].data_type, model.graph.input[0].tensor[0].data_type = 14, 8
    found = {(x.what, x.where, x.names) for x in gk.check(save(model, tmp_path)).problems}
    assert found == {("complex64", "parameter", ("w",)), ("string", "input", ("x",)), ("Odd", "node", ("y",))}


def test_external_data_may_be_missing(tmp_path):
    verdict = gk.check(shutil.copy(FIXTURES / "external_data" / "model_graph.mindir", tmp_path / "MODEL.MINDIR"))
    assert verdict.supported and "data_0" in verdict.notes[0]
