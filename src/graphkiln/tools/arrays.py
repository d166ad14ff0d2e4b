"""Arrays in NumPy's .npy and .npz files. Nothing is ever unpickled."""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError, OptionError
from graphkiln.format.kinds import Kind, read_file
from graphkiln.runtime.core.feed import Feed
from graphkiln.runtime.platform.files import write_atomically

# zipfile raises RuntimeError for an encrypted member, and NumPy lets its header parser's errors through.
_MALFORMED = (
    OSError,
    OverflowError,
    TypeError,
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def _reading(path: Path, kind: Kind) -> Iterator[io.BytesIO]:
    try:
        yield io.BytesIO(read_file(path, kind))
    except _MALFORMED as error:
        reason = "it holds pickled objects, which are never loaded" if "allow_pickle" in str(error) else error
        raise FileError(f"cannot read {path} as {kind.title}: {reason}") from error


def read_array(path: Path) -> Array:
    with _reading(path, Kind.NPY) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_arrays(path: Path) -> dict[str, Array]:
    arrays = {}
    with _reading(path, Kind.NPZ) as whole, zipfile.ZipFile(whole) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays


def read_feed(files: Iterable[tuple[str | None, Path]]) -> Feed:
    """The arrays of .npz files and of named .npy files. A lone .npy file needs no name."""
    files = list(files)
    feed: dict[str, Array] = {}
    for name, path in files:
        if name is None and path.suffix.lower() == ".npy":
            if len(files) > 1:
                raise OptionError(f"say which input {path} is for, as --input NAME={path}")
            return [read_array(path)]
        for key, array in (read_arrays(path) if name is None else {name: read_array(path)}).items():
            if key in feed:
                raise OptionError(f"input {key!r} is given twice")
            feed[key] = array
    return feed


def as_arrays(results: Mapping[str, Any]) -> dict[str, Array]:
    """A run's results as arrays that need no pickle. A sequence or maps become several, and an empty optional none."""
    arrays: dict[str, Array] = {}
    for name, x in results.items():
        if isinstance(x, dict) or (isinstance(x, list) and x and isinstance(x[0], dict)):
            keys = sorted(x if isinstance(x, dict) else x[0])
            values = [x[key] for key in keys] if isinstance(x, dict) else [[row[key] for key in keys] for row in x]
            arrays |= {f"{name}[keys]": np.array(keys), f"{name}[values]": np.array(values)}
        elif isinstance(x, list):
            arrays |= as_arrays({f"{name}[{number}]": each for number, each in enumerate(x)})
        elif x is not None:
            arrays[name] = x.astype(str) if x.dtype.hasobject else x
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file, or an .npy file if that is the suffix."""
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise OptionError(f"{path} can hold one array, and there are {len(arrays)}. Name an .npz file instead.")
    # The format has no names for the types of ml_dtypes, so those go as plain bytes.
    arrays = {name: x.view(f"V{x.itemsize}") if x.dtype.isbuiltin == 2 else x for name, x in arrays.items()}
    with write_atomically(path) as file:
        if path.suffix.lower() == ".npy":
            np.lib.format.write_array(file, next(iter(arrays.values())), allow_pickle=False)
            return
        # np.savez takes the names as keywords, so "file" and "allow_pickle" would clash with its own.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
