"""Arrays that are more than their memory: PyTorch's tensors, and NumPy's masked arrays.

Neither library is imported. A program that holds such an array has imported it already.
"""

import sys
from typing import Any

from graphkiln.base.dtypes import Array, dtype_of


def is_tensor(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_lazy(tensor: Any) -> bool:
    """Whether a tensor's memory holds something other than its elements."""
    dense = tensor.layout is sys.modules["torch"].strided
    return not dense or tensor.is_neg() or tensor.is_conj() or bool(tensor._is_zerotensor())


def tensor_elements(tensor: Any) -> Array:
    """The tensor's own memory, with its strides, unless it is lazy. DLPack would drop a pending negation."""
    torch, dtype = sys.modules["torch"], dtype_of(str(tensor.dtype).removeprefix("torch."))
    plain = tensor.detach()
    if is_lazy(plain):
        zeros = plain._is_zerotensor()
        plain = torch.zeros(plain.shape, dtype=plain.dtype) if zeros else plain.to_dense().resolve_neg()
    array: Array = (plain.view(getattr(torch, dtype.storage.name)) if dtype.is_coded else plain).numpy()
    return array.view(dtype.numpy) if dtype.is_coded else array


def note_write(tensor: Any) -> None:
    """Tell autograd that the tensor changes, as PyTorch's own operators do."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)


def has_masked(item: object) -> bool:
    """Whether a masked array, alone or in nested lists, hides any element."""
    if (ma := sys.modules.get("numpy.ma")) is None:
        return False
    if isinstance(item, list | tuple):
        return not set(map(type, item)) <= {int, float} and any(map(has_masked, item))
    return isinstance(item, ma.MaskedArray) and bool(ma.is_masked(item))
