"""Opening the files that users name, and writing one so that a failure leaves the old one as it was."""

import errno
import fcntl
import itertools
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from typing import BinaryIO

from graphkiln.base.errors import FileError, OptionError
from graphkiln.base.overwrites import note_read, note_write

_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def local_path(path: object, what: str = "a path") -> str:
    """A path that a user gave, as text. A leading `~` is the home folder, unless a file is really named so."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{what} must be a string or a pathlib.Path, not {type(path).__name__}")
    if "\0" in (text := os.fsdecode(path)):
        raise FileError(f"{text!r} cannot be a path, since it has a null character")
    return os.path.expanduser(text) if text.startswith("~") and not os.path.lexists(text.partition("/")[0]) else text


def open_to_read(path: str | os.PathLike[str], pipes: bool = False) -> BufferedReader:
    """Like `open`, but it never waits, and refuses what has no end. A pipe that nothing writes to reads as empty."""
    try:
        mode = os.stat(path := local_path(path)).st_mode  # first, since merely opening a device can act on it
    except ValueError as error:
        raise OSError(errno.EINVAL, f"no file can have that name ({error})") from None
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "it is a directory, not a file")
    if not stat.S_ISREG(mode) and not (pipes and stat.S_ISFIFO(mode)):
        kind = "a pipe" if stat.S_ISFIFO(mode) else "a socket" if stat.S_ISSOCK(mode) else "a device"
        raise OSError(errno.EINVAL, f"it is {kind}, not a regular file")
    note_read(path)
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
    os.set_blocking(file.fileno(), True)
    return file


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    """Threads may read one descriptor at once."""
    return os.preadv(descriptor, [into], offset)


@contextmanager
def write_atomically(path: str | os.PathLike[str], cached: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is whole and on disk.

    Until then it has no name, so a kill leaves nothing. Where the file system cannot do that, it has a hidden one,
    which the next write to this path reclaims. A `cached` file is for its owner alone, and need not be on disk yet.
    """
    note_write(local_path(path))
    destination = os.path.realpath(local_path(path))  # write through a link, not over it
    folder, name = os.path.split(destination)
    stem = os.path.join(folder, f".graphkiln-{zlib.crc32(os.fsencode(name)):08x}")
    mode = 0o600 if cached else 0o666
    try:
        if os.path.exists(destination) and not os.path.isfile(destination):
            raise FileError(f"cannot write {path}: it exists and is not a regular file")
        with ExitStack() as stack:
            partial = None
            try:
                descriptor = _locked(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), stack)
            except OSError:
                partial, descriptor = _claim(stem, lambda name: _locked(os.open(name, _NEW, mode), stack), stack)
            if os.path.exists(destination):
                os.fchmod(descriptor, os.stat(destination).st_mode & 0o777)
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            if not cached:
                os.fsync(descriptor)
            partial = partial or _claim(stem, lambda name: _link(descriptor, name), stack)[0]
            os.replace(partial, destination)
        if not cached:
            with suppress(OSError), ExitStack() as stack:  # not every file system can sync a folder
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                os.fsync(descriptor)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error


def _locked(descriptor: int, stack: ExitStack) -> int:
    """The lock tells other writers that this one is alive."""
    stack.callback(os.close, descriptor)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _link(descriptor: int, name: str) -> int:
    # Python follows the link in /proc only if it is given a folder's descriptor, which an absolute path ignores.
    os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor, follow_symlinks=True)
    return descriptor


def _claim(stem: str, create: Callable[[str], int], stack: ExitStack) -> tuple[str, int]:
    """The first hidden name that no living writer has, and the descriptor of the file that `create` put there."""
    for number in itertools.count():
        name = f"{stem}-{number}.partial"
        with suppress(OSError), open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(name, other.fileno())
        with suppress(FileExistsError):
            stack.callback(_remove, name, descriptor := create(name))
            # Another writer may have taken it for abandoned before it was locked.
            if _is_at(name, descriptor):
                return name, descriptor
    raise AssertionError


def _is_at(name: str, descriptor: int) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.lstat(name), os.fstat(descriptor))
    return False


def _remove(name: str, descriptor: int) -> None:
    if _is_at(name, descriptor):
        with suppress(OSError):
            os.unlink(name)


def make_folder(path: str | os.PathLike[str], what: str = "folder") -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the {what} {path}: {error.strerror}") from error


def cache_folder() -> str:
    """Where graphkiln keeps what it can work out again."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphkiln")
    return os.environ.get("GRAPHKILN_CACHE") or usual
