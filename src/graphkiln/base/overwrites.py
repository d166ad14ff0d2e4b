"""Keeps a command from writing over a file that it reads, or from writing two outputs to one file.

Every read and every write passes through `open_to_read` or `replace_atomically`, which report here. So the rule covers
files that no argument names, such as external weights. A command also announces its outputs, so that a clash is found
when the input is opened, and not after the work. Outside `guarding`, none of this does anything.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphkiln.base.errors import OptionError

_Path = str | os.PathLike[str]
# A file's real path, or its device and inode, which its hard links share.
_Key = str | tuple[int, int]


class _Files:
    def __init__(self) -> None:
        self.inputs: dict[_Key, _Path] = {}
        self.outputs: dict[_Key, _Path] = {}
        self.written: set[str] = set()


_files: ContextVar[_Files | None] = ContextVar("files", default=None)


@contextmanager
def guarding() -> Iterator[None]:
    """Around one command."""
    token = _files.set(_Files())
    try:
        yield
    finally:
        _files.reset(token)


@contextmanager
def replaceable() -> Iterator[None]:
    """What is read inside is no input, but a stored copy that may be written again if it proves damaged."""
    inputs = dict(files.inputs) if (files := _files.get()) else {}
    try:
        yield
    finally:
        if files:
            files.inputs = inputs


def note_read(path: _Path) -> None:
    if files := _files.get():
        keys = _keys(path)
        files.inputs.update(dict.fromkeys(keys, path))
        if output := _find(keys, files.outputs):
            raise _overwrites(output, path)


def announce(path: _Path) -> None:
    """The command means to write this file once, or to make this folder."""
    if files := _files.get():
        if source := _find(keys := _keys(path), files.inputs):
            raise _overwrites(path, source)
        if other := _find(keys, files.outputs):
            raise _collides(path, other)
        files.outputs.update(dict.fromkeys(keys, path))


def note_write(path: _Path) -> None:
    if files := _files.get():
        if source := _find(_keys(path), files.inputs):
            raise _overwrites(path, source)
        # A file that was not announced, such as one in a folder of dumps, may have the name of one that was.
        if (real := os.path.realpath(path)) in files.written and real in files.outputs:
            raise _collides(path, files.outputs[real])
        files.written.add(real)


def _keys(path: _Path) -> list[_Key]:
    try:
        status = os.stat(path)
    except OSError:
        return [os.path.realpath(path)]
    return [os.path.realpath(path), (status.st_dev, status.st_ino)]


def _find(keys: list[_Key], known: dict[_Key, _Path]) -> _Path | None:
    return next((known[key] for key in keys if key in known), None)


def _overwrites(output: _Path, source: _Path) -> OptionError:
    return OptionError(f"the output {output} would overwrite {source}, which the command reads. Choose another name.")


def _collides(output: _Path, other: _Path) -> OptionError:
    return OptionError(f"the outputs {other} and {output} are the same file. Choose two files.")
