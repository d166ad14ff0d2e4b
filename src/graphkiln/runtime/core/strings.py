"""The strings of one run, and the functions of them that generated code asks the host for.

This is the one part of a model that does not run as generated code. `ops/text.py` is the other side of it.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.base.patterns import compile_pattern

_TEXT = np.dtypes.StringDType()


class Strings:
    """The model's own strings, which `codes` numbers, and after those the ones that this run meets."""

    def __init__(self, own: Array, codes: Mapping[str, int]) -> None:
        self._own, self._own_codes, self._new = own, codes, dict[str, int]()
        # What strings have been cut into, until generated code has found room for the pieces.
        self._lists: list[Sequence[str]] = []
        self._lock = threading.Lock()

    def encode(self, texts: Iterable[str]) -> Array:
        own, new = self._own_codes, self._new
        return np.array([own[x] if x in own else new.setdefault(x, len(own) + len(new)) for x in texts], np.int64)

    def decode(self, codes: Array) -> Array:
        flat = codes.reshape(-1)
        texts = self._own.take(flat, mode="clip")
        if (is_new := flat >= len(self._own)).any():
            texts[is_new] = np.array(list(self._new), object)[flat[is_new] - len(self._own)]
        return texts.reshape(codes.shape)

    def call(self, call: int, operand: Array) -> Array:
        """The int64 result of the function that a string of the model's names. Streams may call at once."""
        name, settings = json.loads(self._own[call])
        with self._lock:
            if name == "format":
                texts = (format(x, settings["spec"]) for x in operand.view(settings["dtype"]).tolist())
                return self.encode(x.replace("nan", "NaN").replace("inf", "INF") for x in texts)
            if name == "spread":
                rows, padding = [self._lists[n] for n in operand[1:].tolist()], [settings["padding"]]
                return self.encode(x for row in rows for x in (*row, *padding * (int(operand[0]) - len(row))))
            result = _FUNCTIONS[name](self.decode(operand), **settings)
            if isinstance(result, list):
                self._lists += result
                return np.array([*range(len(self._lists) - len(result), len(self._lists)), *map(len, result)], np.int64)
            return self.encode(result.tolist()) if result.dtype == _TEXT else result.view(np.int64)


def _parse(texts: Array, dtype: str) -> Array:
    def read(text: str) -> float:
        if dtype == "float64":
            return float(text)
        whole, _, fraction = text.strip().partition(".")
        return int(whole) if not fraction.strip("0123456789") else int(float(text))

    try:
        return np.array([read(text) for text in texts], dtype)
    except (ValueError, OverflowError) as error:
        raise RunError(f"a string cannot be cast to a number: {error}") from None


class _Case(dict[int, str]):
    """A table for `translate`. As in C's locales, each character stays one, so the capital of ß is ß."""

    def __init__(self, upper: bool, only_ascii: bool) -> None:
        self._upper, self._only_ascii = upper, only_ascii

    def __missing__(self, code: int) -> str:
        old = chr(code)
        new = old if self._only_ascii and code > 127 else old.upper() if self._upper else old.lower()[0]
        return self.setdefault(code, new if len(new) == 1 else old)


def _change_case(texts: Array, upper: bool, only_ascii: bool) -> Array:
    table: Any = _Case(upper, only_ascii)
    return np.strings.translate(texts.astype(_TEXT), table)


def _split(texts: Array, delimiter: str, most: int) -> list[Sequence[str]]:
    return [(x if delimiter else x.strip()).split(delimiter or None, most) if x else [] for x in texts]


def _longest_matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    """The leftmost and then longest matches that are not empty. Python itself prefers the first alternative."""
    position, has_choices = 0, re.search(r"\||[^(]\?|\)[*+{]", pattern.pattern)
    while position < len(text) and (found := pattern.search(text, position)):
        start, end = found.span()
        for longer in range(len(text), end, -1) if has_choices else ():
            if pattern.fullmatch(text, start, longer):
                end = longer
                break
        if end > start:
            yield start, end
        position = max(end, start + 1)


def _tokenise(texts: Array, token: str, separators: Sequence[str], shortest: int, mark: bool) -> list[Sequence[str]]:
    def between(separator: str, text: str) -> Iterable[str]:
        ends = [0, *(n for span in _longest_matches(compile_pattern(separator), text) for n in span), len(text)]
        return (text[start:end] for start, end in zip(ends[::2], ends[1::2])) if separator else text

    def tokens(text: str) -> list[str]:
        found = [text[start:end] for start, end in _longest_matches(compile_pattern(token), text)] if token else [text]
        for separator in separators:
            found = [piece for part in found for piece in between(separator, part)]
        return [piece for piece in found if len(piece) >= shortest]

    rows = [tokens(text) for text in texts]
    return [["\x02", *row, "\x03"] if mark else row for row in rows] if any(rows) else [[]] * len(rows)


def _murmur_hash(text: str, seed: int) -> int:
    def rotated(word: int, bits: int) -> int:
        return (word << bits | (word & 0xFFFFFFFF) >> 32 - bits) & 0xFFFFFFFF

    data, state = text.encode(), seed
    for at in range(0, len(data), 4):
        state ^= rotated(int.from_bytes(data[at : at + 4], "little") * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state, 13) * 5 + 0xE6546B64 if at + 4 <= len(data) else state
    state = (state ^ len(data)) & 0xFFFFFFFF
    for bits, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> bits) * factor & 0xFFFFFFFF
    return state


# Each takes an array of objects, and gives strings, numbers of 64 bits, or a list of strings for each.
_FUNCTIONS: dict[str, Callable[..., Array | list[Sequence[str]]]] = {
    "case": _change_case,
    "hash": lambda texts, seed: np.array([_murmur_hash(x, seed) for x in texts], np.int64),
    "join": lambda texts: np.strings.add(*texts.astype(_TEXT).reshape(2, -1)),
    "match": lambda texts, pattern: np.array([bool(compile_pattern(pattern).fullmatch(x)) for x in texts], np.int64),
    "parse": _parse,
    "rank": lambda texts: np.unique(texts, return_inverse=True)[1].astype(np.int64),
    "split": _split,
    "tokenise": _tokenise,
}
