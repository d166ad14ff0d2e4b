"""Element types and tensors, between torch and NumPy. Nothing here copies."""

import warnings

import torch

from graphkiln.base.dtypes import Array, DType, dtype_of
from graphkiln.base.errors import UnsupportedError
from graphkiln.runtime.core.foreign import tensor_elements


def element_type(dtype: torch.dtype) -> DType:
    if dtype.is_complex:
        raise UnsupportedError(
            f"{str(dtype).removeprefix('torch.')} cannot be the type of an input, an output or a variable. "
            "Use torch.view_as_real and torch.view_as_complex at the module's edges."
        )
    return dtype_of(str(dtype).removeprefix("torch."))


def part_type(dtype: torch.dtype) -> DType:
    """The element type, or that of a complex number's parts."""
    return element_type(dtype.to_real())


def torch_type(dtype: DType) -> torch.dtype:
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype):
        raise UnsupportedError(f"PyTorch has no element type {dtype}")
    return found


def check_tensor(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise UnsupportedError(
            f"it is on the device {str(tensor.device)!r}. Move the module and its inputs to the CPU."
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not supported")


def to_array(tensor: torch.Tensor) -> Array:
    """The same memory, with the same strides."""
    check_tensor(tensor)
    element_type(tensor.dtype)
    return tensor_elements(tensor)


def to_tensor(array: Array) -> torch.Tensor:
    """The same memory, which must not be written to if the array is read-only."""
    dtype = dtype_of(array.dtype)
    if dtype.is_coded:
        return to_tensor(array.view(dtype.storage.numpy)).view(torch_type(dtype))
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)
