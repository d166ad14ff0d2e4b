"""`OrtValue`, which here is always a NumPy array, or a list or dict of them, in the host's memory."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphkiln.base.dtypes import Array, dtype_of
from graphkiln.ort import errors
from graphkiln.runtime.platform.memory import address_of

# ONNX's element types in the order of their numbers, from 1, and NumPy's names where they differ.
_ELEMENTS = (
    "float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64 complex64 complex128 bfloat16 "
    "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz"
).split()
_NUMPY = {"float": "float32", "double": "float64", "string": "object"}
_NAMES = [_NUMPY.get(name, name.replace("float8", "float8_")) for name in _ELEMENTS]


def numpy_type(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type, or the number of one of ONNX's."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    if not 0 < element_type <= len(_NAMES) or _NAMES[element_type - 1] == "object":
        raise errors.InvalidArgument(f"a value cannot be made with the element type {element_type}")
    return dtype_of(_NAMES[element_type - 1]).numpy


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise errors.NotImplemented(f"the device {device_type!r} is not supported by graphkiln.ort. Use 'cpu'.")


class OrtValue:
    def __init__(self, content: Any, type_: str | None = None) -> None:
        self._content, self._type = content, type_

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """It shares the array's memory, if that is contiguous."""
        require_cpu(device_type)
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OSTU":
            raise RuntimeError(f"an OrtValue is made from a NumPy array of numbers, not from {array!r:.40}")
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        return cls(np.asarray(data, order="C").view(numpy_type(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(shape, numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise RuntimeError(f"only a tensor can be had as an array, and this value is a {self.data_type()}")
        return self._content

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        new, old = np.asarray(data), self.numpy()
        if (new.dtype, new.size) != (old.dtype, old.size):
            raise RuntimeError(f"{old.dtype}{list(old.shape)} cannot be updated from {new.dtype}{list(new.shape)}")
        old[...] = new.reshape(old.shape)

    def data_ptr(self) -> int:
        return address_of(self.numpy())

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        return _NAMES.index(self.numpy().dtype.name) + 1

    def data_type(self) -> str:
        return f"tensor({_ELEMENTS[self.element_type() - 1]})" if self.is_tensor() else str(self._type)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and "seq(tensor" in str(self._type)

    def is_sparse_tensor(self) -> bool:
        return False


def content_of(x: Any) -> Any:
    return x._content if isinstance(x, OrtValue) else x
