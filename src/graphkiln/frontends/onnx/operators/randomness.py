"""Random operators. The standard leaves the generator open, so a seed repeats this engine's numbers and no other's."""

import struct

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F64, I32, I64, DType
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.known import measure_entries, require_flag
from graphkiln.frontends.onnx.registry import Ints, onnx_op
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.symbolic import Shape


def _bits(seed: float | None) -> int | None:
    return None if seed is None else int.from_bytes(struct.pack("<d", seed), "little")


def _float_type(x: Value, dtype: int | None) -> DType:
    if not (result := x.dtype if dtype is None else element_type(dtype)).is_float:
        raise ModelError(f"it gives floats, not {result}")
    return result


def _blank(shape: Shape) -> Value:
    return ops.broadcast_to(ops.lift(0.0), shape)


@onnx_op("RandomUniform")
def random_uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None, scope: ops.Scope
) -> Value:
    return random_uniform_like(_blank(shape), dtype=dtype, low=low, high=high, seed=seed, scope=scope)


@onnx_op("RandomUniformLike")
def random_uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    scope: ops.Scope,
) -> Value:
    result = _float_type(x, dtype)
    fractions = ops.uniform(x.shape, result, _bits(seed), scope)
    y = ops.convert(fractions * high + (1 - fractions) * low, result)
    # Rounding may reach the end that is left out.
    return ops.where(ops.equal(y, ops.rounded(ops.lift(high, result))), low, y)


@onnx_op("RandomNormal")
def random_normal(
    *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None, scope: ops.Scope
) -> Value:
    return random_normal_like(_blank(shape), dtype=dtype, mean=mean, scale=scale, seed=seed, scope=scope)


@onnx_op("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    scope: ops.Scope,
) -> Value:
    result = _float_type(x, dtype)
    return ops.cast(ops.normal(x.shape, result, _bits(seed), scope) * scale + mean, result)


@onnx_op("Bernoulli")
def bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None, scope: ops.Scope) -> Value:
    hits = ops.uniform(x.shape, x.dtype, _bits(seed), scope) < ops.widen(x)
    return ops.cast(hits, x.dtype if dtype is None else element_type(dtype))


@onnx_op("Multinomial")
def multinomial(
    x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, scope: ops.Scope
) -> Value:
    problem = f"cannot draw {sample_size} samples from each row of {list(x.shape)}"
    if x.rank != 2 or sample_size < 0:
        raise ModelError(problem)
    if (result := element_type(dtype)) not in (I32, I64):
        raise ModelError(f"it gives int32 or int64, not {result}")
    batch, classes = x.shape
    x = ops.cast(ops.require(x, sym.at_most(1, classes), problem), F64)
    running = ops.cumulate("add", ops.exp(x - ops.reduce("max", x, [1])), 1)
    draws = ops.uniform((batch, sample_size), F64, _bits(seed), scope) * ops.narrow(running, 1, classes - 1, 1)
    passed = ops.unsqueeze(running, [1]) <= ops.unsqueeze(draws, [2])
    return ops.reduce("add", ops.cast(passed, result), [2], keepdims=False)


@onnx_op("Dropout", since=7, until=12)
def dropout_by_attribute(x: Value, *, ratio: float = 0.5, opset: int) -> list[Value]:
    return [x, ops.full(x.shape, 1, BOOL if opset >= 10 else x.dtype)]


@onnx_op("Dropout", since=12)
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    scope: ops.Scope,
) -> list[Value]:
    training = ops.lift(False) if training_mode is None else ops.reshape(training_mode, ())
    ratio = ops.lift(0.5) if ratio is None else ops.reshape(ratio, ())
    if 0 in (ops.scalar_of(training), ops.scalar_of(ratio)):
        return [x, ops.full(x.shape, 1, BOOL)]
    wide = ops.widen(x)
    ratio = ops.where(training, ops.cast(ratio, wide.dtype), 0)
    (flag,) = measure_entries([(ratio >= 0) & (ratio < 1)], scope)
    kept = require_flag(ops.uniform(x.shape, wide.dtype, seed, scope) >= ratio, flag, "`ratio` must be in [0, 1)")
    return [ops.cast(wide * ops.cast(kept, wide.dtype) / (1 - ratio), x.dtype), kept]
