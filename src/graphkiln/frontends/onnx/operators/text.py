"""The operators on strings, and the counting of words."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, I64, STRING
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.base.patterns import compile_pattern
from graphkiln.frontends.onnx.registry import Strings, onnx_op
from graphkiln.graph import Value
from graphkiln.ops import text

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
