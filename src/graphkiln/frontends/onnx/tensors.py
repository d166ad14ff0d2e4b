"""From TensorProto to read-only arrays, none of which refers back to the model."""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from graphkiln import ops
from graphkiln.base import dtypes, limits
from graphkiln.base.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, STRING, U8, U16, U32, U64, Array, DType
from graphkiln.base.errors import FileError, ModelError, UnsupportedError
from graphkiln.frontends.common.files import Storage, stored_shape
from graphkiln.frontends.common.read_without_weights import SMALL, Skimmed, unread
from graphkiln.frontends.onnx.standard import SparseTensorProto, TensorProto
from graphkiln.graph import Value
from graphkiln.ops import text

ELEMENT_TYPES: dict[int, DType] = {
    TensorProto.BOOL: BOOL,
    TensorProto.INT8: I8,
    TensorProto.INT16: I16,
    TensorProto.INT32: I32,
    TensorProto.INT64: I64,
    TensorProto.UINT8: U8,
    TensorProto.UINT16: U16,
    TensorProto.UINT32: U32,
    TensorProto.UINT64: U64,
    TensorProto.FLOAT16: F16,
    TensorProto.FLOAT: F32,
    TensorProto.DOUBLE: F64,
    TensorProto.STRING: STRING,
    TensorProto.BFLOAT16: dtypes.BF16,
    TensorProto.FLOAT8E4M3FN: dtypes.F8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ: dtypes.F8E4M3FNUZ,
    TensorProto.FLOAT8E5M2: dtypes.F8E5M2,
    TensorProto.FLOAT8E5M2FNUZ: dtypes.F8E5M2FNUZ,
    TensorProto.FLOAT8E8M0: dtypes.F8E8M0,
    TensorProto.FLOAT4E2M1: dtypes.F4E2M1,
    TensorProto.INT4: dtypes.I4,
    TensorProto.UINT4: dtypes.U4,
}
if hasattr(TensorProto, "INT2"):  # since onnx 1.21
    ELEMENT_TYPES |= {TensorProto.INT2: dtypes.I2, TensorProto.UINT2: dtypes.U2}
# Where a tensor that has no raw data keeps its elements, if not in `int32_data`.
_FIELDS = {F32: "float_data", F64: "double_data", I64: "int64_data", U32: "uint64_data", U64: "uint64_data"}


def element_type(code: int) -> DType:
    if code in ELEMENT_TYPES:
        return ELEMENT_TYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not the number of an element type")
    raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code).lower()} is not supported")


def read_tensor(tensor: TensorProto | SparseTensorProto, storage: Storage) -> Array:
    """A tensor's elements. External ones stay in their mapped file; embedded ones are copied once.

    Strings come as an array of objects.
    """
    array = _read_dense(tensor, storage) if isinstance(tensor, TensorProto) else _read_sparse(tensor, storage)
    array.flags.writeable = False
    return array


def as_constant(array: Array, scope: ops.Scope) -> Value:
    """Of what `read_tensor` gives."""
    return text.constant(array, scope) if array.dtype.hasobject else ops.constant(array)


def read_stand_in(tensor: TensorProto | SparseTensorProto, storage: Storage, scope: ops.Scope) -> Value:
    """A constant, or only its type if the tensor is large or its file is missing."""
    dense = tensor if isinstance(tensor, TensorProto) else tensor.values
    dtype, shape = element_type(dense.data_type), stored_shape(tensor.dims)
    external, large = dense.data_location == TensorProto.EXTERNAL, math.prod(shape) * dtype.itemsize > SMALL
    if large:
        # Mapping it tests its place and its length, and reads nothing unless elements must be unpacked.
        if external and dense is tensor and not (dtype.is_coded and dtype.bits < 8):
            read_tensor(tensor, storage)
        return unread(str(dense.name), dtype, shape)
    array = read_tensor(tensor, storage)
    absent = external and isinstance(storage, Skimmed) and storage.missing
    return unread(str(dense.name), dtype, shape) if absent else as_constant(array, scope)


def _read_dense(tensor: TensorProto, storage: Storage) -> Array:
    dtype, shape = element_type(tensor.data_type), stored_shape(tensor.dims)
    # Elements narrower than a byte are stored several to one, and `count` is then of bytes.
    together = 8 // dtype.bits if dtype.is_coded and dtype.bits < 8 else 1
    count = -(-math.prod(shape) // together)
    if tensor.HasField("segment"):
        raise UnsupportedError("tensors in segments are not supported")
    if dtype is STRING:
        if len(tensor.string_data) != count:
            raise ModelError(f"string{list(shape)} needs {count} elements, but it has {len(tensor.string_data)}")
        return np.array([x.decode(errors="replace") for x in tensor.string_data], object).reshape(shape)
    data: bytes | memoryview
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_bytes(tensor, count * dtype.itemsize, storage)
    elif not (data := tensor.raw_data):
        items = getattr(tensor, _FIELDS.get(dtype, "int32_data"))
        if len(items) != count:
            raise ModelError(f"{dtype}{list(shape)} needs {count} elements, but the tensor has {len(items)}")
        if dtype is not F16 and not dtype.is_coded:
            wide = np.uint64 if dtype in (U32, U64) else dtype.numpy if dtype.is_float else np.int64
            return np.array(items, wide).astype(dtype.numpy, copy=False).reshape(shape)
        data = np.array(items, np.int64).astype(f"u{dtype.itemsize}").tobytes()  # stored as bit patterns
    if len(data) != count * dtype.itemsize:
        raise ModelError(f"{dtype}{list(shape)} needs {count * dtype.itemsize} bytes, but the tensor has {len(data)}")
    if together == 1:
        return np.frombuffer(data, dtype.numpy).reshape(shape)
    codes = np.frombuffer(data, np.uint8)[:, None] >> np.arange(0, 8, dtype.bits, dtype="u1") & (1 << dtype.bits) - 1
    return codes.reshape(-1)[: math.prod(shape)].view(dtype.numpy).reshape(shape)


def _read_sparse(tensor: SparseTensorProto, storage: Storage) -> Array:
    shape, values, indices = (
        stored_shape(tensor.dims),
        _read_dense(tensor.values, storage),
        _read_dense(tensor.indices, storage),
    )
    limits.generate(math.prod(shape) * values.itemsize, values.nbytes + indices.nbytes)
    try:
        dense = np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (IndexError, ValueError) as error:
        raise ModelError(f"the sparse tensor cannot be filled in: {error}") from None
    return dense


def open_external_files(tensors: Iterable[TensorProto | SparseTensorProto], storage: Storage) -> None:
    """Those of weights that this compilation does not use belong to the model too, so no output may replace them."""
    for tensor in tensors:
        for part in (tensor.values, tensor.indices) if isinstance(tensor, SparseTensorProto) else (tensor,):
            for location in (entry.value for entry in part.external_data if entry.key == "location"):
                with suppress(ModelError, FileError):
                    storage.whole(location)


def _external_bytes(tensor: TensorProto, needed: int, storage: Storage) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    except ValueError:
        raise ModelError(f"{entries} does not describe external data") from None
    return storage.read(entries.get("location", ""), offset, length)
