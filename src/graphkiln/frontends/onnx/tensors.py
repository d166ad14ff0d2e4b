"""From TensorProto to read-only arrays, none of which refers back to the model."""

import math
import mmap
import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from graphkiln.base import dtypes
from graphkiln.base.dtypes import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Array, DType
from graphkiln.base.errors import FileError, ModelError, UnsupportedError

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
    TensorProto.BFLOAT16: dtypes.BF16,
    TensorProto.FLOAT8E4M3FN: dtypes.F8E4M3FN,
    TensorProto.FLOAT8E4M3FNUZ: dtypes.F8E4M3FNUZ,
    TensorProto.FLOAT8E5M2: dtypes.F8E5M2,
    TensorProto.FLOAT8E5M2FNUZ: dtypes.F8E5M2FNUZ,
    TensorProto.FLOAT8E8M0: dtypes.F8E8M0,
    TensorProto.FLOAT4E2M1: dtypes.F4E2M1,
    TensorProto.INT4: dtypes.I4,
    TensorProto.UINT4: dtypes.U4,
    TensorProto.INT2: dtypes.I2,
    TensorProto.UINT2: dtypes.U2,
}


def element_type(code: int) -> DType:
    if code in ELEMENT_TYPES:
        return ELEMENT_TYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not the number of an element type")
    raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code).lower()} is not supported")


@dataclass(frozen=True)
class Storage:
    """The external data of the model at `path`, which is None for one in memory. Each file is mapped once."""

    path: Path | None
    mapped: dict[str, memoryview] = field(default_factory=dict)


def read_tensor(tensor: TensorProto | SparseTensorProto, storage: Storage) -> Array:
    """A tensor's elements. External ones stay in their mapped file; embedded ones are copied once."""
    array = _read_dense(tensor, storage) if isinstance(tensor, TensorProto) else _read_sparse(tensor, storage)
    array.flags.writeable = False
    return array


def _read_dense(tensor: TensorProto, storage: Storage) -> Array:
    dtype, shape = element_type(tensor.data_type), _shape(tensor)
    # Elements narrower than a byte are stored several to one, and `count` is then of bytes.
    together = 8 // dtype.bits if dtype.is_coded and dtype.bits < 8 else 1
    count = -(-math.prod(shape) // together)
    if tensor.HasField("segment"):
        raise UnsupportedError("tensors in segments are not supported")
    data: bytes | memoryview
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_bytes(tensor, count * dtype.itemsize, storage)
    elif not (data := tensor.raw_data):
        items = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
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
    shape, values, indices = _shape(tensor), _read_dense(tensor.values, storage), _read_dense(tensor.indices, storage)
    try:
        dense = np.zeros(shape, values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (IndexError, ValueError, MemoryError) as error:
        raise ModelError(f"the sparse tensor cannot be filled in: {error}") from None
    return dense


def _shape(tensor: TensorProto | SparseTensorProto) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    # NumPy refuses larger shapes even when they are empty.
    if len(shape) > 64 or any(n < 0 for n in shape) or math.prod(n for n in shape if n) >= 1 << 60:
        raise ModelError(f"{list(shape)} is not a possible shape")
    return shape


def _external_bytes(tensor: TensorProto, needed: int, storage: Storage) -> memoryview:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0 or not location or not isinstance(location, str) or "\0" in location:
        raise ModelError(f"{entries} does not describe external data")
    if location not in storage.mapped:
        storage.mapped[location] = _map(_locate(location, storage.path), location)
    data = storage.mapped[location]
    if offset + length > len(data):
        raise FileError(
            f"the external data file {location!r} is cut short: it has {len(data)} bytes, "
            f"and the tensor ends at {offset + length}"
        )
    return data[offset : offset + length]


def _locate(location: str, model: Path | None) -> Path:
    """The file that a model names. A model is untrusted, so it may name only what lies in its own folder."""
    if model is None:
        raise ModelError(
            f"its data is in the external file {location!r}, which a ModelProto cannot locate. Pass the model's path."
        )
    # Windows' rules know both separators, and so catch the paths of both systems.
    written = PureWindowsPath(location)
    if not written.anchor and ".." not in written.parts:
        real, real_model, folder = (Path(os.path.realpath(p)) for p in (model.parent / location, model, model.parent))
        # In a Hugging Face snapshot, the model and its data are both links into one folder of blobs.
        in_snapshot = real_model.parent.name == "blobs" and real.parent == real_model.parent
        if in_snapshot or real.is_relative_to(folder):
            return real
    raise ModelError(f"the external data {location!r} must be a relative path that stays inside the model's folder")


def _map(path: Path, location: str) -> memoryview:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block
            raise FileError(f"the external data {location!r} is not a regular file")
        with path.open("rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FileError(
            f"cannot read the external data file {location!r}: {error.strerror or error}. It belongs beside the model."
        ) from None
