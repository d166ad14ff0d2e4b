"""Writing a file so that a failure leaves the old one as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from graphkiln.base.errors import FileError, OptionError
from graphkiln.base.overwrites import note_write


def local_path(path: object, what: str = "a path") -> str:
    """A path that a user gave, as text. A leading `~` is the home folder, unless a file is really named so."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{what} must be a string or a pathlib.Path, not {type(path).__name__}")
    if "\0" in (text := os.fsdecode(path)):
        raise FileError(f"{text!r} cannot be a path, since it has a null character")
    return os.path.expanduser(text) if text.startswith("~") and not os.path.lexists(text.partition("/")[0]) else text


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is whole and on disk."""
    with replace_atomically(path) as partial, open(partial, "wb") as file:
        yield file


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[str]:
    """Likewise, for a writer that takes a path. It may write into the file there, or replace it."""
    from pathlib import Path  # slow to import, and loading a model never writes

    note_write(local_path(path))
    destination = Path(os.path.realpath(local_path(path)))  # write through a link, not over it
    partial = destination.parent / f".graphkiln-{os.urandom(8).hex()}.partial"
    try:
        if destination.exists() and not destination.is_file():
            raise FileError(f"cannot write {path}: it exists and is not a regular file")
        partial.touch(exist_ok=False)
        mode = (destination if destination.exists() else partial).stat().st_mode & 0o777
        partial.chmod(mode | 0o600)
        yield str(partial)
        _sync(partial)
        partial.chmod(mode)
        partial.replace(destination)
        with suppress(OSError):  # not every file system can sync a folder
            _sync(destination.parent)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _sync(path: os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: str | os.PathLike[str], what: str = "folder") -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the {what} {path}: {error.strerror}") from error


def cache_folder() -> str:
    """Where graphkiln keeps what it can work out again."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphkiln")
    return os.environ.get("GRAPHKILN_CACHE") or usual
