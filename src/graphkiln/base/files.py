"""Writing a file so that a failure leaves the old one as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from graphkiln.base.errors import FileError


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is whole and on disk."""
    from pathlib import Path  # slow to import, and loading a model never writes

    destination = Path(os.path.realpath(path))  # write through a link, not over it
    partial = destination.parent / f".graphkiln-{os.urandom(8).hex()}.partial"
    try:
        if destination.exists() and not destination.is_file():
            raise FileError(f"cannot write {path}: it exists and is not a regular file")
        with partial.open("xb") as file:
            if destination.exists():
                partial.chmod(destination.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
