"""gk.check of exported programs."""

import os

import pytest
import torch
from torch import nn

import graphkiln as gk


@torch.library.custom_op("checking::odd", mutates_args=())
def odd(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@odd.register_fake
def _(x):
    return torch.empty_like(x)


class Network(nn.Module):
    def __init__(self, strange):
        super().__init__()
        self.layer, self.strange = nn.Linear(64, 64), strange

    def forward(self, x):
        y = self.layer(x)
        return odd(odd(y)).to(torch.complex64) if self.strange else y


def test_a_file_is_checked_without_its_weights(tmp_path):
    network, path = Network(False), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(network, (torch.ones(2, 64),)), path)
    path = path.rename(tmp_path / os.fsdecode(b"caf\xe9 1.PT2"))
    assert gk.compile(path).outputs[0].shape == (2, 64)
    path.write_bytes(path.read_bytes().replace(network.layer.weight.detach().numpy().tobytes(), bytes(64 * 64 * 4)))
    assert gk.check(path).supported
    with pytest.raises(gk.ModelError, match="checksum"):
        gk.compile(path)


def test_translation_goes_on_past_an_unsupported_operator():
    program = torch.export.export(Network(True), (torch.ones(2, 64),))
    operator, output = gk.check(program).problems
    assert (operator.what, operator.names) == ("checking.odd.default", ("odd", "odd_1")) and "complex" in output.what
    with pytest.raises(gk.UnsupportedError, match=r"checking.odd.default: 2 nodes \('odd', 'odd_1'\)"):
        gk.compile(program)
