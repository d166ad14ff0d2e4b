"""Regular expressions in RE2's syntax, which ONNX uses, for Python's engine."""

import re
import sys
import unicodedata
import warnings
from functools import cache, lru_cache

from graphkiln.base.errors import ModelError

_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
# In RE2 these cover ASCII alone, although ignoring case does not.
_SHORTHANDS = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}
_ANCHORS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\z": r"\Z"}
_ESCAPE = r"\\[pP]\{\w+\}|\\[pP]\w|\\x\{\w+\}|\\."
_MEMBER = re.compile(rf"\[:\^?\w+:\]|{_ESCAPE}|.", re.DOTALL)
_PART = re.compile(rf"\\Q.*?(?:\\E|$)|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|{_ESCAPE}|\(\?<(?=\w)|.", re.DOTALL)


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    by_lines = re.search(r"\(\?[a-zA-Z]*m", pattern)

    def translate(part: str) -> str:
        if part.startswith(r"\Q"):
            return re.escape(part[2:].removesuffix(r"\E"))
        if part.startswith("[") and len(part) > 1:
            start = 2 if part[1] == "^" else 1
            return f"{part[:start]}{''.join(map(_member, _MEMBER.findall(part[start:-1])))}]"
        if part.startswith("\\") and (members := _member(part)) != part:
            return f"[{members}]"
        return {"(?<": "(?P<", "$": "$" if by_lines else r"\Z", **_ANCHORS}.get(part, part)

    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile("".join(map(translate, _PART.findall(pattern))))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ModelError(f"the pattern {pattern!r} cannot be used: {error}") from None


def _member(part: str) -> str:
    """One part of a class of characters."""
    if part.startswith("[:"):
        if (name := part.strip("[:^]")) not in _CLASSES:
            raise ValueError(f"there is no class {part}")
        return _other_than(_CLASSES[name]) if "^" in part else _CLASSES[name]
    if part.startswith(r"\x{"):
        return re.escape(chr(int(part[3:-1], 16)))
    if len(part) > 1 and (letter := part[1]) in "dDsSwWpP":
        members = _category(part[2:].strip("{}")) if letter in "pP" else _SHORTHANDS[letter.lower()]
        return _other_than(members) if letter.isupper() else members
    return r"\[" if part == "[" else part


def _ranges(pattern: str, text: str) -> str:
    """The characters at whose positions in a text a pattern matches."""
    return "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in re.finditer(f"{pattern}+", text))


@cache
def _other_than(members: str) -> str:
    return _ranges(f"[^{members}]", "".join(map(chr, range(sys.maxunicode + 1))))


@cache
def _category(name: str) -> str:
    marks = ("01"[unicodedata.category(chr(code)).startswith(name)] for code in range(sys.maxunicode + 1))
    if not name or not (members := _ranges("1", "".join(marks))):
        raise ValueError(f"of Unicode's properties only the general categories are supported, and not {name!r}")
    return members
