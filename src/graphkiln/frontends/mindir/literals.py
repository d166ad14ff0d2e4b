"""From tensors and attributes in a file to arrays, Python values and types."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Array, DType
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.common.files import Storage, stored_shape
from graphkiln.frontends.mindir.messages import Message
from graphkiln.frontends.mindir.trees import Token

_DTYPES = {1: F32, 2: U8, 3: I8, 4: U16, 5: I16, 6: I32, 7: I64, 9: BOOL, 10: F16, 11: F64, 12: U32, 13: U64}
_DTYPES |= {16: BF16, 17: F64}
_OTHER_DTYPES = {8: "string", 14: "complex64", 15: "complex128", 18: "qint4x2"}
_TYPED_FIELDS = {F32: "float_data", F64: "double_data", I64: "int64_data", U32: "uint64_data", U64: "uint64_data"}

# Kinds of attribute. Those below _TENSOR are scalars, numbered as element types are.
_STRING, _TENSOR, _TENSORS, _TUPLE, _LIST, _UMONAD, _IOMONAD, _NONE, _SCALAR = 8, 17, 19, 20, 21, 23, 24, 25, 39
_FUNCTOR = 38
_OTHER_KINDS = {22: "a dictionary", 30: "a CSR tensor", 31: "a COO tensor", 32: "a row tensor", 33: "a Python class"}


def element_type(code: int) -> DType:
    if code in _OTHER_DTYPES:
        raise UnsupportedError(f"the element type {_OTHER_DTYPES[code]} is not supported")
    if code not in _DTYPES:
        raise ModelError(f"{code} is not the number of an element type")
    return _DTYPES[code]


def read_tensor(tensor: Message, storage: Storage) -> Array:
    """A tensor's elements, read-only. External ones stay in their mapped file."""
    dtype, shape = element_type(tensor.data_type), stored_shape(tensor.dims)
    count = math.prod(shape)
    if tensor.compression_type:
        raise UnsupportedError("compressed tensors are not supported")
    data: bytes | memoryview
    if tensor.HasField("external_data"):
        place = tensor.external_data
        data = storage.read(place.location, place.offset, place.length)
    elif not (data := tensor.raw_data):
        items = getattr(tensor, _TYPED_FIELDS.get(dtype, "int32_data"))
        # Floats of 16 bits are stored as bit patterns.
        stored = np.uint16 if dtype in (F16, BF16) else dtype.numpy
        data = np.array(items, np.uint64 if dtype is U64 else None).astype(stored).tobytes()
    if len(data) != count * dtype.itemsize:
        raise ModelError(f"{dtype}{list(shape)} needs {count * dtype.itemsize} bytes, but the tensor has {len(data)}")
    return np.frombuffer(data, dtype.numpy).reshape(shape)


def read_literal(attribute: Message, storage: Storage) -> Any:
    kind = attribute.type
    if kind in (_TUPLE, _LIST):
        return tuple(read_literal(item, storage) for item in attribute.values)
    if kind in (_TENSOR, _TENSORS):
        tensor = attribute.tensors[0] if attribute.tensors else attribute.t
        # A dtype is written as a tensor that has nothing else.
        if {field.name for field, _ in tensor.ListFields()} <= {"name", "data_type"}:
            return element_type(tensor.data_type)
        return ops.constant(read_tensor(tensor, storage))
    if kind == _FUNCTOR:
        return attribute.functor.name, *(read_literal(item, storage) for item in attribute.functor.values)
    if kind in (_UMONAD, _IOMONAD, _NONE):
        return None if kind == _NONE else Token()
    # The items of a tuple use the plural fields.
    if kind == _STRING:
        return next(iter(attribute.strings), attribute.s).decode(errors="replace")
    if kind not in _DTYPES:
        raise UnsupportedError(f"{_OTHER_KINDS.get(kind, f'a value of kind {kind}')} is not supported")
    if (dtype := _DTYPES[kind]).is_float:
        return next(iter([*attribute.doubles, *attribute.floats]), attribute.d or attribute.f)
    number = next(iter(attribute.ints), attribute.i)
    return bool(number) if dtype is BOOL else number


@dataclass(frozen=True)
class Recorded:
    """The type that MindSpore inferred for a tensor or a host number. What it did not know is None."""

    code: int
    shape: tuple[int | None, ...] | None
    is_host: bool = False

    @property
    def dtype(self) -> DType:
        return element_type(self.code)


def read_type(attribute: Message) -> Any:
    """A Recorded, a tuple of types, or None for anything else."""
    if attribute.type in (_TUPLE, _LIST) and not attribute.seq_info.is_dyn_len:
        return tuple(map(read_type, attribute.values))
    if attribute.type == _SCALAR and attribute.tensors:
        return Recorded(attribute.tensors[0].data_type, (), is_host=True)
    return _tensor_type(attribute.tensors[0]) if attribute.type == _TENSORS and attribute.tensors else None


def port_type(port: Message) -> Any:
    if port.attr_info.type in (_UMONAD, _IOMONAD):
        return Token()
    return _tensor_type(port.tensor[0]) if port.tensor else read_type(port.attr_info)


def _tensor_type(tensor: Message) -> Recorded:
    return Recorded(tensor.data_type, None if -2 in tensor.dims else tuple(None if n < 0 else n for n in tensor.dims))
