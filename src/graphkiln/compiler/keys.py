"""The key of a compilation: a hash of everything that decides its result, short of external data."""

import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.base.reading import open_to_read
from graphkiln.compiler.options import Options
from graphkiln.frontends.common.adapters import OVERRIDES
from graphkiln.runtime.platform.native import processor_identity

_WITHOUT_EFFECT = ("cache", "dump_ir", "progress")
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx", "torch")


class NoKeyError(Exception):
    """Something that decides the result has no content that could be hashed."""


def key_of(source: object, options: Options) -> str:
    if any(OVERRIDES.values()):
        raise NoKeyError("registered operators are Python code")
    chosen = {name: value for name, value in vars(options).items() if name not in _WITHOUT_EFFECT}
    chosen["schedules"], chosen["image_inputs"] = _read(options.schedules), _read(options.image_inputs)
    if isinstance(options.image_inputs, Mapping):
        chosen["image_inputs"] = {name: _read(settings) for name, settings in options.image_inputs.items()}
    digest = hashlib.sha256()
    for part in _spell([_compiler(), processor_identity(), _model(source), chosen]):
        digest.update(part)
    return digest.hexdigest()


def _model(source: Any) -> object:
    if isinstance(source, str | os.PathLike):
        # The suffix chooses the front end.
        return os.path.splitext(source)[1].lower(), _read(source)
    if (onnx := sys.modules.get("onnx")) and isinstance(source, onnx.ModelProto):
        from google.protobuf.message import EncodeError

        try:
            return hashlib.sha256(source.SerializeToString(deterministic=True)).digest()
        except (EncodeError, ValueError):
            raise NoKeyError("protobuf writes no more than 2 GiB") from None
    raise NoKeyError(f"a {type(source).__name__} has no bytes")


def _read(value: Any) -> Any:
    """The digest of a file in the place of its path."""
    if not isinstance(value, str | os.PathLike):
        return value
    try:
        with open_to_read(value) as file:  # never a pipe, which can be read only once
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise NoKeyError(error) from None


def _spell(value: Any) -> Iterator[bytes]:
    """Bytes that no value of another type or content has."""
    yield f"{type(value).__name__}(".encode()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield from _spell([value.dtype.name, value.dtype.str, value.shape])
        yield value.tobytes()
    elif value is None or isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif isinstance(value, set | frozenset):
        yield from sorted(b"".join(_spell(item)) for item in value)
    elif isinstance(value, list | tuple | Mapping):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _spell(item)
    elif dataclasses.is_dataclass(value):
        yield from _spell([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        raise NoKeyError(f"an option holds a {type(value).__name__}")
    yield b")"


@cache
def _compiler() -> object:
    """Our own source, and which installation of each library there is. Importing them to ask would take too long."""
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(root.rglob("*.py")):
        digest.update(b"%s\0%s\0" % (os.fsencode(path.relative_to(root)), path.read_bytes()))
    origins = [spec.origin for name in _LIBRARIES if (spec := find_spec(name)) and spec.origin]
    return digest.digest(), sys.version, [(origin, os.stat(origin).st_ctime_ns) for origin in origins]
