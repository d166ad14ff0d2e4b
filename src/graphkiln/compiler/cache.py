"""The compile cache: folders of models and of kernels, which processes share.

Which external data a model has is known only once it has been read. So a key's outline leads to a list of those files,
and their contents and the key's bulk complete the name of the entry.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from graphkiln.base.errors import KilnError, OptionError
from graphkiln.base.external_data import Serialised, locate_external_data
from graphkiln.base.overwrites import replaceable
from graphkiln.compiler.keys import Bulk, File, Key, NoKeyError, start_hashing, written_since
from graphkiln.compiler.options import Options
from graphkiln.format.description import Package
from graphkiln.format.file import read_cached, write_cached
from graphkiln.runtime.platform.files import cache_folder, local_path
from graphkiln.runtime.platform.store import Store, open_store

_DEFAULT_BYTES = 4 << 30
# Kernels get one part in this many, and models the rest.
_KERNEL_SHARE = 16
# Writing more weights than this would add noticeably to a compilation.
_WRITTEN_AT_ONCE = 16 << 20
# Whatever goes wrong with the cache only costs time. If the source is at fault, the compiler will say so.
_TOLERATED = OSError, ValueError, NoKeyError, RecursionError, MemoryError


def open_caches(options: Options) -> tuple[Store | None, Store | None]:
    """The stores of models and of kernels, where this compilation may use them."""
    if not isinstance(options.cache, bool | str | os.PathLike | None):
        raise OptionError(f"cache= takes True, False or the path of a folder, not {options.cache!r}")
    if options.cache in (False, "") or not (most_bytes := _most_bytes()):
        return None, None
    named = not isinstance(options.cache, bool | None)
    root, kernel_bytes = Path(local_path(options.cache) if named else cache_folder()), most_bytes // _KERNEL_SHARE
    models = open_store(root if named else root / "models", most_bytes - kernel_bytes)
    kernels = models and open_store(root / "kernels", kernel_bytes)
    # A dump needs every stage, and tuning has records of its own, which may change.
    return None if options.dump_ir is not None or options.tune else models, kernels


def _most_bytes() -> int:
    text = os.environ.get("GRAPHKILN_CACHE_BYTES", "").strip()
    if text and not text.isdecimal():
        raise OptionError(f"GRAPHKILN_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text or _DEFAULT_BYTES)


class _Hashed:
    """Files and arrays, which other threads hash until `stack` closes."""

    def __init__(self, bulk: Sequence[Bulk], stack: ExitStack) -> None:
        self._bulk, self._hashing = bulk, start_hashing(bulk)
        self.digests = self._hashing.results
        stack.callback(self._hashing.cancel)

    def has_changed(self) -> bool:
        files = [x for x in self._bulk if isinstance(x, File)]
        if any(file.has_changed() for file in files):
            return True
        return (
            any(file.was_fresh for file in files) and start_hashing(self._bulk, afresh=True).results() != self.digests()
        )


class Entry:
    """The place of one compilation, whether or not it has been stored. `model_path` leads to external data."""

    def __init__(self, store: Store, key: Key, model_path: Path | None, stack: ExitStack) -> None:
        self._store, self._outline, self._model_path, self._stack = store, key.outline, model_path, stack
        self._began_ns, self._own = time.time_ns(), _Hashed(key.bulk, stack)
        self._names: list[str] = []
        self._external: _Hashed | None = _Hashed((), stack)

    def expect(self, names: list[str]) -> None:
        """Start to hash the external data files that the model has."""
        if names != self._names:
            self._names, self._external = names, None
            with suppress(*_TOLERATED, KilnError):
                files = [File(locate_external_data(name, self._model_path)) for name in names]
                self._external = _Hashed(files, self._stack)

    def load(self) -> Package | None:
        with suppress(*_TOLERATED, KilnError):
            if listing := self._store.read(f"{self._outline}.json"):
                self.expect(json.loads(listing))
                self._store.wait_for(name := self._name())
                with replaceable():
                    package = read_cached(self._store.folder / name)
                self._store.touch(name)
                return package
        return None

    def save(self, package: Package, wait: bool) -> None:
        with suppress(*_TOLERATED, KilnError):
            if (size := sum(package.weights.sizes)) >= self._store.most_bytes:
                return
            name = self._name()
            if self._has_changed():
                return
            if wait or size < _WRITTEN_AT_ONCE:
                with self._store.create(name) as file:
                    write_cached(package, file)
            else:
                self._store.create_later(name, partial(write_cached, package))
            self._store.write(f"{self._outline}.json", json.dumps(self._names).encode())

    def read_note(self) -> Any:
        """What `write_note` stored about the source, which is independent of its external data, or else None."""
        with suppress(*_TOLERATED, KilnError):
            return json.loads(self._store.read(self._name(".json")) or "null")
        return None

    def write_note(self, note: object) -> None:
        with suppress(*_TOLERATED, KilnError):
            if (name := self._name(".json")) and not self._has_changed():
                self._store.write(name, json.dumps(note).encode())

    def _name(self, suffix: str = ".kiln") -> str:
        if self._external is None:
            raise NoKeyError("the external data cannot be read")
        parts = self._outline, self._names, self._external.digests(), self._own.digests()
        return f"{hashlib.sha256(ascii(parts).encode()).hexdigest()}{suffix}"

    def _has_changed(self) -> bool:
        """Whether a file was written during the compilation, so that the key may not be the model's."""
        # External files may have been read before they were first seen here.
        paths = [(self._model_path or Path()).parent / name for name in self._names]
        if any(written_since(path, self._began_ns) for path in paths):
            return True
        return any(part.has_changed() for part in (self._own, self._external) if part)


def find_entry(
    store: Store | None, key_of: Callable[[Any, Options], Key], subject: object, options: Options, stack: ExitStack
) -> Entry | None:
    """None if this compilation is not to be cached, or has no such key."""
    if store:
        with suppress(*_TOLERATED):  # but a command may be told here that it would overwrite its source
            path = Path(local_path(subject)) if isinstance(subject, str | os.PathLike) else None
            path = subject.path if isinstance(subject, Serialised) else path
            return Entry(store, key_of(subject, options), path, stack)
    return None
