"""The values of options such as `--shape x=1,3,224,224`. Whether they suit the model is for the compiler to say."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from graphkiln.base.errors import OptionError
from graphkiln.tools.arrays import read_array

T = TypeVar("T")

# An x parts sizes only beside a digit, so that a symbol such as max_length stays whole.
_TIMES = re.compile(r"(?<=\d)x|x(?=\d)")
_SYMBOL = re.compile(r"[^\W\d][\w.]*")


def parse_shapes(items: Iterable[str]) -> dict[str, tuple[int | str, ...]]:
    return _assignments("--shape", items, _shape, "NAME=SIZES, such as x=1,3,224,224 or x=batch,128")


def parse_dims(items: Iterable[str]) -> dict[str, int | tuple[int, int]]:
    return _assignments("--dim", items, _dim, "NAME=SIZE or NAME=LOWEST:HIGHEST, such as seq=128 or seq=1:512")


def parse_gears(items: Iterable[str]) -> list[dict[str, int | tuple[int, int]]]:
    return [_assignments("--gear", item.split(","), _dim, "NAME=SIZE,..., such as batch=1,seq=32") for item in items]


def parse_constants(items: Iterable[str]) -> dict[str, Any]:
    return _assignments("--constant", items, _constant, "NAME=JSON or NAME=FILE.npy, such as axes=[1]")


def parse_pools(items: Iterable[str]) -> dict[str, list[str]]:
    pools: dict[str, list[str]] = {}
    for item in items:
        name, _, node = item.partition("=")
        if not (name and node):
            raise OptionError(f"--pool takes NAME=NODE, such as fast=conv1, not {item!r}")
        pools.setdefault(name, []).append(node)
    return pools


def parse_pins(items: Iterable[str]) -> dict[str, int]:
    return _assignments("--pin", items, _size, "NODE=OFFSET, such as conv1=4096")


def parse_pairs(items: Iterable[str]) -> dict[str, str]:
    return _assignments("--in-place", items, str, "INPUT=OUTPUT, such as cache=new_cache")


def parse_inputs(items: Iterable[str]) -> list[tuple[str | None, Path]]:
    """Each file, with the name of its input if it has one. A path may itself hold an equals sign."""
    files: list[tuple[str | None, Path]] = []
    for item in items:
        name, equals, path = item.partition("=")
        files.append((name, Path(path)) if equals and not os.path.exists(item) else (None, Path(item)))
    return files


def _assignments(option: str, items: Iterable[str], parse: Callable[[str], T], form: str) -> dict[str, T]:
    found: dict[str, T] = {}
    for item in items:
        name, equals, text = item.partition("=")
        if name in found:
            raise OptionError(f"{option} gives {name!r} twice")
        try:
            if not (name and equals):
                raise ValueError(item)
            found[name] = parse(text.strip())
        except ValueError:
            raise OptionError(f"{option} takes {form}, not {item!r}") from None
    return found


def _shape(text: str) -> tuple[int | str, ...]:
    parts = [part.strip() for part in (text.split(",") if "," in text else _TIMES.split(text))] if text else []
    return tuple(part if _SYMBOL.fullmatch(part) else _size(part) for part in parts)


def _dim(text: str) -> int | tuple[int, int]:
    low, colon, high = text.partition(":")
    return (_size(low), _size(high)) if colon else _size(low)


def _size(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def _constant(text: str) -> Any:
    return read_array(Path(text)) if text.endswith(".npy") else json.loads(text)
