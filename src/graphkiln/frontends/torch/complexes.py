"""Complex tensors. The graph has no such type, so while a program is read each is a pair of real tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphkiln import ops
from graphkiln.frontends.torch.tensors import to_array
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import select


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def map(self, change: Callable[[Value], Value]) -> "Complex":
        return Complex(change(self.real), change(self.imag))


def to_pairs(z: Complex) -> Value:
    """With the two parts along a new last axis, which is how PyTorch stores them."""
    return ops.concat([ops.unsqueeze(part, [-1]) for part in (z.real, z.imag)], -1)


def from_pairs(x: Value) -> Complex:
    return Complex(select(x, -1, 0), select(x, -1, 1))


def tensors_of(x: Any) -> list[Value]:
    """The real tensors in a node's result."""
    if isinstance(x, list | tuple):
        return [part for item in x for part in tensors_of(item)]
    if isinstance(x, Complex):
        return [x.real, x.imag]
    return [x] if isinstance(x, Value) else []


def is_complex(example: Any) -> bool:
    """Whether a tensor of PyTorch's is complex, or any of several."""
    if isinstance(example, list | tuple):
        return any(map(is_complex, example))
    return isinstance(example, torch.Tensor) and example.is_complex()


def constant_of(tensor: torch.Tensor, copy: bool = True) -> Value | Complex:
    """Without a copy, the tensor must not change until the graph has been compiled."""
    if tensor.is_complex():
        return Complex(*(ops.constant(to_array(part).copy()) for part in (tensor.real, tensor.imag)))
    return ops.constant(np.array(to_array(tensor), order="C", copy=copy or None))
