"""Casts and pointwise operators at the ends of their ranges, against PyTorch's eager results."""

import math
import platform

import torch
from torch.testing import assert_close

import graphkiln as gk
from graphkiln.frontends.torch.tensors import to_tensor

SIZES = [0, 1e-45, 1e-30, 0.3, 1.5, 130, 300, 470, 7e4, 2**24 + 2, 3e9, 1e19, 3e38, math.inf, math.nan]
X = torch.cat([torch.tensor(SIZES), -torch.tensor(SIZES)])


def agree(function, *args):
    module = type("Function", (torch.nn.Module,), {"forward": lambda _, *given: function(*given)})()
    results = gk.compile(torch.export.export(module, args)).run(args)
    for found, expected in zip(map(to_tensor, results.values()), function(*args), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def test_casts():
    floats = [getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    # What does not fit in an integer depends on the processor.
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64] * (platform.machine() == "x86_64")

    def casts(*tensors):
        return [x.to(dtype) for x in tensors for dtype in (*floats, *integers)]

    agree(casts, X, X.double(), X.bfloat16(), torch.tensor([0, -2, 300, 1100, -(2**40)]))


def test_ldexp_and_signs():
    def function(x, exponents):
        scaled = [torch.ldexp(y[:, None].expand(-1, len(exponents)), exponents) for y in (x, x.double(), x.half())]
        return [*scaled, x.signbit(), torch.ones_like(x).copysign(x), torch.lgamma(x.double() * 0 - 1e308)]

    agree(function, X, torch.tensor([0, 1, -3, 128, 130, -130, -150, 277, -277, 1030, -1080, 2200, -(2**31)]))
