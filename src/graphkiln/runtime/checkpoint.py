"""Variables in a safetensors file."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.base import limits
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError
from graphkiln.base.files import replace_atomically
from graphkiln.base.reading import Kind, read_file
from graphkiln.runtime.native import require_room

VERSION = 1
_VERSION_KEY = "graphkiln.checkpoint"
# The variables that training adds to a module's own.
_TRAINING = ("optimizer.", "random.")
_LISTED = 8
# For the buffers of safetensors, which aborts when it runs out of memory.
_ROOM = 8 << 20
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _CODES.items()}


@limits.needing_memory("save a checkpoint")
def write_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Array], weights_only: bool) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    state = {name: array for name, array in state.items() if not (weights_only and name.startswith(_TRAINING))}
    # A type that safetensors lacks goes as bytes, and the metadata says what they are.
    foreign = {name: array.dtype.name for name, array in state.items() if array.dtype.name not in _CODES}
    metadata = {"format": "pt", _VERSION_KEY: str(VERSION)} | {f"dtype.{name}": kind for name, kind in foreign.items()}
    require_room(_ROOM, "save a checkpoint")
    with replace_atomically(path) as partial:
        try:
            save_file(
                {name: x.view(np.uint8) if name in foreign else x for name, x in state.items()}, partial, metadata
            )
        except SafetensorError as error:
            raise FileError(f"cannot write {path}: {error}") from error


def read_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Array], partial: bool) -> dict[str, Array]:
    """The file's values, once all are known to fit these variables."""
    entries, metadata = _read(path)
    if (version := metadata.get(_VERSION_KEY, "0")) not in map(str, range(VERSION + 1)):
        raise FileError(f"{path} has checkpoint version {version}, and this graphkiln reads up to {VERSION}. Upgrade.")
    missing = [] if partial else [name for name in state if name not in entries]
    unknown = sorted(name for name in entries if name not in state and not (partial and name.startswith(_TRAINING)))
    shared, unlike = {name: array for name, array in state.items() if name in entries}, []
    for name, array in shared.items():
        dtype = metadata.get(f"dtype.{name}") or _NAMES.get(entries[name]["dtype"], entries[name]["dtype"])
        found, wanted = f"{dtype}{list(entries[name]['shape'])}", f"{array.dtype.name}{list(array.shape)}"
        if found != wanted or len(entries[name]["data"]) != array.nbytes:
            unlike.append(f"{name!r} is {found} in the file and {wanted} in the model")
    if missing or unknown or unlike:
        lines = [
            *_listed("missing from the file", list(map(repr, missing)), ", "),
            *_listed("not in the model", list(map(repr, unknown)), ", "),
            *_listed("of another type or shape", unlike, "; "),
            *([] if unknown or unlike else ["To load just what the file has, pass partial=True."]),
        ]
        raise FileError("\n".join([f"the checkpoint {path} does not fit this model, so no variable changed:", *lines]))
    return {name: np.frombuffer(entries[name]["data"], x.dtype).reshape(x.shape) for name, x in shared.items()}


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Read whole, not mapped, so that a file that is cut or replaced meanwhile does no harm."""
    from safetensors import SafetensorError, deserialize

    contents = read_file(path, Kind.SAFETENSORS)
    require_room(len(contents) + _ROOM, "read a checkpoint")
    try:
        entries = dict(deserialize(contents))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise FileError(f"{path} is cut short, damaged or not a safetensors file ({error})") from error
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    return entries, header.get("__metadata__") or {}


def _listed(title: str, items: list[str], separator: str) -> list[str]:
    more = f" and {len(items) - _LISTED} more" * (len(items) > _LISTED)
    return [f"  {title}: {separator.join(items[:_LISTED])}{more}"] if items else []
