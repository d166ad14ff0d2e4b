"""The compile cache: a folder of .kiln files that processes share.

Which external data a model has is known only once it has been read. So the key leads to a list of those files, and
their contents complete the name of the entry. Files appear whole, by renaming, and a model that is open outlives its
file, so nothing needs a lock. A cache that cannot be read or written only costs time.
"""

import hashlib
import json
import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from graphkiln.base.errors import KilnError, OptionError
from graphkiln.base.files import cache_folder, local_path, write_atomically
from graphkiln.base.overwrites import replaceable
from graphkiln.base.store import Store, open_store
from graphkiln.compiler.keys import NoKeyError, key_of
from graphkiln.compiler.options import Options
from graphkiln.format.file import read_package
from graphkiln.frontends.common.files import Storage
from graphkiln.runtime.core.model import Model

_DEFAULT_BYTES = 4 << 30
# What a killed process was writing is deleted after this long.
_ABANDONED_SECONDS = 3600
_HASH = "[0-9a-f]" * 64
# No file takes less of a disk.
_BLOCK = 4096


@dataclass(frozen=True)
class Entry:
    """The place of one compilation, whether or not it has been stored."""

    folder: Path
    most_bytes: int
    key: str
    source: object
    options: Options
    began_ns: int

    def load(self) -> Model | None:
        with suppress(OSError, ValueError, KilnError, RecursionError):
            listed = json.loads(self._listing.read_bytes())
            path = self._path(listed if isinstance(listed, list) else [])
            with replaceable():
                package = read_package(path)
            package.weights.fetch(range(len(package.weights)))  # so that damage shows now
            with suppress(OSError):
                os.utime(self._listing)
                os.utime(path)
            return Model(package)
        return None

    def store(self, model: Model, external_files: Sequence[str]) -> None:
        with suppress(OSError, KilnError, NoKeyError):
            needed = sum(model._package.weights.sizes)
            if needed >= self.most_bytes:
                return
            path = self._path(external_files)
            if self._has_changed(external_files):
                return
            _evict(self.folder, self.most_bytes - needed)
            model.save(path)
            with write_atomically(self._listing) as file:
                file.write(json.dumps(list(external_files)).encode())
            _evict(self.folder, self.most_bytes)

    @property
    def _listing(self) -> Path:
        return self.folder / f"{self.key}.json"

    @property
    def _model_path(self) -> Path | None:
        return Path(local_path(self.source)) if isinstance(self.source, str | os.PathLike) else None

    def _path(self, external_files: Sequence[str]) -> Path:
        digest, storage = hashlib.sha256(self.key.encode()), Storage(self._model_path)
        for location in external_files:
            digest.update(hashlib.sha256(storage.whole(location)).digest())
        return self.folder / f"{digest.hexdigest()}.kiln"

    def _has_changed(self, external_files: Sequence[str]) -> bool:
        """Whether a file was written while it was being compiled, so that the key may not be the model's."""
        folder = self._model_path.parent if self._model_path else Path()
        if any((folder / location).stat().st_ctime_ns >= self.began_ns for location in external_files):
            return True
        return key_of(self.source, self.options) != self.key


def find_entry(source: object, options: Options) -> Entry | None:
    """None if this compilation is not to be cached, or cannot be."""
    if not isinstance(options.cache, bool | str | os.PathLike | None):
        raise OptionError(f"cache= takes True, False or the path of a folder, not {options.cache!r}")
    if not options.cache or options.dump_ir is not None:
        return None
    folder = Path(cache_folder(), "models") if options.cache is True else Path(local_path(options.cache))
    most_bytes, began_ns = _most_bytes(), time.time_ns()
    with suppress(OSError, ValueError, NoKeyError, RecursionError):
        key = key_of(source, options)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # An entry is code that will run, so a folder in which others can write is not used.
        if (status := folder.stat()).st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH:
            return Entry(folder, most_bytes, key, source, options, began_ns)
    return None


def kernel_store(options: Options) -> Store | None:
    if options.cache is False or not (most_bytes := _most_bytes() // 16):
        return None
    if options.cache in (True, None):
        return open_store(Path(cache_folder(), "kernels"), most_bytes)
    outer = open_store(Path(local_path(options.cache)), 0)
    return outer and open_store(outer.folder / "kernels", most_bytes)


def _most_bytes() -> int:
    text = os.environ.get("GRAPHKILN_CACHE_BYTES", "").strip()
    if text and not text.isdecimal():
        raise OptionError(f"GRAPHKILN_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text or _DEFAULT_BYTES)


def _evict(folder: Path, most_bytes: int) -> None:
    """Keep what was used last. Only files with names like ours are touched, since the folder may be the user's."""
    for path in folder.glob(".graphkiln-*.partial"):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    found = []
    for path in (*folder.glob(f"{_HASH}.kiln"), *folder.glob(f"{_HASH}.json")):
        with suppress(OSError):  # another process may be evicting too
            status = path.stat()
            found.append((status.st_mtime_ns, max(status.st_size, _BLOCK), path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        if (total := total + size) > most_bytes:
            path.unlink(missing_ok=True)
