"""Reading a .pt2 file."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import PT2ArchiveReader, _load_exported_programs, load_pt2

from graphkiln.base.errors import FileError, ModelError
from graphkiln.format.kinds import HEAD_BYTES, Kind, impostor
from graphkiln.runtime.platform.files import open_to_read

_ADVICE = "Write one with torch.export.save(torch.export.export(module, inputs), path)."


@contextmanager
def without_logged_tracebacks() -> Iterator[None]:
    """PyTorch logs the traceback of an operator that refuses its arguments, and then raises the same error."""
    log, keep = logging.getLogger("torch._subclasses.fake_tensor"), lambda record: not record.exc_info
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def read_program(path: Path, largest: int | None = None) -> ExportedProgram:
    """A tensor of more than `largest` bytes is not read, and gets memory that is never touched."""
    try:
        with open_to_read(path) as file:
            if problem := impostor(file.read(HEAD_BYTES), Kind.PT2):
                raise ModelError(problem)
    except OSError as error:
        raise FileError(f"cannot read it: {error.strerror or error}") from None
    try:
        with zipfile.ZipFile(path) as archive:
            # In a file that is cut, zipfile may find the end of an archive that is one of its members.
            if min(member.header_offset for member in archive.infolist()):
                raise zipfile.BadZipFile
            members = [name.partition("/")[2] for name in archive.namelist()]
            # PyTorch would take damaged weights as they are.
            damaged = archive.testzip() if largest is None else None
    except Exception:  # Damage shows as any of several errors, from zipfile and from the decompressors.
        raise ModelError(f"it is cut short or damaged, or is not an exported program. {_ADVICE}") from None
    if "data.pkl" in members:
        kind = "a TorchScript module" if "constants.pkl" in members else "a checkpoint from torch.save, with no graph"
        raise ModelError(f"it is {kind}, not an exported program. {_ADVICE}")
    if damaged:
        raise ModelError(f"it is damaged: {damaged} fails its checksum")
    if not any(name.startswith("models/") for name in members):
        raise ModelError(f"it holds no exported program. {_ADVICE}")
    try:
        # Given a path, PyTorch insists on a name in UTF-8 with a lower-case suffix.
        with path.open("rb") as file, without_logged_tracebacks():
            programs = load_pt2(file).exported_programs if largest is None else _load_without_weights(file, largest)
        return programs.get("model") or next(iter(programs.values()))
    except Exception as error:  # PyTorch has no one class for these.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"PyTorch cannot load it: {cause}. If it uses a library's own operators or containers, import that first."
        ) from error


@dataclass(frozen=True)
class _Weightless:
    """PyTorch's reader of an archive, but for large tensors."""

    archive: Any
    largest: int

    def get_storage_from_record(self, name: str, count: int, dtype: torch.dtype) -> Any:
        if count * dtype.itemsize > self.largest:
            return torch.empty(count, dtype=dtype)
        return self.archive.get_storage_from_record(name, count, dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.archive, name)


def _load_without_weights(file: BinaryIO, largest: int) -> dict[str, ExportedProgram]:
    reader: Any = PT2ArchiveReader(file)
    reader.archive_file = _Weightless(reader.archive_file, largest)
    return _load_exported_programs(reader, reader.get_file_names(), None)
