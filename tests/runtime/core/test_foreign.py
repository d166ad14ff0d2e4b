"""PyTorch's tensors as feeds, variables and buffers for results."""

import ml_dtypes
import numpy as np
import pytest
import torch

import graphkiln as gk

Z = torch.tensor([1 + 2j, 3 - 4j, 0.5j])
TENSORS = {
    "negated": Z.conj().imag,
    "negated_bfloat16": Z.real.bfloat16()._neg_view(),
    "tracked": torch.nn.Parameter(Z.real.clone()) * 2,
    "zero": torch._efficientzerotensor(3),
    "sparse": Z.real.to_sparse(),
    "bfloat16": Z.imag.bfloat16(),
    "float8": Z.imag.to(torch.float8_e4m3fn),
}


@pytest.fixture(scope="module")
def executor():
    g = gk.Graph()
    for name, tensor in TENSORS.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        g.output(f"{name}.copy", g.input(name, getattr(ml_dtypes, dtype, dtype), (3,)))
    with gk.Executor(gk.compile(g)) as executor:
        yield executor


def test_any_tensor_is_a_feed(executor):
    for tensor, result in zip(TENSORS.values(), executor.run(TENSORS).values()):
        assert result.astype(np.float32).tolist() == [tensor[n].float().item() for n in range(3)]
    for wrong, message in [(Z.conj(), "complex64"), (torch.ones(3, device="meta"), "meta")]:
        with pytest.raises(gk.InputError, match=f"'zero' cannot be read.*{message}"):
            executor.run(TENSORS | {"zero": wrong})


def test_results_go_into_tensors(executor):
    out = {"bfloat16.copy": torch.empty(3, dtype=torch.bfloat16), "negated.copy": torch.ones(3, requires_grad=True)}
    loss = out["negated.copy"].square().sum()
    executor.run(TENSORS, out=out)
    assert [x.tolist() for x in out.values()] == [[2, -4, 0.5], [-2, 4, -0.5]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for lazy in (torch.ones(3)._neg_view(), TENSORS["zero"], TENSORS["sparse"]):
        with pytest.raises(gk.InputError, match="cannot be written"):
            executor.run(TENSORS, out={"zero.copy": lazy})


def test_tensors_are_assigned_and_fitted():
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, dtype=torch.bfloat16))

        def forward(self, x):
            return self.total.add_(x).float().sum()

    with gk.Executor(gk.compile(torch.export.export(Total(), (TENSORS["bfloat16"],)))) as executor:
        executor.assign({"total": torch.nn.Parameter(TENSORS["bfloat16"])})
        executor.fit([[TENSORS["negated_bfloat16"]]] * 2)
        assert executor.variables["total"].astype(np.float32).tolist() == [0, -10, 0.5]
