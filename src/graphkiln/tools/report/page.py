"""Joining the data, the styles and the scripts into one file that can fetch nothing and run nothing else."""

import base64
import hashlib
import html
import json
import math
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from graphkiln.base.text import visible
from graphkiln.runtime.platform.files import write_atomically

# They share one scope, in this order.
_SCRIPTS = (
    *("text", "model", "surface", "layers", "layout"),
    *("summary", "graph", "memory", "lanes", "roofline", "table", "sources", "details", "search", "sheet", "main"),
)
_LONGEST_TEXT = 1000


def write_page(path: Path, contents: Mapping[str, Any]) -> int:
    """Give the file's size."""
    contents, style = _readable(contents), _asset("page.css")
    script = "\n".join(['"use strict";', "{", *(_asset(f"{name}.js") for name in _SCRIPTS), "}"])
    page = Template(_asset("page.html")).substitute(
        title=html.escape(contents["title"]),
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        # With no "<", nothing in it can end its element or begin a comment.
        data=json.dumps(contents, separators=(",", ":")).replace("<", "\\u003c"),
    )
    with write_atomically(path) as file:
        return file.write(page.encode())


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _readable(value: Any) -> Any:
    """Text that can be seen and has an end, and numbers with no more digits than they mean. Keys are all our own."""
    if isinstance(value, str):
        half = _LONGEST_TEXT // 2
        return visible(value if len(value) <= _LONGEST_TEXT else f"{value[:half]}…{value[-half:]}")
    if isinstance(value, list | tuple):
        return [_readable(item) for item in value]
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
