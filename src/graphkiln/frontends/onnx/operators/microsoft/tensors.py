"""ONNX Runtime's operators for indexing, sampling, distances and hashing. Some are early forms of the standard's."""

from typing import Literal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I32, I64, STRING, U32, U64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.common.adapters import single
from graphkiln.frontends.onnx.operators import indexing, resampling
from graphkiln.frontends.onnx.operators.microsoft.operands import DOMAIN, floating, shaped, with_rank
from graphkiln.frontends.onnx.operators.shapes import range_
from graphkiln.frontends.onnx.registry import Ints, Offsets, onnx_op
from graphkiln.graph import Value
from graphkiln.ops import text
from graphkiln.ops.math import selection
from graphkiln.ops.math.arranging import unfold
from graphkiln.ops.primitives.movement import within
from graphkiln.ops.vision import roi_pooling
from graphkiln.symbolic import Shape

onnx_op("GatherND", domain=DOMAIN)(indexing.gather_nd)
onnx_op("GridSample", domain=DOMAIN)(resampling.grid_sample)
onnx_op("Inverse", domain=DOMAIN)(ops.inverse)
onnx_op("Trilu", domain=DOMAIN)(indexing.trilu)


@onnx_op("ExpandDims", domain=DOMAIN)
def expand_dims(x: Value, axis: Ints) -> Value:
    return ops.unsqueeze(x, [single(axis, "`axis`")])


@onnx_op("Pad", domain=DOMAIN)
def pad(x: Value, pads: Offsets, fill: Value | None = None, *, mode: indexing.PadMode = "constant") -> Value:
    return indexing.pad(x, pads, fill, mode=mode)


@onnx_op("Range", domain=DOMAIN)
def range_of(start: Value, limit: Value, delta: Value | None = None, *, scope: ops.Scope) -> Value:
    return range_(start, limit, ops.constant(1, start.dtype) if delta is None else delta, scope=scope)


@onnx_op("Unique", domain=DOMAIN)
def unique(x: Value, *, scope: ops.Scope) -> list[Value]:
    values, _, numbers, counts = selection.unique(with_rank(x, 1, "x"), None, False, scope)
    return [values, numbers, counts]


@onnx_op("UnfoldTensor", domain=DOMAIN)
def unfold_tensor(x: Value, *, dim: int = -1, size: int, step: int = 1) -> Value:
    axis, problem = ops.normalize_axis(dim, x.rank), f"cannot unfold {list(x.shape)} by {size} in steps of {step}"
    if size < 1 or step < 1:
        raise ModelError(problem)
    x = ops.require(x, sym.at_most(size, x.shape[axis]), problem)
    return unfold(x, axis, size, sym.maximum(x.shape[axis] - size, 0) // step + 1, step)


@onnx_op("NGramRepeatBlock", domain=DOMAIN)
def ngram_repeat_block(tokens: Value, scores: Value, *, ngram_size: int) -> Value:
    """Minus infinity for each token that would complete an n-gram that its sequence already has."""
    if ngram_size < 1:
        raise ModelError(f"`ngram_size` must be positive, not {ngram_size}")
    batch, length = with_rank(tokens, 2, "input_ids").shape
    scores = shaped(floating(scores), (batch, *with_rank(scores, 2, "scores").shape[1:]), "scores")
    count, stem = sym.maximum(length - ngram_size + 1, 0), ngram_size - 1
    stems = unfold(tokens, 1, stem, count)
    latest = ops.reindex(tokens, stems.shape, lambda b, _, j: (b, count + j))
    repeats = ops.equal(ops.reduce("add", ops.cast(ops.not_equal(stems, latest), I64), [2], keepdims=False), 0)
    ends = within(ops.where(repeats, ops.narrow(tokens, 1, stem, count), 0), scores.shape[1])
    marks = ops.scatter(ops.full(scores.shape, 0, I32), ops.cast(repeats, I32), lambda b, _: (b, ends), "add")
    return ops.where(marks > 0, float("-inf"), scores)


@onnx_op("CropAndResize", domain=DOMAIN)
def crop_and_resize(
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Shape,
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Value:
    nearest = mode == "nearest"
    return roi_pooling.crop_and_resize(
        floating(x), floating(rois), batch_indices, crop_size, nearest, extrapolation_value
    )


@onnx_op("CDist", domain=DOMAIN)
def cdist(a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Value:
    """From the differences. The shortcut through a matrix product loses the distance between near points."""
    b = shaped(b, (with_rank(b, 2, "B").shape[0], with_rank(a, 2, "A").shape[1]), "B")
    gaps = ops.unsqueeze(floating(a), [1]) - b
    squares = ops.reduce("add", gaps * gaps, [2], keepdims=False)
    return ops.sqrt(squares) if metric == "euclidean" else squares


@onnx_op("MurmurHash3", domain=DOMAIN)
def murmur_hash3(x: Value, *, positive: int = 1, seed: int = 0, scope: ops.Scope) -> Value:
    """Austin Appleby's 32-bit hash of each element's bytes."""
    if x.dtype is STRING:
        return ops.cast(text.each("hash", x, I64, scope, seed=seed % 2**32), U32 if positive == 1 else I32)
    if x.dtype.bits not in (32, 64):
        raise ModelError(f"it cannot hash {x.dtype}")

    def rotated(word: Value, bits: int) -> Value:
        return ops.shift_left(word, bits) | ops.shift_right(word, 32 - bits)

    whole, state = ops.bitcast(x, U32 if x.dtype.bits == 32 else U64), ops.constant(seed % 2**32, U32)
    for at in range(0, x.dtype.bits, 32):
        word = rotated(ops.cast(ops.shift_right(whole, at), U32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state ^ word, 13) * 5 + 0xE6546B64
    state ^= x.dtype.itemsize
    for bits, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ ops.shift_right(state, bits)) * factor
    return state if positive == 1 else ops.bitcast(state, I32)
