"""Reading a .pt2 file."""

import zipfile
from pathlib import Path

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2

from graphkiln.base.errors import FileError, ModelError

_ADVICE = "Write one with torch.export.save(torch.export.export(module, inputs), path)."


def read_program(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            # In a file that is cut, zipfile may find the end of an archive that is one of its members.
            if min(member.header_offset for member in archive.infolist()):
                raise zipfile.BadZipFile
            members = [name.partition("/")[2] for name in archive.namelist()]
            # PyTorch would take damaged weights as they are.
            damaged = archive.testzip()
    except OSError as error:
        raise FileError(f"cannot read it: {error.strerror or error}") from None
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
        programs = load_pt2(str(path)).exported_programs
        return programs.get("model") or next(iter(programs.values()))
    except Exception as error:  # PyTorch has no one class for these.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"PyTorch cannot load it: {cause}. If it uses a library's own operators or containers, import that first."
        ) from error
