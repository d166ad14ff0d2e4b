"""Build the memory-bound benchmark graphs, in the same folder form as make_zoo.py.

    python benchmarks/make_fusion_suite.py [--out DIR] [NAME ...]

Each graph is written in elementary operators, as an exporter would leave it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from make_zoo import main
from torch import Tensor

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Shapes = Sequence[tuple[int, ...]]


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * gain + bias


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


def adam(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = 0.9 * mean + 0.1 * grad
    square = 0.999 * square.abs() + 0.001 * grad * grad
    return weight - 1e-3 * mean / (torch.sqrt(square) + 1e-8), mean, square


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    low = torch.maximum(a[:, None, :2], b[None, :, :2])
    high = torch.minimum(a[:, None, :2] + a[:, None, 2:].abs(), b[None, :, :2] + b[None, :, 2:].abs())
    side = torch.relu(high - low)
    overlap = side[..., 0] * side[..., 1]
    return overlap / ((a[:, 2] * a[:, 3]).abs()[:, None] + (b[:, 2] * b[:, 3]).abs()[None] - overlap + 1e-3)


# Each graph's function, and the shapes of its inputs.
GRAPHS: dict[str, tuple[Function, Shapes]] = {
    "bias_gelu": (lambda x, b: 0.5 * (x + b) * (1 + torch.erf((x + b) * 0.70710678)), [(512, 3072), (3072,)]),
    "residual_layer_norm": (lambda x, r, g, b: layer_norm(x + r, g, b), [(1024, 768), (1024, 768), (768,), (768,)]),
    "rms_norm": (lambda x, g: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * g, [(512, 2048), (2048,)]),
    "masked_softmax": (lambda s, m: torch.softmax(s * 0.125 + m, -1), [(2, 12, 256, 256), (2, 1, 1, 256)]),
    "swiglu": (lambda x: x[:, :2048] * torch.sigmoid(x[:, :2048]) * x[:, 2048:], [(512, 4096)]),
    "rotary": (rotary, [(1, 32, 512, 64), (512, 64), (512, 64)]),
    "adam": (adam, [(1 << 20,)] * 4),
    "box_iou": (box_iou, [(1000, 4), (1000, 4)]),
    "broadcast_short_rows": (lambda x, m, s: (x - m) * s, [(720, 1280, 3), (3,), (3,)]),
    "broadcast_channels": (
        lambda x, g, r: torch.relu(x * torch.sigmoid(g) + r),
        [(8, 512, 14, 14), (8, 512, 1, 1), (8, 512, 14, 14)],
    ),
    "broadcast_middle": (lambda a, b: torch.tanh(a + b), [(64, 1, 40, 7), (1, 100, 1, 7)]),
    "transpose_add": (lambda a, b: a.T * 2 + b, [(1024, 1024), (1024, 1024)]),
    "column_moments": (lambda x: (x.mean(0), (x * x).mean(0)), [(8192, 256)]),
}


class Graph(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.function(*inputs)


def build(function: Function, shapes: Shapes, folder: Path) -> None:
    feed = {f"x{i}": torch.randn(shape) for i, shape in enumerate(shapes)}
    torch.onnx.export(
        Graph(function).eval(),
        tuple(feed.values()),
        folder / "model.onnx",
        input_names=list(feed),
        opset_version=18,
        external_data=False,
        verbose=False,
    )
    np.savez(folder / "inputs.npz", **{k: v.numpy() for k, v in feed.items()})


if __name__ == "__main__":
    main({name: partial(build, *graph) for name, graph in GRAPHS.items()}, Path.home() / ".cache" / "graphkiln-fusion")
