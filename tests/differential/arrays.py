"""Element types, and random arrays of them."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float double bfloat16
float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz float8e8m0 float4e2m1 int4 uint4 int2 uint2"""
# By their names in the operators' schemas.
DTYPES = {
    f"tensor({name})": np.dtype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper())))
    for name in _NAMES.split()
}
BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BF16, *NARROW = DTYPES.values()
FLOATS = (F16, F32, F64, BF16)
_ALL_FLOATS = {dtype for dtype in DTYPES.values() if "float" in dtype.name}


def is_float(dtype):
    return dtype in _ALL_FLOATS


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def limits(dtype):
    return ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)


def random_array(rng, dtype, shape, style):
    """The styles are "plain", "coarse" (many ties and zeros), "positive", and "special" (with the type's extremes)."""
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    info = limits(dtype)
    if is_float(dtype):
        array = rng.integers(-4, 5, shape) / 2 if style == "coarse" else rng.standard_normal(shape)
        array = np.abs(array) + 0.25 if style == "positive" or info.min > 0 else array
        tiny, most = float(info.smallest_subnormal), float(info.max)
        specials = [np.nan, np.inf, -np.inf, -0.0, 0.0, tiny, -3 * tiny, most, -most, 1, -1, 0.5, 2.5, 90, -90, 1e4]
    else:
        most = 3 if style == "coarse" else 100
        array = rng.integers(1 if style == "positive" else max(info.min, -most), min(info.max, most) + 1, shape)
        specials = [info.min, info.max, info.min + 1, info.max - 1, 0, 1, -1 if info.min else info.max // 2 + 1]
    array = np.array(array).astype(dtype)
    if style == "special":
        few = rng.choice(np.array(specials, np.float64 if is_float(dtype) else dtype), 3).astype(dtype)
        chosen = np.asarray(rng.random(shape) < rng.choice([0.03, 0.2, 0.6]))
        array[chosen] = rng.choice(few, chosen.sum())
    return array
