"""The weights of a float16 or bfloat16 module keep their 16 bits."""

import pytest
import torch
from oracle import assert_close
from torch import nn

import graphkiln as gk


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.norm = nn.Embedding(200, 96), nn.Conv1d(96, 128, 2), nn.BatchNorm1d(128)
        self.projections = nn.ModuleList(nn.Linear(128, 128) for _ in range(4))
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, ids):
        x = self.norm(self.conv(self.table(ids).mT)).mT
        q, k, v = (layer(x).unflatten(-1, (4, 32)).transpose(1, 2) for layer in self.projections[:3])
        y = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.projections[3](y)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)], ids=str)
def test_tables_convolutions_and_linear_layers(dtype, rounding):
    torch.manual_seed(0)
    network, ids = Network().to(dtype).eval(), torch.randint(200, (2, 30))
    model = gk.compile(torch.export.export(network, (ids,)), checked=True)
    assert model.memory.weight_bytes < 1.1 * sum(x.nbytes for x in network.parameters())
    (result,) = model.run([ids.numpy()]).values()
    assert_close(result.astype("f4"), network.float()(ids).detach().numpy(), rounding)
