"""Feature extraction, from ai.onnx.ml and the standard's own domain. Strings are not supported."""

from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import F32, F64, I64, Array
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Floats, Ints, onnx_op
from graphkiln.graph import Value

ML = "ai.onnx.ml"


@onnx_op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return ops.take(ops.unsqueeze(x, [0]) if x.rank == 1 else x, ops.reshape(indices, [indices.size]), -1)


@onnx_op("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.cast(ops.cast(x, F64) > threshold, x.dtype)


def _table(what: str, tensor: Array | None, floats: Floats, ints: Ints) -> Array:
    given = [t for t in (tensor, np.array(floats, np.float32), np.array(ints, np.int64)) if t is not None and t.size]
    if len(given) != 1:
        raise ModelError(f"it must have one list of {what}, not {len(given)}")
    return given[0].ravel()


@onnx_op("LabelEncoder", since=2, domain=ML)
def label_encoder(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Array | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: Array | None = None,
) -> Value:
    keys = ops.constant(_table("keys", keys_tensor, keys_floats, keys_int64s))
    values = ops.constant(_table("values", values_tensor, values_floats, values_int64s))
    if keys.shape != values.shape:
        raise ModelError(f"it has {keys.size} keys and {values.size} values")
    default = default_float if values.dtype.is_float else default_int64
    missing = ops.reshape(ops.constant(default if default_tensor is None else default_tensor, values.dtype), [1])
    x = ops.unsqueeze(x, [-1])
    matches = ops.equal(x, keys) | (ops.is_nan(x) & ops.is_nan(keys))
    # The last of equal keys wins, and -1 is the default.
    found = ops.reduce("max", ops.where(matches, ops.iota(keys.shape), -1), [-1], keepdims=False)
    return ops.take(ops.concat([values, missing], 0), found, 0)


@onnx_op("TfIdfVectorizer")
def tf_idf(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    pools = [pool_int64s[start:end] for start, end in zip(ngram_counts, (*ngram_counts[1:], None))]
    whole = all(len(pool) % n == 0 for n, pool in enumerate(pools, 1))
    grams = sum(len(pool) // n for n, pool in enumerate(pools, 1))
    if not whole or not grams or len(ngram_indexes) != grams or min(ngram_indexes) < 0:
        raise ModelError("the pool, ngram_counts and ngram_indexes do not agree")
    if x.rank not in (1, 2):
        raise ModelError(f"{list(x.shape)} is not a sequence or a batch of them")
    rows, counts = ops.cast(x if x.rank == 2 else ops.unsqueeze(x, [0]), I64), []
    skips = min(max_skip_count, rows.shape[1]) if isinstance(rows.shape[1], int) else max_skip_count
    for n, pool in enumerate(pools, 1):
        table = ops.constant(np.reshape(pool, (-1, n)), I64)
        steps = range(1, 2 if n == 1 else limits.parts(skips) + 2) if min_gram_length <= n <= max_gram_length else ()
        none = ops.full((rows.shape[0], len(pool) // n), 0, F32)
        counts.append(sum((_occurrences(rows, table, step) for step in steps), none))
    width, places = max(ngram_indexes) + 1, ops.constant(ngram_indexes, I64)
    zeros = ops.full((rows.shape[0], width), 0, F32)
    result = ops.scatter(zeros, ops.concat(counts, 1), lambda r, _: (r, places), "add")
    result = ops.minimum(result, 1) if mode == "IDF" else result
    if weights and mode != "TF":
        result *= ops.narrow(ops.pad(ops.constant(weights, F32), [(0, max(width - len(weights), 0))]), 0, 0, width)
    return ops.reshape(result, (*x.shape[:-1], width))


def _occurrences(rows: Value, grams: Value, step: int) -> Value:
    """How often each gram occurs in each row, with its words this far apart."""
    n = grams.shape[1]
    starts = sym.maximum(rows.shape[1] - (n - 1) * step, 0)
    words = ops.reindex(rows, (rows.shape[0], starts, 1, n), lambda r, start, _, j: (r, start + j * step))
    return ops.reduce("add", ops.reduce("min", ops.cast(ops.equal(words, grams), F32), [3]), [1, 3], keepdims=False)
