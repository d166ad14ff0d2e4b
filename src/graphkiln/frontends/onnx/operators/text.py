"""The operators on strings, and the counting of words."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.dtypes import BOOL, F32, I64, STRING, Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.base.patterns import compile_pattern
from graphkiln.frontends.onnx.registry import Floats, Ints, Strings, onnx_op
from graphkiln.graph import Value
from graphkiln.ops import text
from graphkiln.ops.math.searching import look_up

# In these languages, i and I are not each other's other case.
_OTHER_CASES = ("tr", "az")


@onnx_op("StringConcat")
def string_concat(a: Value, b: Value, *, scope: ops.Scope) -> Value:
    return text.joined(a, b, scope)


@onnx_op("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str, scope: ops.Scope) -> Value:
    compile_pattern(pattern)
    return ops.cast(text.each("match", x, I64, scope, pattern=pattern), BOOL)


@onnx_op("StringSplit")
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1, scope: ops.Scope) -> Sequence[Value]:
    return text.pieces("split", x, "", scope, delimiter=delimiter, most=maxsplit)


@onnx_op("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Strings = (),
    tokenexp: str = "",
    scope: ops.Scope,
) -> Value:
    if x.dtype is not STRING or x.rank not in (1, 2) or bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ModelError(
            "it needs a vector or matrix of strings, `separators` or `tokenexp`, and a `mincharnum` from 1"
        )
    for pattern in (*separators, tokenexp):
        compile_pattern(pattern)
    settings = {"token": tokenexp, "separators": separators, "shortest": mincharnum, "mark": bool(mark)}
    return text.pieces("tokenise", x, pad_value, scope, **settings)[0]


@onnx_op("StringNormalizer")
def string_normalizer(
    x: Value,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Strings = (),
    scope: ops.Scope,
) -> Value:
    if locale[:2] in _OTHER_CASES:
        raise UnsupportedError(f"the locale {locale!r} is not supported")
    if x.rank not in (1, 2):
        raise ModelError(f"it takes one row of strings, not {list(x.shape)}")

    def in_case(words: Value, upper: bool) -> Value:
        return text.each("case", words, STRING, scope, upper=upper, only_ascii=locale in ("C", "POSIX"))

    words = ops.squeeze(x, [0] * (x.rank - 1))
    if stopwords:
        pair = words, text.constant(stopwords, scope)
        given, unwanted = pair if is_case_sensitive else (in_case(each, upper=False) for each in pair)
        is_unwanted = ops.reduce("max", ops.equal(ops.unsqueeze(given, [1]), unwanted), [1], keepdims=False)
        words = ops.take(words, ops.nonzero(~is_unwanted, scope), 0)
        # With no word left, the result is one empty string.
        padded = ops.concat([words, text.constant(np.array([""], object), scope)], 0)
        words = ops.narrow(padded, 0, 0, sym.maximum(words.shape[0], 1))
    words = words if case_change_action == "NONE" else in_case(words, upper=case_change_action == "UPPER")
    return ops.unsqueeze(words, [0] * (x.rank - 1))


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
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
    scope: ops.Scope,
) -> Value:
    if (x.dtype is STRING) != bool(pool_strings) or x.rank not in (1, 2):
        raise ModelError(f"{x.type} is not a sequence, or a batch of them, of the type of its pool")
    pool = text.numbers(pool_strings, scope) if pool_strings else np.array(pool_int64s, np.int64)
    words, numbers = np.unique(pool, return_inverse=True)
    pools = [numbers[start:end] for start, end in zip(ngram_counts, (*ngram_counts[1:], None))]
    counts = [len(grams) // n for n, grams in enumerate(pools, 1)]
    whole = all(len(grams) % n == 0 for n, grams in enumerate(pools, 1))
    if not whole or not sum(counts) or len(ngram_indexes) != sum(counts) or min(ngram_indexes) < 0:
        raise ModelError("the pool, ngram_counts and ngram_indexes do not agree")
    rows, width = ops.unsqueeze(x, [0] * (2 - x.rank)), max(ngram_indexes) + 1
    limits.generate(4 * width, pool.nbytes)
    rows, length = look_up(rows, words, np.arange(len(words) + 1)), rows.shape[1]
    skips = min(max_skip_count, length) if isinstance(length, int) else max_skip_count
    found = [ops.narrow(rows, 1, 0, 0)]
    for n, (grams, columns) in enumerate(zip(pools, np.split(np.array(ngram_indexes), np.cumsum(counts))), 1):
        if len(grams) and min_gram_length <= n <= max_gram_length:
            for step in range(1, 2 if n == 1 else limits.parts(skips) + 2):
                found.append(_find_grams(rows, grams.reshape(-1, n), step, len(words), np.append(columns, width)))
    places, zeros = ops.concat(found, 1), ops.full((rows.shape[0], width + 1), 0, F32)
    result = ops.scatter(zeros, ops.full(places.shape, 1, F32), lambda row, _: (row, places), "add")
    result = ops.narrow(ops.minimum(result, 1) if mode == "IDF" else result, 1, 0, width)
    if weights and mode != "TF":
        if len(weights) != len(ngram_indexes):
            raise ModelError(f"it has {len(weights)} weights for {len(ngram_indexes)} grams")
        by_column = np.zeros(width, np.float32)
        by_column[list(ngram_indexes)] = weights
        result *= ops.constant(by_column)
    return ops.reshape(result, (*x.shape[:-1], width))


def _find_grams(rows: Value, grams: Array, step: int, unknown: int, columns: Array) -> Value:
    """The column of the gram that starts at each word and has its words this far apart, or else the last of `columns`.

    Words are numbers up to `unknown`. As in a trie, each further word leads from the number of a prefix to another.
    """
    starts = sym.maximum(rows.shape[1] - (grams.shape[1] - 1) * step, 0)
    seen, wanted = ops.narrow(rows, 1, 0, starts), grams[:, 0]
    for position in range(1, grams.shape[1]):
        prefixes, wanted = np.unique(wanted * (unknown + 1) + grams[:, position], return_inverse=True)
        longer = seen * (unknown + 1) + ops.narrow(rows, 1, position * step, starts)
        seen = look_up(longer, prefixes, np.arange(len(prefixes) + 1))
    return look_up(seen, wanted, columns)
