"""The operators of ai.onnx.ml that take or give maps."""

from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import F32, I64, STRING
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, Strings, onnx_op
from graphkiln.graph import Value
from graphkiln.ops import text
from graphkiln.ops.control.items import Item, Map
from graphkiln.ops.math.searching import look_up
from graphkiln.ops.primitives.checks import checked

ML = "ai.onnx.ml"


def _keys(numbers: Ints, strings: Strings, scope: ops.Scope) -> Value:
    if bool(numbers) == bool(strings):
        raise ModelError("it must have one list of keys, of integers or of strings")
    return text.constant(strings, scope) if strings else ops.constant(numbers, I64)


def _map(x: Item) -> Map:
    if not isinstance(x, Map) or x.values.rank != 1:
        raise ModelError("its input must be a map")
    return x


@onnx_op("ZipMap", domain=ML)
def zip_map(x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = (), scope: ops.Scope) -> Map:
    keys = _keys(classlabels_int64s, classlabels_strings, scope)
    rows = ops.unsqueeze(x, [0]) if x.rank == 1 else x
    problem = f"{list(x.shape)} is not one or more rows of {keys.size} scores"
    return Map(keys, ops.with_shape(rows, (*rows.shape[:1], keys.size), problem))


@onnx_op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Item, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = (), scope: ops.Scope
) -> Value:
    given, vocabulary = _map(x), _keys(int64_vocabulary, string_vocabulary, scope)
    if given.keys.dtype is not vocabulary.dtype:
        raise ModelError(f"its vocabulary has keys of {vocabulary.dtype}, and the map of {given.keys.dtype}")
    words = text.numbers(string_vocabulary, scope) if string_vocabulary else np.array(int64_vocabulary)
    distinct, places = np.unique(words, return_inverse=True)
    found = look_up(given.keys, distinct, np.arange(len(distinct) + 1))
    values = ops.scatter(ops.full([len(distinct) + 1], 0, given.values.dtype), given.values, lambda _: [found])
    return ops.unsqueeze(ops.take(values, ops.constant(places, I64), 0), [0])


@onnx_op("CastMap", domain=ML)
def cast_map(
    x: Item,
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
    scope: ops.Scope,
) -> Value:
    given, dtype = _map(x), {"TO_FLOAT": F32, "TO_STRING": STRING, "TO_INT64": I64}[cast_to]
    if given.keys.dtype is not I64:
        raise ModelError(f"the keys of its map must be int64, not {given.keys.dtype}")
    values, filler = given.values, text.constant(np.array("0.f"), scope) if dtype is STRING else ops.lift(0, dtype)
    if values.dtype is not dtype:
        values = text.parsed(values, dtype, scope) if values.dtype is STRING else values
        values = text.formatted(values, scope, ".6f") if dtype is STRING else ops.cast(values, dtype)
    if map_form == "DENSE":
        return ops.unsqueeze(ops.take(values, ops.sort(given.keys, 0)[1], 0), [0])
    places = checked(ops.minimum(given.keys, max_map), ops.reduce("min", given.keys) >= 0, "a key is negative")
    row = ops.scatter(ops.broadcast_to(filler, [max_map + 1]), values, lambda _: [places])
    return ops.unsqueeze(ops.narrow(row, 0, 0, max_map), [0])
